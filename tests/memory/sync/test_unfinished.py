"""Holds that end without a release that succeeds. Their stores must not land on the next one's."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import run_script

import softub
from softub.memory import Claim, Lock, Window


def rob(remote, thief):
    """Cut a holder off until another has stored to its first bytes."""
    remote._device.inject("event=port_down")
    with thief.share() as shared, shared.own("write", 0, 4) as held:
        assert held.previous_died
        held.buffer[:] = b"next"
    remote._device.inject("event=port_active")


@pytest.mark.parametrize("end", ["device", "window", "dropped"])
def test_a_lost_hold_that_is_never_released_publishes_nothing(segment, user, end):
    remote = user()
    shared = remote.share()
    shared.own("write", 0, 8).wait().buffer[:] = b"too late"
    rob(remote, user(1))
    if end == "dropped":
        shared._thread_claim.claim = None  # as when its thread ends
        gc.collect()
    (shared.window if end == "window" else remote._device).close()
    assert segment.buffer[:8] == b"next\0\0\0\0"


def test_nor_does_one_that_is_held_at_exit(home):
    script = """
        import sys, softub
        shared = softub.open(path="wire", timeout=30).import_segment(sys.argv[1]).share()
        with shared.own("write", 0, 4) as held:
            held.buffer[:] = b"done"
        shared.own("write", 4, 4).wait().buffer[:] = b"half"
    """
    assert run_script(script, home.grant()).returncode == 0
    assert home.peek(8) == b"done\0\0\0\0"


@pytest.mark.parametrize("steps", [["_write_back"], ["_write_back", "_forfeit"]])
def test_an_interrupted_release_leaves_no_stores_to_land_later(segment, user, monkeypatch, steps):
    def interrupt(*_):
        raise KeyboardInterrupt

    shared, other = user().share(), user(1).share()
    interrupted = shared.own("write", 0, 4).wait()
    interrupted.buffer[:] = b"late"
    with monkeypatch.context() as patch:
        for step in steps:
            patch.setattr(Window, step, interrupt)
        with pytest.raises(KeyboardInterrupt):
            interrupted.release()
    with other.own("write", 0, 4) as held:
        assert held.previous_died
        held.buffer[:] = b"next"
    with shared.own("read", 0, 4) as held:
        assert held.buffer == b"next"
    assert segment.buffer[:4] == b"next"


@pytest.mark.parametrize("step", ["ready", "wait"])
def test_an_acquire_that_is_interrupted_as_it_succeeds_holds_nothing(user, monkeypatch, step):
    def interrupt_after(claim, *_):
        assert claim._advance() == 0
        raise KeyboardInterrupt

    lock = Lock(user())
    with monkeypatch.context() as patch:
        patch.setattr(Claim, step, interrupt_after)
        with pytest.raises(KeyboardInterrupt):
            lock.acquire()
    for each in (Lock(user(1)), lock):
        with each.acquire(0) as held:
            assert not held.previous_died


def test_a_thread_waits_for_a_sibling_that_has_yet_to_learn_of_its_loss(segment, user):
    """They have one cache, in which the stores of the two could not be told apart."""
    remote = user()
    shared = remote.share()
    lost = shared.own("write", 0, 8).wait()
    lost.buffer[:] = b"too late"
    rob(remote, user(1))
    with ThreadPoolExecutor(1) as thread:
        sibling = thread.submit(shared.own, "write", 2, 4).result()
        with pytest.raises(softub.Timeout, match="another thread"):
            sibling.wait(0.01)
        with pytest.raises(softub.LockLost):
            lost.release()
        with sibling:
            assert sibling.buffer == b"xt\0\0"
            sibling.buffer[2:] = b"ok"
    assert segment.buffer[:8] == b"nextok\0\0"
