"""The two ranks of an Open MPI sample: rank 0 initiates and prints, and rank 1 is the target."""

import sys
from array import array
from itertools import repeat

from mpi4py import MPI

from benchmarks import cores, processes, timing

_WORLD = MPI.COMM_WORLD
_TARGET = 1


def _put(window: MPI.Win, size: int) -> tuple[float, bytes]:
    source = timing.new_buffer(size)

    def loop(count: int) -> None:
        # Naming the count and type is the fastest way to call it.
        put, flush, data = window.Put, window.Flush, (source, size, MPI.BYTE)
        for _ in repeat(None, count):
            put(data, 1)
            flush(1)

    count = timing.warm_up(loop)
    timing.scramble(source)
    return timing.time_each(loop, count), bytes(source)


def _fetch_add(window: MPI.Win, size: int) -> tuple[float, bytes]:
    total = 0

    def loop(count: int) -> None:
        nonlocal total
        fetch_and_op, flush = window.Fetch_and_op, window.Flush
        one, old = array("q", [1]), array("q", [0])
        for _ in repeat(None, count):
            fetch_and_op(one, old, 1)
            flush(1)
        total += count

    cost = timing.time_each(loop, timing.warm_up(loop))
    return cost, total.to_bytes(size, sys.byteorder)


def _one_sided(op: str, size: int) -> None:
    window = MPI.Win.Allocate(size, comm=_WORLD)
    memory = memoryview(window.tomemory())[:size]
    memory[:] = bytes(size)
    _WORLD.Barrier()
    if _WORLD.rank == _TARGET:
        _WORLD.Barrier()
        _WORLD.send(timing.checksum(memory), 0)
    else:
        window.Lock(_TARGET, MPI.LOCK_SHARED)
        cost, expected = {"write": _put, "fetch-add": _fetch_add}[op](window, size)
        window.Unlock(_TARGET)
        _WORLD.Barrier()
        timing.verify(expected, _WORLD.recv(source=_TARGET))
        print(cost)
    window.Free()


def _two_sided(size: int, window: int) -> None:
    buffer = timing.new_buffer(size)
    start, other = (_WORLD.Irecv, 0) if _WORLD.rank == _TARGET else (_WORLD.Isend, _TARGET)

    def exchange(count: int) -> None:
        # All messages share one buffer, as in the OSU bandwidth test, and carry the same bytes.
        requests = [MPI.Request()] * window
        for number in range(count):
            requests[number % window].Wait()
            requests[number % window] = start(buffer, other)
        MPI.Request.Waitall(requests)
        _WORLD.Barrier()  # A finished send only means that the socket has the bytes.

    def loop(count: int) -> None:
        _WORLD.send(count, _TARGET)
        exchange(count)

    if _WORLD.rank == _TARGET:
        while count := _WORLD.recv(source=0):
            exchange(count)
        _WORLD.send(timing.checksum(buffer), 0)
    else:
        count = timing.warm_up(loop)
        timing.scramble(buffer)
        cost = timing.time_each(loop, count)
        _WORLD.send(0, _TARGET)
        timing.verify(buffer, _WORLD.recv(source=_TARGET))
        print(cost)


def _all_reduce(size: int) -> None:
    data = timing.new_buffer(size).cast("f")
    data.cast("B")[:] = bytes(size)

    def loop(count: int) -> None:
        for _ in repeat(None, count):
            _WORLD.Allreduce(MPI.IN_PLACE, data)

    loop(3)
    count = _WORLD.bcast(max(3, round(timing.SAMPLE_SECONDS / timing.time_each(loop, 3))))
    cost = timing.time_each(loop, count)

    # Repeated sums of anything but zeros would overflow, so one more call is the check.
    def ramp(slope: int) -> memoryview:
        period = array("f", range(0, 1001 * slope, slope))
        return memoryview(period * (len(data) // len(period) + 1))[: len(data)]

    data[:] = ramp(1 + _WORLD.rank)
    loop(1)
    timing.verify(ramp(3), timing.checksum(data))
    if _WORLD.rank == 0:
        print(cost)


def _main(op: str, size: str, placement: str, window: str) -> None:
    processes.die_with_parent()
    if placement == "pinned":
        cores.pin(cores.pair()[_WORLD.rank])
    if op == "stream":
        _two_sided(int(size), int(window))
    elif op == "all-reduce":
        _all_reduce(int(size))
    else:
        _one_sided(op, int(size))


if __name__ == "__main__":
    _main(*sys.argv[1:])
