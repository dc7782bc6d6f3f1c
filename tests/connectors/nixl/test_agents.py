"""What softub's `nixl` does on a bad day, between hosts, and with what it does not support."""

import ctypes
import gc
import os
import pickle
import random
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.agents import BLOCK, BLOCKS, Agent, blocks, errors, nixl
from support.cli import cli  # noqa: F401
from support.keys import KeyFile
from support.processes import wait_until


@pytest.fixture(params=["direct", "wire"])
def path(request, monkeypatch):
    monkeypatch.setenv("SOFTUB_PATH", request.param)


@pytest.fixture
def wire(monkeypatch):
    monkeypatch.setenv("SOFTUB_PATH", "wire")


@pytest.fixture
def meet(spawn):
    """Makes an agent here, which has read from one in another process."""

    def meet():
        ours, theirs = Agent("ours"), spawn().make(Agent, "theirs")
        ours.meet(theirs.where())
        ours.move("READ")
        ours.scramble()
        return ours, theirs

    yield meet
    gc.collect()


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def test_a_notification_follows_its_bytes(path, meet):
    ours, theirs = meet()
    for number in range(20):
        ours.scramble()
        order = random.sample(range(BLOCKS), BLOCKS)
        theirs.start("when_notified", "ours", message := b"\xff%d." % number)
        ours.move("WRITE", message, order)
        assert blocks(theirs.process.result(), order) == ours.bytes()


def test_threads_share_an_agent(path, meet):
    ours, theirs = meet()

    def read(block):
        sides = ours.local, [block], ours.remote, [BLOCKS - 1 - block]
        handle = ours.agent.make_prepped_xfer("READ", *sides, b"%d" % block)
        ours.agent.transfer(handle)
        ours.finish(handle)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(read, range(BLOCKS)))
    assert ours.bytes() == blocks(theirs.bytes(), slice(None, None, -1))
    assert sorted(map(int, theirs.call("get_new_notifs")["ours"])) == list(range(BLOCKS))


def test_the_python_calls_do_not_grow_with_the_descriptors(wire, meet):
    def calls(count):
        events, order = [], np.random.permutation(BLOCKS)[:count]
        sys.setprofile(note := lambda *event: events.append(event[1]))
        threading.setprofile(note)
        try:
            handle = ours.agent.make_prepped_xfer("READ", ours.local, order, ours.remote, order)
            ours.agent.transfer(handle)
            sys.setprofile(None)
            ours.finish(handle)
        finally:
            sys.setprofile(None)
            threading.setprofile(None)
        assert blocks(ours.bytes(), order) == blocks(theirs.bytes(), order)
        return len(events)

    ours, theirs = meet()
    assert min(calls(BLOCKS) for _ in range(3)) < calls(1) + BLOCKS // 2


def test_a_target_serves_while_its_interpreter_holds_the_gil(path, spawn):
    ours, theirs = Agent("ours"), spawn().make(Agent, "theirs")
    where, expected = theirs.where(), theirs.bytes()
    theirs.process.start(hold_the_gil, 1000)
    ours.meet(where)
    ours.move("READ", b"done")
    assert ours.bytes() == expected


def test_a_transfer_ends_while_its_initiator_computes(path, meet):
    ours, theirs = meet()
    theirs.start("when_notified", "ours", b"done")
    ours.start("WRITE", b"done")
    answers = []
    threading.Thread(target=lambda: answers.append(theirs.process.result())).start()
    deadline = time.monotonic() + 60
    while not answers and time.monotonic() < deadline:
        pass
    assert answers == [ours.bytes()]


@pytest.mark.slow
def test_a_paused_peer_is_waited_for(wire, meet):
    ours, theirs = meet()
    agent, expected = ours.agent, theirs.bytes()
    with theirs.process.stopped():
        handles = [ours.start("READ", b"read") for _ in range(5)]
        for number in range(50):
            agent.send_notif("theirs", b"%d" % number)
        # The last waits its turn, so it can be cancelled. The first may yet land.
        agent.release_xfer_handle(handles.pop())
        with pytest.raises(errors.nixlRepostActiveError, match="leave its memory alone"):
            agent.release_xfer_handle(handles[0])
        with pytest.raises(errors.nixlRepostActiveError):
            agent.transfer(handles[0])
        time.sleep(3)
        assert {agent.check_xfer_state(handle) for handle in handles} == {"PROC"}
        assert agent.check_remote_metadata("theirs")
    for handle in handles:
        ours.finish(handle)
    assert ours.bytes() == expected
    wait_until(lambda: b"49" in theirs.call("update_notifs")["ours"])
    messages = theirs.call("update_notifs")["ours"]
    assert messages.count(b"read") == 4
    assert [int(each) for each in messages if each != b"read"] == list(range(50))


@pytest.mark.slow
def test_a_peer_that_is_silent_for_the_grace_is_dropped_and_can_be_added_again(
    wire, meet, monkeypatch
):
    monkeypatch.setenv("SOFTUB_TIMEOUT", "2")
    ours, theirs = meet()
    where, before = theirs.where(), theirs.bytes()
    with theirs.process.stopped(), pytest.raises(errors.nixlRemoteDisconnectError):
        ours.move("WRITE", b"written")
    assert not ours.agent.check_remote_metadata("theirs")
    ours.meet(where)
    ours.move("READ")
    assert ours.bytes() == before
    assert theirs.call("get_new_notifs") == {}


def test_a_death_fails_what_runs_and_what_follows(wire, meet):
    ours, theirs = meet()
    theirs.process.stop()
    handles = [ours.start("READ") for _ in range(6)]
    theirs.process.kill()
    for handle in handles:
        with pytest.raises(errors.nixlRemoteDisconnectError, match="NIXL_ERR_REMOTE_DISCONNECT"):
            ours.finish(handle)
        ours.agent.release_xfer_handle(handle)
    assert not ours.agent.check_remote_metadata("theirs")
    with pytest.raises(errors.nixlNotFoundError, match="was dropped"):
        ours.start("READ")


def test_a_notification_to_the_dead_is_logged(path, meet, caplog):
    ours, theirs = meet()
    theirs.process.kill()
    ours.agent.send_notif("theirs", b"anyone?")
    wait_until(lambda: "cannot notify" in caplog.text)
    assert not ours.agent.check_remote_metadata("theirs")


@pytest.mark.parametrize("has_met", [False, True])
def test_a_successor_on_the_same_port_is_not_taken_for_the_dead(path, spawn, has_met):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        low = min(probe.getsockname()[1], 65_000)
    ports = {"SOFTUB_PORTS": f"{low}-{low + 50}"}
    ours, first = Agent("ours"), spawn().make(Agent, "theirs", **ports)
    metadata, *_ = where = first.where()
    ours.meet(where)
    if has_met:
        ours.move("READ")
    first.process.kill()
    second = spawn().make(Agent, "theirs", **ports)
    assert second.where()[0].split(b"/")[0] == metadata.split(b"/")[0]
    before = second.bytes()
    with pytest.raises(errors.nixlRemoteDisconnectError):
        ours.move("WRITE", b"for the first")
    assert (second.bytes(), second.call("get_new_notifs")) == (before, {})
    ours.meet(second.where())
    ours.move("READ")
    assert ours.bytes() == before


def test_memory_that_either_end_has_deregistered_is_not_touched(path, meet):
    ours, theirs = meet()
    before = ours.bytes(), theirs.bytes()
    base = theirs.where()[1]
    theirs.call("deregister_memory", errors.nixlRegDList(0, [(base, BLOCK * BLOCKS, 0, "")]))
    with pytest.raises(errors.nixlBackendError, match="registered"):
        ours.move("WRITE", b"written")
    assert ours.agent.check_remote_metadata("theirs")
    ours.agent.deregister_memory(ours.registered)
    with pytest.raises(errors.nixlNotFoundError, match="agent 'ours'"):
        ours.start("READ")
    assert (ours.bytes(), theirs.bytes(), theirs.call("get_new_notifs")) == (*before, {})


def test_a_registration_inside_another_outlives_it(path):
    ours, theirs = Agent("ours"), Agent("theirs")
    inner = theirs.agent.register_memory([(theirs.base, BLOCK, 0, "")], "DRAM")
    ours.meet(theirs.where())
    theirs.agent.deregister_memory(theirs.registered)
    ours.move("READ", b"", [0])
    assert ours.bytes()[:BLOCK] == theirs.bytes()[:BLOCK]
    theirs.agent.deregister_memory(inner)
    with pytest.raises(errors.nixlBackendError):
        ours.move("READ", b"", [0])


def test_a_list_that_is_refused_registers_nothing():
    ours, spare = Agent("ours"), np.zeros(BLOCK, np.uint8)
    good, before = (spare.ctypes.data, BLOCK, 0, ""), ours.where()
    with pytest.raises(errors.nixlNotSupportedError, match="overlap"):
        ours.agent.register_memory([good, (ours.base - 1, 2, 0, "")], "DRAM")
    with pytest.raises(errors.nixlBackendError):
        ours.agent.register_memory([good, (BLOCK, BLOCK, 0, "")], "DRAM")
    assert ours.where() == before
    ours.agent.register_memory([good], "DRAM")


def test_an_agent_sends_its_notifications_before_it_ends_and_leaves_nothing_open():
    theirs = Agent("theirs")
    Agent("first")
    threads = threading.active_count()
    ours = Agent("ours")
    ours.meet(theirs.where())
    metadata = ours.where()[0]
    ours.agent.send_notif("theirs", b"goodbye")
    del ours
    wait_until(lambda: theirs.agent.check_remote_xfer_done("ours", b"goodbye"))
    theirs.agent.make_connection(theirs.agent.add_remote_agent(metadata))
    wait_until(lambda: not theirs.agent.check_remote_metadata("ours"))
    wait_until(lambda: threading.active_count() <= threads)


@pytest.mark.slow
@pytest.mark.parametrize("with_address", [False, True])
def test_two_hosts_need_only_a_key(hosts, spawn, tmp_path, with_address):
    def agent(host, key):
        given = {"SOFTUB_ADDRESS": host.address} if with_address else {}
        return host.adopt(spawn()).make(Agent, os.urandom(4).hex(), SOFTUB_KEY=str(key), **given)

    key = KeyFile(tmp_path / "key")
    ours, theirs = agent(hosts[0], key), agent(hosts[1], key)
    ours.meet(theirs.where())
    ours.move("WRITE", b"done")
    assert theirs.bytes() == ours.bytes()
    assert list(theirs.call("get_new_notifs").values()) == [[b"done"]]

    stranger = agent(hosts[0], KeyFile(tmp_path / "other"))
    stranger.meet(theirs.where())
    with pytest.raises(Exception, match="key"):
        stranger.move("WRITE")
    assert theirs.bytes() == ours.bytes()


@pytest.mark.slow
def test_with_no_key_an_agent_stays_on_its_host_and_says_so(hosts, spawn):
    ours, theirs = (host.adopt(spawn()).make(Agent, host.address) for host in hosts)
    assert hosts[1].address not in hosts[1].run("ss -Hltun")
    ours.meet(theirs.where())
    with pytest.raises(Exception, match=r"only from its own host.*SOFTUB_KEY"):
        ours.move("READ")
    with pytest.raises(Exception, match="softub keygen"):
        hosts[0].adopt(spawn()).make(Agent, "bold", SOFTUB_ADDRESS=hosts[0].address)


def test_what_is_not_supported_is_refused_by_name():
    agent, config = nixl.nixl_agent("ours"), nixl.nixl_agent_config
    for name, attempt in {
        "FILE_SEG": lambda: agent.register_memory([(0, 8, 3, "")], "FILE"),
        "OBJ_SEG": lambda: agent.prep_xfer_dlist("", np.ones((1, 5), int), "OBJ"),
        "POSIX": lambda: agent.create_backend("POSIX"),
        "GDS": lambda: nixl.nixl_agent("other", config(backends=["UCX", "GDS"])),
        "enable_listen_thread": lambda: nixl.nixl_agent("other", config(True, True)),
        "fetch_remote_metadata": lambda: agent.fetch_remote_metadata("other"),
        "query_memory": lambda: agent.query_memory([], "UCX"),
        "65,536 characters": lambda: agent.send_notif("ours", bytes(65_536)),
        "softub run --nixl": lambda: agent.add_remote_agent(b"nixlSerDes|Agent"),
        "get_serialized_descs": lambda: agent.deserialize_descs(pickle.dumps([])),
    }.items():
        with pytest.raises(Exception, match=f"NIXL_ERR_.*{name}"):
            attempt()


@pytest.mark.parametrize(
    "descs",
    [[(1, 2)], [(1, 2, 3), (1, 2)], [(-1, 8, 0)], ["text"], np.ones((1, 3)), np.ones(3, int)],
)
def test_malformed_descriptors(descs):
    with pytest.raises(TypeError, match="rows of 3 unsigned integers"):
        nixl.nixl_agent("ours").get_xfer_descs(descs, "DRAM")


def test_a_length_cannot_wrap_around():
    ours = Agent("ours")
    for rows in [(ours.base + 8, 2**64 - 4, 0)], [(ours.base, 8, 0, 2**63, 3)]:
        with pytest.raises(errors.nixlNotFoundError):
            ours.agent.prep_xfer_dlist("", np.array(rows, np.uint64), "DRAM")


@pytest.mark.slow
def test_the_command_gives_it_beside_mooncake(cli):  # noqa: F811
    program = "import nixl, mooncake.engine as m; print(nixl.__file__, m.__file__)"
    printed = cli.output("run", "--nixl", "--mooncake", "--", sys.executable, "-c", program)
    assert ["_lookalikes" in path for path in printed.split()] == [True, True]
