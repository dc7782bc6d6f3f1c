"""iperf3 between two network namespaces. Run alone, it prints the seconds that a byte takes."""

import json
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks import namespace, processes
from benchmarks.contenders.softub_fabric import ENDS, TOPOLOGY
from benchmarks.model import BenchmarkError, Contender, Work

AVAILABLE = shutil.which("iperf3") is not None and os.access("/dev/net/tun", os.R_OK | os.W_OK)
SECONDS = 2
_ADDRESSES = "10.0.0.1", "10.0.0.2"
_MTU = 4096
_MODULE = "benchmarks.contenders.ip_streams"


def _sample(kind: str, work: Work, peers: Path) -> float:
    return work.size * processes.run_for_figure([sys.executable, "-m", _MODULE, kind])


NICS = Contender("softub", {"unpinned": partial(_sample, "nics")}, needs_peers=False)
VETH = Contender("veth", {"unpinned": partial(_sample, "veth")}, needs_peers=False)


def _join_by_nics(stack: ExitStack, pids: list[int]) -> None:
    import softub.fabric
    import softub.nic

    name = stack.enter_context(softub.fabric.start(TOPOLOGY)).name
    for pid, node, address in zip(pids, ENDS, _ADDRESSES, strict=True):
        netns = f"/proc/{pid}/ns/net"
        stack.enter_context(softub.nic.open(f"{address}/24", fabric=name, node=node, netns=netns))


def _join_by_veth(stack: ExitStack, pids: list[int]) -> None:
    namespace.join(dict(zip(pids, _ADDRESSES, strict=True)), _MTU)


def _measure(join: Callable[[ExitStack, list[int]], None]) -> float:
    with ExitStack() as stack:
        pids = [stack.enter_context(namespace.another()) for _ in ENDS]
        join(stack, pids)
        listen = [*namespace.inside(pids[1]), "iperf3", "-s", "-1", "--forceflush"]
        server = stack.enter_context(processes.Child(listen))
        while "listening" not in server.read_line():
            pass
        client = [*namespace.inside(pids[0]), "iperf3", "-J", "-t", SECONDS, "-c", _ADDRESSES[1]]
        received = json.loads(processes.run(client))["end"]["sum_received"]
        if received["bytes"] == 0:
            raise BenchmarkError("iperf3 received nothing")
        return float(received["seconds"] / received["bytes"])


if __name__ == "__main__":
    print(_measure({"nics": _join_by_nics, "veth": _join_by_veth}[sys.argv[1]]))
