"""Which algorithm suits a collective."""

import math
from typing import NamedTuple

from softub._schedules._algorithms import Algorithm


class Network(NamedTuple):
    """What joins the ranks."""

    # The seconds that a step takes even if it moves almost nothing.
    latency: float
    # The bytes that one rank can send in a second.
    bandwidth: float
    # The most ranks that can all send to one another at once, with no link holding them up.
    clique: int = 1


def choose_algorithm(shape: tuple[int, ...], nbytes: int, network: Network) -> Algorithm:
    """For a buffer of `nbytes`, among ranks that form the grid `shape`."""
    ranks = math.prod(shape)
    if len(shape) > 1 or ranks <= network.clique:
        return "dimensions"
    # A ring loads the links evenly, but has a step for each rank. That pays once a step's chunk
    # takes longer to send than the step takes to start.
    return "halving-doubling" if nbytes < ranks * network.latency * network.bandwidth else "ring"
