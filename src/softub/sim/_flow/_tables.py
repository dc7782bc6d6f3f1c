"""Route tables as arrays, to look up many destinations at once as a node looks up one."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from softub._base import headers
from softub._topology import ENTITY_BITS, Table, Ways
from softub.sim._flow._arrays import Flags, Ints

_CNA_BITS = headers.CNA_BITS
_PORT_BITS = 16


class Lookup:
    """Each distinct Ways has an index. Its ports lie in `ports` from `first`, in their order."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables
        index: dict[Ways, int] = defaultdict(lambda: len(index))
        nowhere = Ways(())
        self._defaults = np.array([index[table.default or nowhere] for table in tables])

        by_length: dict[int, dict[int, int]] = defaultdict(dict)
        exact: dict[int, int] = {}
        for node, table in enumerate(tables):
            for (cna, length), ways in table.prefixes.items():
                by_length[length][(node << _CNA_BITS | cna) >> _CNA_BITS - length] = index[ways]
            for cna, ways in table.exact.items():
                exact[(node << _CNA_BITS | cna) >> ENTITY_BITS] = index[ways]
        levels = [(_CNA_BITS - n, by_length[n]) for n in sorted(by_length, reverse=True)]
        self._levels = [
            self._level(ignored, routes)
            for ignored, routes in (*levels, (ENTITY_BITS, exact))
            if routes
        ]

        counts = np.array([[len(ports) for ports in ways] for ways in index])
        self.shortest, self.other, self.backup = counts.T
        self.first = np.cumsum(counts.sum(axis=1)) - counts.sum(axis=1)
        self.ports = np.array([p for ways in index for ports in ways for p in ports], np.int64)

    def find(self, nodes: Ints, cnas: Ints) -> Ints:
        ways: Ints = self._defaults[nodes]
        whole = nodes << _CNA_BITS | cnas
        missed = np.ones(len(nodes), bool)
        for ignored, has_any, keys, values in self._levels:
            asking = np.flatnonzero(missed & has_any[nodes])
            wanted = whole[asking] >> ignored
            at = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
            hit = keys[at] == wanted
            ways[asking[hit]] = values[at[hit]]
            missed[asking[hit]] = False
        return ways

    def steps_up(self, nodes: Ints, ins: Ints, outs: Ints) -> Flags:
        """Whether a packet that comes and goes by these ports moves up a virtual lane."""
        wanted = (nodes << _PORT_BITS | ins) << _PORT_BITS | outs
        found: Flags = self._steps[np.searchsorted(self._steps[:-1], wanted)] == wanted
        return found

    @cached_property
    def _steps(self) -> Ints:
        """In order, and then one that matches nothing."""
        keys = [
            (node << _PORT_BITS | way_in) << _PORT_BITS | out
            for node, table in enumerate(self._tables)
            for way_in, outs in table.steps.items()
            for out in outs
        ]
        return np.array([*sorted(keys), -1], np.int64)

    def _level(self, ignored: int, routes: dict[int, int]) -> tuple[int, Flags, Ints, Ints]:
        keys, values = np.fromiter(routes, np.int64), np.fromiter(routes.values(), np.int64)
        has_any = np.zeros(len(self._defaults), bool)
        has_any[keys >> _CNA_BITS - ignored] = True
        order = np.argsort(keys)
        return ignored, has_any, keys[order], values[order]
