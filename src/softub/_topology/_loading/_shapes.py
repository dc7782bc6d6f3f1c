"""The regular shapes. Each names its hosts and switches, and says which are cabled together."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from softub._topology._loading._values import NodeCount, PortCount, Section
from softub._topology._model import MAX_NODES


class Shape(Section):
    # The parallel cables wherever a host is attached.
    ports: PortCount = 1

    @abstractmethod
    def host_count(self) -> int: ...

    def switches(self) -> list[str]:
        return []

    @abstractmethod
    def cables(self) -> Iterator[tuple[int, int]]:
        """The two nodes of each cable, counting the hosts first and then the switches."""


class Star(Shape):
    hosts: NodeCount

    def host_count(self) -> int:
        return self.hosts

    def switches(self) -> list[str]:
        return ["switch0"]

    def cables(self) -> Iterator[tuple[int, int]]:
        for host in range(self.hosts):
            yield from [(host, self.hosts)] * self.ports


class Clos(Shape):
    hosts: NodeCount
    leaves: NodeCount
    spines: NodeCount
    uplinks: PortCount = 1

    @model_validator(mode="after")
    def _no_empty_leaf(self) -> Self:
        if self.leaves > self.hosts:
            raise ValueError(f"leaves must be from 1 to hosts ({self.hosts}), not {self.leaves}")
        return self

    def host_count(self) -> int:
        return self.hosts

    def switches(self) -> list[str]:
        leaves = [f"leaf{n}" for n in range(self.leaves)]
        return leaves + [f"spine{n}" for n in range(self.spines)]

    def cables(self) -> Iterator[tuple[int, int]]:
        leaves = range(self.hosts, self.hosts + self.leaves)
        each, spare = divmod(self.hosts, self.leaves)
        leaf_of_host = (leaf for n, leaf in enumerate(leaves) for _ in range(each + (n < spare)))
        for host, leaf in enumerate(leaf_of_host):
            yield from [(host, leaf)] * self.ports
        for leaf in leaves:
            for spine in range(leaves.stop, leaves.stop + self.spines):
                yield from [(leaf, spine)] * self.uplinks


def _read_size(written: str) -> list[int]:
    sides = [side.strip() for side in written.lower().split("x")]
    if not all(side.isdecimal() and len(side) < 9 and int(side) >= 2 for side in sides):
        raise ValueError(f"must be sides of 2 or more, such as 8 or 4x4x2, not {written!r}")
    if (hosts := math.prod(map(int, sides))) > MAX_NODES:
        raise ValueError(f"makes {hosts} nodes, and the most is {MAX_NODES}")
    return [int(side) for side in sides]


class Grid(Shape):
    """Hosts at the points of a grid, numbered with the last coordinate changing fastest."""

    size: Annotated[list[int], BeforeValidator(_read_size)]

    def host_count(self) -> int:
        return math.prod(self.size)

    @abstractmethod
    def partners(self, place: int, side: int) -> Iterable[int]:
        """The places along one dimension to which this one runs a cable."""

    def cables(self) -> Iterator[tuple[int, int]]:
        stride = 1
        for side in reversed(self.size):
            for host in range(self.host_count()):
                place = host // stride % side
                for partner in self.partners(place, side):
                    yield from [(host, host + (partner - place) * stride)] * self.ports
            stride *= side


class Mesh(Grid):
    def partners(self, place: int, side: int) -> Iterable[int]:
        return range(place + 1, side)


class Torus(Grid):
    def partners(self, place: int, side: int) -> Iterable[int]:
        # A ring of two has one cable.
        return [] if (place, side) == (1, 2) else [(place + 1) % side]


SHAPES: dict[str, type[Shape]] = {"star": Star, "clos": Clos, "mesh": Mesh, "torus": Torus}
