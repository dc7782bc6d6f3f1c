"""A forked child cannot use its parent's handles, and cannot harm them."""

import gc
import os
import threading
import traceback

import pytest
from support.homes import Home
from support.processes import run_script
from support.users import User

import softub

pytestmark = pytest.mark.unsanitized


def in_a_child(function):
    if (pid := os.fork()) == 0:
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def use_inherited_handles(ticket, path):
    device = softub.open(path=path, timeout=30)
    remote, jetty, segment = device.import_segment(ticket), device.create_jetty(), device.alloc(8)
    own = segment.grant()

    def child():
        for use in (
            lambda: remote.write(b"child"),
            lambda: remote.read(1),
            lambda: remote.fetch_add(0, 1),
            lambda: jetty.post_write(remote, b"child"),
            lambda: segment.revoke(own),
            lambda: device.alloc(8),
            lambda: device.import_segment(ticket),
            segment.grant,
            jetty.poll,
            jetty.wait,
            device.create_jetty,
            device.counters,
        ):
            with pytest.raises(softub.Closed, match=r"inherited through fork.*open a new device"):
                use()
        for handle in (segment, remote, jetty, device):
            handle.close()
        with softub.open(path=path, timeout=30) as fresh:
            fresh.import_segment(own).write(b"by child")

    in_a_child(child)
    assert segment.buffer == b"by child"
    assert remote.fetch_add(0, 1) == 0


def test_a_child_gets_a_clear_error_and_opens_its_own_device(spawn, home, path):
    spawn().call(use_inherited_handles, home.grant(), path)


def fork_during_traffic(ticket, path):
    user, seen, stop = User(ticket, path=path), [], threading.Event()

    def count():
        while not stop.wait(0.0001):
            seen.extend(user.count(10))

    def child():
        user.device.close()
        gc.collect()
        User(ticket, path=path).count(1, offset=8)

    counter = threading.Thread(target=count)
    counter.start()
    for _ in range(10):
        in_a_child(child)
    stop.set()
    counter.join()
    return seen + user.count(1)


def test_children_leave_the_parents_traffic_alone(spawn, home, path):
    seen = spawn().call(fork_during_traffic, home.grant(), path)
    assert seen == list(range(home.word()))
    assert home.word(8) == 10


def test_a_child_that_exits_normally_closes_nothing_of_the_parents(path):
    script = """
        import os, sys, softub

        home, user = softub.open(), softub.open(path=sys.argv[1], timeout=30)
        data = bytearray(5)
        remote, jetty = user.import_segment(home.register(data).grant()), user.create_jetty()
        jetty.post_write(remote, b"fo")
        if os.fork() == 0:
            sys.exit()
        assert os.wait()[1] == 0 and jetty.wait()[0].ok
        remote.write(b"rk!", 2)
        print(data.decode())
    """
    # From 3.12 on, Python warns of any fork in a process that has threads.
    done = run_script(script, path, env={"PYTHONWARNINGS": "ignore:This process"})
    assert (done.stdout, done.stderr) == ("fork!\n", "")


def leave_a_child(fifo):
    if os.fork() == 0:
        fifo.read_bytes()
        os._exit(0)


def test_a_living_child_does_not_hide_its_parents_death(spawn, tmp_path, device, home, remote):
    address, fifo = home.address(), tmp_path / "fifo"
    os.mkfifo(fifo)
    home.process.call(leave_a_child, fifo)
    # The child lives from the time that this opens until it closes.
    with fifo.open("wb"):
        home.process.kill()
        with pytest.raises(softub.PeerLost, match="exited"):
            remote.write(b"x")
        assert spawn().make(Home, address=address).address() == address
