"""Windows whose memory is taken away."""

import signal

import pytest
from support.homes import pattern
from support.processes import run_script, wait_until
from support.windows import MIB, PAGE, Mapper, as_array, assert_bus_error, filled_home, mapped

import softub

CALLS = {
    "flush": lambda window: window.flush(),
    "invalidate": lambda window: window.invalidate(),
    "prefetch": lambda window: window.prefetch(0, 1),
    "own": lambda window: window.own("read").__enter__(),
}
paths = pytest.mark.parametrize("path", ["direct", "wire"])


@pytest.mark.parametrize("first", CALLS)
def test_after_revocation_the_next_call_raises(home, connect, kind, first):
    ticket = home.grant()
    remote = connect(ticket, kind)
    window = mapped(remote, kind=kind)
    assert window.buffer[0] == pattern(MIB)[0]
    home.revoke(ticket)
    for call in (CALLS[first], *CALLS.values()):
        with pytest.raises(softub.AccessDenied, match=r"window has failed.*revoked"):
            call(window)
    window.close()
    with pytest.raises(softub.AccessDenied, match="revoked"):
        remote.map(kind=kind)


@paths
@pytest.mark.parametrize("access", [("load", 1), ("load", 1, MIB - 1), ("store", b"x")])
def test_a_revoked_user_neither_sees_nor_changes_the_next_tenants_bytes(
    home, connect, spawn, path, access
):
    ticket = home.grant()
    mapper = spawn().make(Mapper, ticket, path=path, timeout=30)
    kept = connect(home.grant(), path=path).map()
    mapper.store(b"mine")
    home.revoke(ticket)
    assert home.peek(4) == b"mine"
    home.poke(b"S" * MIB)

    assert_bus_error(mapper, *access)
    kept.invalidate()
    assert home.peek() == kept.buffer == b"S" * MIB


def keep_storing(ticket, path):
    array = as_array(softub.open(path=path, timeout=30).import_segment(ticket).map())
    while True:
        array.fill(1)


@paths
def test_revocation_under_a_process_that_keeps_storing(home, spawn, path):
    ticket, process = home.grant(), spawn()
    process.start(keep_storing, ticket, path)
    wait_until(lambda: home.peek(1, MIB - 1) == b"\1")
    home.revoke(ticket)
    home.poke(b"S" * MIB)
    with pytest.raises(AssertionError, match=f"died: -{signal.SIGBUS.value}"):
        process.result()
    assert home.peek() == b"S" * MIB


def test_revocation_waits_for_a_shared_window_to_be_given_up(new_home, spawn):
    home = new_home(timeout=0.2)
    tickets = [home.grant(), home.grant()]
    stopped, dead = (spawn().make(Mapper, ticket, timeout=30) for ticket in tickets)
    for mapper, ticket in zip((stopped, dead), tickets, strict=True):
        mapper.process.stop()
        with pytest.raises(softub.Timeout):
            home.revoke(ticket)
    stopped.process.resume()
    dead.process.kill()

    def revoked():
        try:
            return [home.revoke(ticket) for ticket in tickets]
        except softub.Timeout:
            return False

    wait_until(revoked)
    assert_bus_error(stopped, "store", b"late")
    assert home.peek() == pattern(MIB)


@pytest.mark.parametrize("end", ["kill", "close"])
def test_a_home_that_has_gone(spawn, connect, kind, end):
    home = spawn().make(filled_home)
    window = connect(home.grant(), kind).map(kind=kind)
    window.prefetch(0, PAGE)
    home.process.kill() if end == "kill" else home.close()
    errors = softub.PeerLost if end == "kill" else (softub.PeerLost, softub.AccessDenied)
    with pytest.raises(errors, match="window has failed"):
        window.flush()


@paths
@pytest.mark.parametrize(("end", "cause"), [("kill", "has gone"), ("revoke", "has revoked")])
def test_a_load_from_memory_that_is_gone_gets_sigbus_and_one_line(path, end, cause):
    script = """
        import contextlib, multiprocessing, os, resource, sys, softub
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        here, there = multiprocessing.Pipe()
        if (pid := os.fork()) == 0:
            here.close()
            segment = softub.open().alloc(1 << 20)
            there.send(ticket := segment.grant())
            there.recv()
            there.send(segment.revoke(ticket))
            with contextlib.suppress(EOFError):
                there.recv()
            os._exit(0)
        window = softub.open(path=sys.argv[1]).import_segment(here.recv()).map()
        buffer = window.buffer
        if sys.argv[2] == "kill":
            os.kill(pid, 9), os.wait()
        else:
            here.send(None), here.recv()
        while True:
            buffer[8192]
    """
    done = run_script(script, path, end)
    (line,) = done.stderr.splitlines()
    assert done.returncode == -signal.SIGBUS
    assert line.startswith("softub: a load from the page at offset 8192 of a window")
    assert cause in line


def test_a_load_waits_for_a_silent_home_until_that_is_given_up(spawn):
    home = spawn().make(filled_home)
    patient, hasty = (
        spawn().make(Mapper, home.grant(), path="wire", timeout=seconds) for seconds in (30, 0.5)
    )
    with home.process.stopped():
        patient.start("load", 8, PAGE)
        assert_bus_error(hasty, "load", 8)
    assert patient.process.result() == pattern(MIB)[PAGE : PAGE + 8]


def test_a_buffer_in_a_window_that_has_failed_is_refused(home, connect):
    ticket = home.grant()
    remote = connect(ticket)
    view, other = remote.map().buffer, remote._device.import_segment(home.grant())
    home.revoke(ticket)
    with pytest.raises(softub.Closed, match="window that has failed"):
        other.write(view[8:16])
    assert home.peek() == pattern(MIB)


@pytest.mark.parametrize("coherent", [True, False])
@pytest.mark.parametrize(
    "ending", ["pass", "del window", "device.close()", "window.close()", "window.flush()"]
)
def test_stores_that_cannot_be_written_back_are_reported_once(spawn, coherent, ending):
    home = spawn().make(filled_home)
    script = f"""
        import os, select, sys, softub
        device = softub.open(path="wire")
        window = device.import_segment(sys.argv[1]).map(coherent={coherent})
        window.prefetch(0, 1, write=True)
        window.buffer[0] ^= 1
        exited = os.pidfd_open(int(sys.argv[2]))
        os.kill(int(sys.argv[2]), 9)
        select.select([exited], [], [])
        try:
            {ending}
        except softub.PeerLost:
            print("softub: stores raised", file=sys.stderr)
    """
    (line,) = run_script(script, home.grant(), home.process.pid).stderr.splitlines()
    assert line.startswith("softub: stores ")


def test_a_home_that_leaves_after_the_last_use_is_no_error(home, connect, kind):
    with connect(home.grant(), kind).map(kind=kind) as window:
        with window.own("write"):
            window.buffer[0] = 1
        home.close()
    assert home.peek(1) == b"\1"


def test_a_failure_in_a_block_is_raised_as_it_ends(home, connect, kind):
    ticket = home.grant()
    window = connect(ticket, kind).map(kind=kind)
    with pytest.raises(softub.AccessDenied), window.own("write"):
        home.revoke(ticket)


def test_an_injected_failure_strikes_a_fetch_of_a_strict_window(home, connect):
    remote = connect(home.grant())
    window = remote.map(strict=True)
    with pytest.raises(softub.RequestFailed, match="poisoned"), window.own("read"):  # noqa: PT012
        remote._device.inject("status=rem_data_poison")
        window.prefetch()
