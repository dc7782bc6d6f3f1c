"""Sets of destinations. Each is an int whose bit n stands for the node with number n.

One operation on such a set serves every destination at once, so the work of routing grows with
the links of a fabric and hardly with its pairs of nodes.
"""

from collections.abc import Iterator

# For each node, by neighbour: the destinations for which it may send to that neighbour.
Hops = list[dict[int, int]]


def members(destinations: int) -> Iterator[int]:
    """Their numbers, highest first."""
    while destinations:
        number = destinations.bit_length() - 1
        yield number
        destinations ^= 1 << number


def once_and_twice(sets: dict[int, int]) -> tuple[int, int]:
    """The destinations that are in any of the sets, and those that are in two or more."""
    once = twice = 0
    for destinations in sets.values():
        twice |= once & destinations
        once |= destinations
    return once, twice
