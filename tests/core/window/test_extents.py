"""What a pool needs: stripes, second copies and moves."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from support.homes import pattern
from support.processes import wait_until
from support.windows import MIB, PAGE, as_array

import softub
from softub._core._window._opening import Extent
from softub._core._window._window import Window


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
    with pytest.raises(ValueError, match="page boundaries"):
        Window(device, [Extent(extents[1].copies, 8, MIB), extents[2]], kind=kind)


@pytest.mark.parametrize("kind", ["paged", "explicit"])
@pytest.mark.parametrize("lost", [0, 1])
def test_either_copy_may_be_lost(new_home, device, kind, lost):
    homes = [new_home(), new_home()]
    extent = whole(device, *homes)
    window = Window(device, [extent], kind=kind)
    for step in (1, 2):
        with window.own("write"):
            as_array(window)[:] += 1
        expected = (np.array(pattern(MIB)) + step).tobytes()
        assert [home.peek() for home in homes] == [expected] * len(homes)
        assert window._lost() == [extent.copies[lost]] * (step - 1)
        homes.pop(lost % len(homes)).close("segment")
    with pytest.raises(softub.AccessDenied):
        window.flush()


@pytest.mark.parametrize("aborted", [False, True])
def test_no_store_is_lost_in_a_move(new_home, device, kind, aborted):
    first, old, new = new_home(), new_home(seed=1), new_home(seed=2)
    expected = np.frombuffer(first.peek() + old.peek(), np.uint64)
    cap = MIB if kind == "paged" else None
    window = Window(device, [whole(device, first), whole(device, old)], kind=kind, max_resident=cap)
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


def test_a_move_holds_up_a_flush_but_not_a_store_that_has_the_gil(new_home, device, kind):
    old, new = new_home(), new_home()
    window = Window(device, [whole(device, old)], kind=kind)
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


@pytest.mark.parametrize("call", ["invalidate", "own"])
def test_what_others_publish_during_a_move_is_seen(new_home, device, kind, call):
    old, new = new_home(), new_home()
    window = Window(device, [whole(device, old)], kind=kind)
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
    array = as_array(window)
    window._fail(softub.AccessDenied("the lease has expired"))
    assert not array.any()
    array[:] = 1
    with pytest.raises(softub.AccessDenied, match="lease has expired"):
        window.flush()
    window.close()
    assert home.peek() == pattern(MIB)
