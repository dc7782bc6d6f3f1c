"""Many threads on one device, and closing things under them."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.homes import Home, pattern
from support.processes import MAX_WAIT, run_script, wait_until

import softub


@pytest.fixture
def pool():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    pool = ThreadPoolExecutor(8)
    yield pool
    # Closing the device is what frees the threads of a test that has failed.
    pool.shutdown(wait=False)
    sys.setswitchinterval(interval)


def test_threads_share_one_import(pool, home, remote):
    def work(n):
        seen = []
        for turn in range(30):
            data = pattern(100_000 if turn % 3 == 0 else 100, seed=100 * n + turn)
            remote.write(data, 8 + n * 100_000)
            assert remote.read(len(data), 8 + n * 100_000) == bytes(data)
            seen.append(remote.fetch_add(0, 1))
        return seen

    assert sorted(value for seen in pool.map(work, range(8)) for value in seen) == list(range(240))


def test_threads_share_one_jetty(pool, remote, jetty):
    def work(n):
        done = []
        for turn in range(50):
            jetty.post_atomic(remote, "add", 0, 1, wr_id=(n, turn, 0))
            jetty.post_write(remote, bytes(70_000), 8, wr_id=(n, turn, 1))
            done += jetty.wait(2)
        return done

    done = [completion for some in pool.map(work, range(8)) for completion in some]
    assert len({c.wr_id for c in done if c.ok}) == 800
    assert sorted(c.value for c in done if c.operation == "atomic") == list(range(400))


def test_threads_grant_import_and_revoke(pool, device):
    segment = device.alloc(8)

    def work(_):
        for _ in range(20):
            ticket = segment.grant()
            remote = device.import_segment(ticket)
            remote.fetch_add(0, 1)
            segment.revoke(ticket)
            with pytest.raises(softub.AccessDenied):
                remote.fetch_add(0, 1)

    list(pool.map(work, range(8)))
    assert int.from_bytes(segment.buffer, "little") == 160


def test_waiting_lets_other_threads_run(spawn, pool, device, jetty):
    home = spawn().make(Home, "register")
    remote = device.import_segment(home.grant())
    home.process.stop()
    blocked = [pool.submit(remote.fetch_add, 0, 1), pool.submit(jetty.wait)]
    wait_until(lambda: all(call.running() for call in blocked))
    # Only this thread can end those calls, and it needs the GIL for that.
    time.sleep(0.1)
    assert not any(call.done() for call in blocked)
    home.process.resume()
    assert blocked[0].result() == 0
    jetty.post_write(remote, b"x", wr_id="woken")
    assert blocked[1].result()[0].wr_id == "woken"


@pytest.mark.parametrize("closed", ["device", "jetty"])
def test_closing_wakes_a_waiter(pool, device, jetty, closed):
    waiter = pool.submit(jetty.wait, 1, None)
    time.sleep(0.02)
    (device if closed == "device" else jetty).close()
    assert isinstance(waiter.exception(MAX_WAIT), softub.Closed)


def test_closing_a_device_under_busy_threads(pool, home, path):
    ticket, data = home.grant(), bytes(1 << 20)

    def repeat(action, started):
        action()
        started.wait()
        while True:
            action()

    def race():
        device = softub.open(path=path, timeout=MAX_WAIT)
        remote, jetty, kept = device.import_segment(ticket), device.create_jetty(), []
        actions = [
            lambda: remote.write(data),
            lambda: remote.read(100),
            lambda: (jetty.post_write(remote, data), jetty.wait()),
            lambda: kept.append(device.import_segment(ticket)),
            lambda: kept.append(device.create_jetty(depth=1)),
            lambda: (segment := device.alloc(8), segment.grant(), segment.close()),
        ]
        started = threading.Barrier(len(actions) + 1, timeout=MAX_WAIT)
        calls = [pool.submit(repeat, action, started) for action in actions]
        started.wait()
        device.close()
        assert [type(call.exception(MAX_WAIT)) for call in calls] == [softub.Closed] * len(calls)

    for _ in range(10):
        race()


def test_threads_close_one_device_together(pool):
    def close(device, data, together):
        together.wait()
        device.close()
        data.append(0)  # which a buffer that is still lent refuses

    for _ in range(50):
        device, data = softub.open(), bytearray(8)
        device.register(data).grant()
        together = threading.Barrier(4, timeout=MAX_WAIT)
        for call in [pool.submit(close, device, data, together) for _ in range(4)]:
            call.result()


def test_the_interpreter_exits_with_daemon_threads_in_calls(home, path):
    script = """
        import sys, threading, time, softub

        device = softub.open(path=sys.argv[2])
        remote, jetty = device.import_segment(sys.argv[1]), device.create_jetty()
        data = bytes(1 << 20)

        def repeat(action):
            try:
                while True:
                    action()
            except softub.Closed:
                pass

        class Dawdling:
            def __index__(self):
                while True:
                    time.sleep(0)

        for action in (
            lambda: remote.write(data, Dawdling()),  # Python code, called from native code
            lambda: jetty.wait(timeout=None),
            jetty.poll,
            lambda: remote.write(data),
            lambda: remote.fetch_add(0, 1),
            lambda: softub.open().alloc(1 << 20).grant(),
        ):
            threading.Thread(target=repeat, args=[action], daemon=True).start()
        time.sleep(0.1)
        sys.exit(7)
    """
    done = run_script(script, home.grant(), path)
    assert (done.returncode, done.stderr) == (7, "")


@pytest.mark.parametrize("action", ["remote.fetch_add(0, 1)", "fail()"])
def test_the_interpreter_exits_with_daemon_threads_in_errors(home, action):
    script = f"""
        import sys, threading, time, softub
        from softub._base import _errors
        from softub._core import _completion

        def dawdle(*arguments):
            inside.set()
            while True:
                time.sleep(0)

        def fail():
            jetty.post_write(remote, b"x", remote.size)
            jetty.wait()

        # These are the Python functions that native code calls to make an error.
        _errors.from_refusal = _completion._cause = dawdle
        device, inside = softub.open(), threading.Event()
        remote, jetty = device.import_segment(sys.argv[1]), device.create_jetty()
        if "remote" in {action!r}:
            remote.close()
        threading.Thread(target=lambda: {action}, daemon=True).start()
        sys.exit(7 if inside.wait(30) else 1)
    """
    done = run_script(script, home.grant())
    assert (done.returncode, done.stderr) == (7, "")
