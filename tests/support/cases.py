"""Small cases in ns-3-UB's format, and the `softub sim` command."""

import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
SIM = [sys.executable, "-m", "softub", "sim"]
RECORDED = ROOT.parent / "shared/ns3ub/cases"

needs_recorded_cases = pytest.mark.skipif(
    not RECORDED.is_dir(), reason="needs ../shared beside the repository"
)

HEADERS = {
    "node": "nodeId,nodeType,portNum,forwardDelay",
    "topology": "nodeId1,portId1,nodeId2,portId2,bandwidth,delay",
    "routing_table": "nodeId,dstNodeId,dstPortId,outPorts,metrics",
    "traffic": (
        "taskId,sourceNode,destNode,dataSize(Byte),opType,priority,delay,phaseId,dependOnPhases"
    ),
    "transport_channel": "nodeId1,portId1,tpn1,nodeId2,portId2,tpn2,priority,metric",
    "fault": "taskId,type,drop,delay,port,packets,random",
    "retrans_fault": "ruleId,enabled",
}
# Devices 0 and 1 are joined through switch 2 by their ports 0, and through switch 3 by ports 1.
ROWS = {
    "node": ["0..1,DEVICE,3,2ns", "2..3,SWITCH,2,"],
    "topology": [
        "0,0,2,0,100Gbps,5ns",
        "1,0,2,1,100Gbps,5ns",
        "0,1,3,0,200Gbps,+0.5us",
        "1,1,3,1,200Gbps,5ns",
    ],
    "routing_table": [
        "0,1,0,0,2",
        "0,1,1,1,2",
        "1,0,0,0 1,2 3",
        "2,0,0,0,1",
        "2,1,0,1,1",
        "3,0,1,0,1",
        "3,1,1,1,1",
    ],
    "traffic": ["5,0,1,30000,URMA_WRITE,3,40ns,1,", "2,1,0,700,URMA_READ,3,,2,1"],
}


def write_case(folder, attributes=None, **files):
    """`files` replace the rows of the files that they name."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in (ROWS | files).items():
        (folder / f"{name}.csv").write_text("\n".join([HEADERS[name], *rows]) + "\n")
    lines = [
        f'default ns3::{key} "{value}"\n' if "::" in key else f'global {key} "{value}"\n'
        for key, value in (attributes or {}).items()
    ]
    (folder / "network_attribute.txt").write_text("".join(lines))
    return folder


def network(devices, cables, forward_delay="1ns"):
    """The `node`, `topology` and `routing_table` of `write_case`, with every shortest route.

    The first `devices` nodes are devices. A cable is `(a, b, Gbps)`, is 20 ns long, and takes the
    next port of each end.
    """
    far_ends, topology = defaultdict(list), []
    for a, b, rate in cables:
        topology.append(f"{a},{len(far_ends[a])},{b},{len(far_ends[b])},{rate}Gbps,20ns")
        far_ends[a].append(b)
        far_ends[b].append(a)

    routes = []
    for device in range(devices):
        for port, switch in enumerate(far_ends[device]):
            hops, queue = {device: 0, switch: 1}, [switch]
            for node in queue:
                ways = [
                    n for n, far in enumerate(far_ends[node]) if hops.get(far) == hops[node] - 1
                ]
                ports, metrics = " ".join(map(str, ways)), " ".join([str(hops[node])] * len(ways))
                routes.append(f"{node},{device},{port},{ports},{metrics}")
                for far in far_ends[node]:
                    if node >= devices and far not in hops:
                        hops[far] = hops[node] + 1
                        queue.append(far)

    nodes = [
        f"{node},{'DEVICE' if node < devices else 'SWITCH'},{len(ends)},{forward_delay}"
        for node, ends in sorted(far_ends.items())
    ]
    return {"node": nodes, "topology": topology, "routing_table": routes}


def sim(*args, status=0, inside=(), **options):
    """Run the command to its end."""
    command = [*inside, *SIM, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done
