"""What a pool needs: stripes, second copies and moves."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from support.homes import pattern
from support.processes import run_script, wait_until
from support.windows import MIB, PAGE, as_array, filled_home

import softub
from softub._core import Extent, Follower, MoveSignal, Window

caches = pytest.mark.parametrize("kind", ["paged", "explicit"])
coherent = pytest.mark.parametrize("kind", ["shared", "paged"])


@pytest.fixture
def device(kind):
    with softub.open(path="direct" if kind == "shared" else "wire", timeout=30) as device:
        yield device


def whole(device, *homes):
    copies = tuple(device.import_segment(home.grant()) for home in homes)
    return Extent(copies, 0, copies[0].size)


def test_stripes_make_one_range(new_home, device, kind):
    homes = [new_home(size, seed=n) for n, size in enumerate([MIB, 2 * MIB, MIB, 5000])]
    extents = [whole(device, home) for home in homes]
    extents[0] = Extent(extents[0].copies, 9000, MIB - 9000)
    window = Window(device, extents, kind=kind)

    def at_home():
        return b"".join(home.peek() for home in homes)[9000:]

    expected = (np.frombuffer(at_home(), np.uint8) + 1).tobytes()
    with window.own("write"):
        as_array(window)[:] += 1
    assert at_home() == expected
    with pytest.raises(ValueError, match="multiple of 1 MiB"):
        Window(device, [extents[1], extents[3], extents[2]], kind=kind)
    with pytest.raises(ValueError, match="multiples of 4,096"):
        Window(device, [Extent(extents[1].copies, 8, MIB), extents[2]], kind=kind)


@caches
@pytest.mark.parametrize("lost", [0, 1])
def test_either_copy_may_be_lost(new_home, device, kind, lost):
    homes = [new_home(), new_home()]
    extent = whole(device, *homes)
    window = Window(device, [extent], kind=kind, coherence="never")
    for step in (1, 2):
        with window.own("write"):
            as_array(window)[:] += 1
        expected = (np.array(pattern(MIB)) + step).tobytes()
        assert [home.peek() for home in homes] == [expected] * len(homes)
        assert window._lost() == [extent.copies[lost]] * (step - 1)
        homes.pop(lost % len(homes)).close("segment")
    with pytest.raises(softub.AccessDenied):
        window.flush()


@caches
@pytest.mark.parametrize("aborted", [False, True])
def test_no_store_to_a_cache_is_lost_in_a_move(new_home, device, kind, aborted):
    first, old, new = new_home(), new_home(seed=1), new_home(seed=2)
    expected = np.frombuffer(first.peek() + old.peek(), np.uint64)
    cap = MIB if kind == "paged" else None
    extents = [whole(device, first), whole(device, old)]
    window = Window(device, extents, kind=kind, max_resident=cap, coherence="never")
    if kind == "explicit":
        window.prefetch()
    words, rounds, stop = as_array(window, np.uint64), [], threading.Event()

    def add():
        while not stop.is_set():
            rounds.append(np.add(words, 1, out=words) is None)

    def let_it_run():
        target = len(rounds) + 2
        wait_until(lambda: len(rounds) >= target)

    thread = threading.Thread(target=add)
    thread.start()
    try:
        let_it_run()
        with window._moving(1) as switch:
            new.poke(old.peek())
            let_it_run()
            assert old.peek() == new.peek()
            if not aborted:
                switch(whole(device, new))
        (new if aborted else old).close()
        let_it_run()
    finally:
        stop.set()
        thread.join()
    window.flush()
    assert first.peek() + (old if aborted else new).peek() == (expected + len(rounds)).tobytes()


@caches
def test_a_move_holds_up_a_flush_but_not_a_store_that_has_the_gil(new_home, device, kind):
    old, new = new_home(), new_home()
    window = Window(device, [whole(device, old)], kind=kind, coherence="never")
    window.prefetch()
    flusher = threading.Thread(target=window.flush)
    with window._moving(0) as switch:
        window.buffer[:2] = b"me"
        flusher.start()
        flusher.join(0.05)
        assert flusher.is_alive()
        new.poke(b"other", 2)
        switch(whole(device, new))
    flusher.join()
    assert (old.peek(), new.peek(7)) == (pattern(MIB), b"meother")


@caches
@pytest.mark.parametrize("call", ["invalidate", "own"])
def test_what_others_publish_during_a_move_is_seen(new_home, device, kind, call):
    old, new = new_home(), new_home()
    window = Window(device, [whole(device, old)], kind=kind, coherence="never")
    window.prefetch()

    def look():
        if call == "invalidate":
            window.invalidate()
            return bytes(window.buffer[:5])
        with window.own("read"):
            return bytes(window.buffer[:5])

    with ThreadPoolExecutor(1) as thread, window._moving(0) as switch:
        # Another borrower may have followed the move before this one.
        new.poke(b"other")
        seen = thread.submit(look)
        wait([seen], 0.05)
        switch(whole(device, new))
    assert seen.result() == b"other"


class Moving:
    """The two Homes of a move, in a process whose interpreter a window cannot hold up."""

    def __init__(self):
        self.homes = {"source": filled_home(), "target": filled_home(seed=1)}
        self.signals = {name: MoveSignal(home.device) for name, home in self.homes.items()}

    def tickets(self):
        return [(str(self.homes[n].grant()), str(self.signals[n].ticket)) for n in self.homes]

    def peek(self, name):
        return self.homes[name].peek()

    def copy(self):
        self.signals["source"].ask_to_leave()
        wait_until(lambda: self.signals["source"].has_left)
        self.homes["target"].poke(self.peek("source"))

    def move(self, is_committed, herald):
        """Only `herald` gives the verdict. Returns whether the source stayed as it was copied."""
        self.copy()
        time.sleep(0.05)
        is_unchanged = self.peek("source") == self.peek("target")
        if herald == "target":
            self.homes["source"].device.close()
        self.signals[herald].decide(is_committed)
        return is_unchanged

    def withdraw_signals(self):
        self.copy()
        for each in self.signals.values():
            each.close()


def followed(device, kind, homes):
    (old, source), (new, target) = ([*map(device.import_segment, t)] for t in homes.tickets())
    window = Window(device, [Extent((old,), 0, MIB)], kind=kind)
    return window, lambda: Follower([(window, 0, Extent((new,), 0, MIB))], [], target, source)


@coherent
@pytest.mark.parametrize(
    ("is_committed", "herald"), [(True, "source"), (True, "target"), (False, "source")]
)
def test_a_coherent_window_follows_a_move_while_a_store_has_the_gil(
    spawn, device, kind, is_committed, herald
):
    homes = spawn().make(Moving)
    window, follow = followed(device, kind, homes)
    follower, words = follow(), window.buffer.cast("Q")
    expected, rounds = np.frombuffer(pattern(MIB), np.uint64).copy(), 0
    homes.start("move", is_committed, herald)
    while rounds < 2 or not homes.process._pipe.poll():
        for place in range(0, len(words), 512):
            words[place] += 1
        rounds += 1
    assert homes.process.result()
    words[0] += 1
    # The Home's verdict stands.
    assert follower.finish(not is_committed) == is_committed
    window.flush()
    expected[::512] += rounds
    expected[0] += 1
    assert homes.peek("target" if is_committed else "source") == expected.tobytes()
    assert window.kind == kind


@coherent
def test_signals_that_are_refused_are_no_verdict(spawn, device, kind):
    homes = spawn().make(Moving)
    window, follow = followed(device, kind, homes)
    follower = follow()
    homes.withdraw_signals()
    wait_until(window._native.failure)
    with pytest.raises(softub.RequestFailed, match="neither Home says where it is"):
        window.flush()
    assert not follower.finish(False)


@pytest.mark.parametrize("kind", ["shared"])
def test_a_registered_part_of_a_shared_window_cannot_move(spawn, device, kind):
    window, follow = followed(device, kind, spawn().make(Moving))
    with device.register(window.buffer[:PAGE]), pytest.raises(ValueError, match="registered"):
        follow()
    assert not follow().finish(False)


def test_touches_show_the_granules_in_use(new_home, device, kind):
    window = Window(device, [whole(device, new_home(3 * MIB))], kind=kind)
    for granule in (2, 0):
        with window.own("read", granule * MIB, 32 * PAGE):
            as_array(window)[granule * MIB :][: 32 * PAGE].sum()
        counts = window._touches(True)
        assert counts.pop(granule) >= 32
        assert counts == [0, 0]


def test_an_imposed_failure(home, device, kind):
    window = Window(device, [whole(device, home)], kind=kind)
    window.prefetch()
    if kind == "explicit":
        window.buffer[:] = bytes(MIB)
    window._fail(softub.AccessDenied("the lease has expired"))
    with pytest.raises(softub.AccessDenied, match="lease has expired"):
        window.flush()
    window.close()
    assert home.peek() == pattern(MIB)


@coherent
@pytest.mark.parametrize("access", ["view[0]", "view[0] = 1"])
def test_an_access_after_an_imposed_failure_says_why(home, kind, access):
    done = run_script(
        f"""
        import sys, softub
        device = softub.open(path={"direct" if kind == "shared" else "wire"!r})
        window = device.import_segment(sys.argv[1]).map(kind={kind!r})
        window.prefetch()
        view = window.buffer
        window._fail(softub.AccessDenied("the lease has expired"))
        {access}
        """,
        home.grant(),
    )
    assert done.returncode == -signal.SIGBUS
    (line,) = done.stderr.splitlines()
    assert line.endswith("the lease has expired")
    assert home.peek() == pattern(MIB)
