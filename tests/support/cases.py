"""A small case in ns-3-UB's format, and the `softub sim` command."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
SIM = [sys.executable, "-m", "softub", "sim"]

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


def sim(*args, status=0, inside=(), **options):
    """Run the command to its end."""
    command = [*inside, *SIM, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done
