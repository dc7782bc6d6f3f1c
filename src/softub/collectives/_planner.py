"""From a collective's arguments to its program, which is made once for each shape of call."""

import functools
import hashlib
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from softub._core import Data, Program, checked_range, reductions
from softub._schedules import Algorithm, Network, choose_algorithm
from softub.collectives import _calls, _plan, _programs
from softub.collectives._calls import apart, describe, flatten, name_of, one_for_each
from softub.collectives._plan import Pattern
from softub.collectives._programs import DATA, OUT, Loop, Region, Steps, chunks, follow, in_slices

Op: TypeAlias = reductions.Reduction | Literal["average"]

# Of each kind of collective, the shapes of call whose programs are kept.
_KEPT = 256
# A rank that sends no more than this to all the others together saves steps by doing just that.
_SHORT = 32 << 10


class Shape(NamedTuple):
    """What calls have in common that can share a program."""

    # As a Mismatch quotes it.
    text: str
    program: Program
    # Of a reduction: its pattern, type and root.
    reduces: tuple[Pattern, str, int] | None = None
    # Of an all-to-all: the bytes that this rank expects of each, and then has for each.
    splits: tuple[int, ...] = ()


# With the buffer that it writes, and the one that it reads.
Call: TypeAlias = tuple[Shape, Data | None, Data | None]


class Planner:
    """It has a method for each of a Group's collectives, with the same arguments."""

    def __init__(
        self, rank: int, grid: tuple[int, ...], network: Network, algorithm: Algorithm | None
    ) -> None:
        self.rank = rank
        self.size = math.prod(grid)
        self.piece = _programs.piece_size(self.size)
        self._grid = grid
        self._network = network
        self._algorithm = algorithm
        kept = functools.lru_cache(_KEPT)
        self.reduction = kept(self._reduction)
        self._broadcasts = kept(self._broadcast)
        self._copies = kept(self._copy)
        self._exchanges = kept(self._exchange)
        self._barrier = meeting("barrier()")

    def all_reduce(self, data: Data, op: Op = "sum") -> Call:
        memory, dtype = flatten(data, True)
        return self.reduction("all-reduce", memory.size, dtype, op, 0), memory, memory

    def reduce(self, data: Data, root: int, op: Op = "sum") -> Call:
        root = self._checked(root)
        memory, dtype = flatten(data, root == self.rank)
        shape = self.reduction("reduce", memory.size, dtype, op, root)
        return shape, memory if root == self.rank else None, memory

    def reduce_scatter(self, out: Data, data: Data, op: Op = "sum") -> Call:
        mine, dtype = flatten(out, True)
        whole = one_for_each("data", data, mine, dtype, self.size)
        shape = self.reduction("reduce-scatter", mine.size, dtype, op, 0)
        return shape, mine, apart(whole, mine, -self.rank * mine.size)

    def broadcast(self, data: Data, root: int) -> Call:
        root = self._checked(root)
        memory, dtype = flatten(data, root != self.rank)
        shape = self._broadcasts(memory.size, dtype, root)
        return (shape, None, memory) if root == self.rank else (shape, memory, None)

    def all_gather(self, out: Data, data: Data) -> Call:
        return self._gather("all-gather", out, data, self.rank)

    def gather(self, out: Data | None, data: Data, root: int) -> Call:
        return self._gather("gather", out, data, self._checked(root))

    def scatter(self, out: Data, data: Data | None, root: int) -> Call:
        root = self._checked(root)
        mine, dtype = flatten(out, True)
        shape = self._copies("scatter", mine.size, dtype, root)
        if root != self.rank:
            return shape, mine, None
        whole = one_for_each("data", data, mine, dtype, self.size)
        return shape, mine, apart(whole, mine, -root * mine.size)

    def all_to_all(
        self,
        out: Data,
        data: Data,
        *,
        out_splits: Sequence[int] | None = None,
        data_splits: Sequence[int] | None = None,
    ) -> Call:
        target, out_type = flatten(out, True)
        source, dtype = flatten(data, False)
        if out_type != dtype and name_of(out_type) != name_of(dtype):
            raise ValueError(f"out has elements of {out_type} and data of {dtype}; use one type")
        if _calls.overlap(target, source):
            raise ValueError("all_to_all cannot work in place; give it an `out` of its own")
        taken = _calls.split("out_splits", out, target.size, out_splits, self.size)
        given = _calls.split("data_splits", data, source.size, data_splits, self.size)
        return self._exchanges(dtype, taken, given), target, source

    def barrier(self) -> Call:
        return self._barrier

    def _checked(self, root: int) -> int:
        return checked_range("root", root, 0, self.size - 1)

    def _gather(self, pattern: Pattern, out: Data, data: Data, root: int) -> Call:
        mine, dtype = flatten(data, False)
        shape = self._copies(pattern, mine.size, dtype, root)
        if root != self.rank:
            return shape, None, mine
        whole = one_for_each("out", out, mine, dtype, self.size)
        return shape, whole, apart(mine, whole, root * mine.size)

    def _reduction(self, pattern: Pattern, nbytes: int, dtype: str, op: str, root: int) -> Shape:
        """`nbytes` are those of the result."""
        rank, size = self.rank, self.size
        code = _calls.reduction(op, dtype)
        divisor = size if op == "average" else 1

        def of_parts(offset: int, length: int) -> Steps:
            moves = self._moves(pattern, nbytes * size)
            sources = self._parts(DATA, nbytes, offset, length)
            return follow(moves, sources, self._own(OUT, offset, length), divides=divisor > 1)

        def of_whole(offset: int, length: int) -> Steps:
            moves = self._moves(pattern, nbytes, root)
            keeps = pattern == "all-reduce" or rank == root
            targets = chunks(OUT, offset, length, size) if keeps else [None] * size
            return follow(moves, chunks(DATA, offset, length, size), targets, divides=divisor > 1)

        if pattern == "reduce-scatter":
            loops = in_slices(nbytes, self.piece, of_parts)
        elif pattern == "all-reduce" and self._is_short(nbytes):
            moves = self._moves("all-gather", nbytes * size)
            loops = [(1, 0, _programs.gather_and_reduce(moves, rank, size, nbytes, divisor > 1))]
        else:
            loops = in_slices(nbytes, self.piece * size, of_whole)
        text = _text(pattern, nbytes, dtype, root, f", op={op!r}")
        return Shape(text, _program(text, loops, 0, code, divisor), (pattern, dtype, root))

    def _broadcast(self, nbytes: int, dtype: str, root: int) -> Shape:
        rank, size = self.rank, self.size

        def steps(offset: int, length: int) -> Steps:
            moves, nowhere = self._moves("broadcast", nbytes, root), [None] * size
            if rank == root:
                return follow(moves, chunks(DATA, offset, length, size), nowhere)
            return follow(moves, nowhere, chunks(OUT, offset, length, size))

        if self._is_short(nbytes):
            loops = [(1, 0, _programs.from_root(rank, size, root, nbytes))]
        else:
            loops = in_slices(nbytes, self.piece * size, steps)
        text = _text("broadcast", nbytes, dtype, root)
        return Shape(text, _program(text, loops))

    def _copy(self, pattern: Pattern, each: int, dtype: str, root: int) -> Shape:
        """`root` is a rank that has every part, which in an all-gather is this one."""
        moves = self._moves(pattern, each * self.size, 0 if pattern == "all-gather" else root)

        def steps(offset: int, length: int) -> Steps:
            whole: Sequence[Region | None] = [None] * self.size
            if root == self.rank:
                whole = self._parts(DATA if pattern == "scatter" else OUT, each, offset, length)
            if pattern == "scatter":
                return follow(moves, whole, self._own(OUT, offset, length))
            return follow(moves, self._own(DATA, offset, length), whole)

        text = _text(pattern, each, dtype, root)
        return Shape(text, _program(text, in_slices(each, self.piece, steps)))

    def _exchange(self, dtype: str, taken: tuple[int, ...], given: tuple[int, ...]) -> Shape:
        # A sender adds what its receiver takes away, if the two mean the same size.
        balance = sum(
            _digest(f"{self.rank} {peer} {given[peer]}")
            - _digest(f"{peer} {self.rank} {taken[peer]}")
            for peer in range(self.size)
        )
        text = f"all_to_all({name_of(dtype)})"
        loops = [(1, 0, _programs.all_to_all(self.rank, taken, given))]
        return Shape(text, _program(text, loops, balance), splits=taken + given)

    def _is_short(self, nbytes: int) -> bool:
        return self._algorithm is None and self.size > 1 and nbytes * (self.size - 1) <= _SHORT

    def _moves(self, pattern: Pattern, nbytes: int, root: int = 0) -> list[_plan.Move]:
        algorithm = self._algorithm or choose_algorithm(self._grid, nbytes, self._network)
        return _plan.moves(pattern, algorithm, self._grid, self.rank, root)

    def _parts(self, area: int, each: int, offset: int, length: int) -> list[Region]:
        return [Region(area, rank * each + offset, length) for rank in range(self.size)]

    def _own(self, area: int, offset: int, length: int) -> list[Region | None]:
        mine = Region(area, offset, length)
        return [mine if rank == self.rank else None for rank in range(self.size)]


def meeting(text: str) -> Call:
    """A call in which ranks only check that all have made it."""
    return Shape(text, _program(text, [])), None, None


def _text(pattern: Pattern, nbytes: int, dtype: str, root: int, more: str = "") -> str:
    each = "" if pattern in ("all-reduce", "reduce", "broadcast") else " each"
    rooted = "" if "-" in pattern else f", root={root}"
    return f"{pattern.replace('-', '_')}({describe(nbytes, dtype)}{each}{rooted}{more})"


def _program(
    text: str, loops: list[Loop], balance: int = 0, code: int = 0, divisor: int = 1
) -> Program:
    return Program(loops, _digest(text), balance % (1 << 64), code, divisor)


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())
