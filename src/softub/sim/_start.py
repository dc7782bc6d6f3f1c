"""Starting a fabric in virtual time."""

import operator
import os
from contextlib import ExitStack

from softub._base import SECOND, public
from softub._topology import Topology, load_topology
from softub.fabric import MAX_NODES, Fabric, too_many_nodes
from softub.sim._backend import VirtualBackend


@public("softub.sim")
def start(
    topology: str | os.PathLike[str] | Topology, *, seed: int = 0, trace: bool = False
) -> Fabric:
    """Start a fabric in virtual time, and return once its routes are installed.

    Time passes only while the fabric or one of its devices waits. Use them from one thread.

    topology: a short form, such as "clos:hosts=4,leaves=2,spines=2", or a TOML file.
    seed: the same program with the same seed does the same, to the picosecond.
    trace: record every frame for `Fabric.trace`.
    """
    if not 0 <= operator.index(seed) < 1 << 64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, got {seed}")
    loaded = load_topology(topology)
    if len(loaded.nodes) > MAX_NODES:
        raise too_many_nodes(f"{len(loaded.nodes):,}")
    backend = VirtualBackend(loaded, seed=seed, trace=trace)
    with ExitStack() as on_failure:
        fabric = on_failure.enter_context(Fabric(loaded, backend))
        backend.start_manager()
        fabric.settle(backend.wait / SECOND)
        on_failure.pop_all()
    return fabric
