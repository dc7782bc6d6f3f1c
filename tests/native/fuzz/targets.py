"""The parsers that are in Python. Each may raise only the error that it documents."""

import binascii
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

from support import cases, managed, manual

import softub
from softub._management import _packets
from softub._topology._loading import _load
from softub.sim import _run

FOLDER = tempfile.TemporaryDirectory()
HERE = Path(FOLDER.name)
# A larger run is no finding, only slow.
SMALL = 1 << 18


def tickets(data):
    texts = [data, data.decode("utf-8", "replace")]
    body = data[:42].ljust(42, b"\0")
    texts.append(f"softub-1-{body.hex()}{binascii.crc32(body):08x}")
    for text in texts:
        with suppress(softub.InvalidTicket):
            ticket = softub.Ticket.parse(text)
            assert softub.Ticket.parse(str(ticket)) == ticket


def management(data):
    """Each 4 bytes alter one of the packets between the UBFM and its nodes, under a good ICRC."""
    changes = [data[at : at + 4] for at in range(0, len(data) - 3, 4)]
    decode, seen = _packets.decode, 0

    def altered(packet):
        nonlocal seen
        covered = bytearray(packet[:-4])
        for number, kind, at, value in changes:
            if number == seen and kind % 8 == 0:
                covered = covered[: max(at, 16)] + bytes(value // 64 * 4)
            elif number == seen:
                covered[at % len(covered)] ^= value
        seen += 1
        return decode(bytes(covered) + _packets._icrc(covered))

    with mock.patch.object(_packets, "decode", altered), suppress(softub.Error):
        fabric, _ = managed.start("star:hosts=2")
        with fabric:
            home, user = fabric.open("host0", name="a"), fabric.open("host1")
            fabric.allow("a", "*")
            fabric.publish(home, "label", home.alloc(8).grant())
            fabric.fetch(user, "label")
            fabric.link_down("switch0", "host1")
            fabric.settle()
            fabric.describe()


def _simulate(path):
    with suppress(softub.InvalidScenario, softub.InvalidTopology, softub.SimulationStuck):
        scenario = _run.find(path, {}).load()
        if len(scenario.tasks) < 100 and sum(task.size for task in scenario.tasks) < SMALL:
            _run.simulate(scenario, samples=False)


CASE_FILES = [*(f"{name}.csv" for name in cases.HEADERS), "network_attribute.txt"]


def case_files(data):
    """The first byte says which file of a small case the rest is."""
    case = cases.write_case(HERE / "case", fault=[], retrans_fault=[])
    (case / "transport_channel.csv").unlink(missing_ok=True)
    (case / CASE_FILES[data[0] % len(CASE_FILES) if data else 0]).write_bytes(data[1:])
    _simulate(case)


def scenarios(data):
    (file := HERE / "scenario.toml").write_bytes(data)
    _simulate(file)


def topologies(data):
    (file := HERE / "topology.toml").write_bytes(data)
    with suppress(softub.InvalidTopology):
        _load.load_topology(file)


def _case_seeds():
    attributes = {
        "UbSwitch::FlowControl": "CBFC",
        "UbTransportChannel::EnableRetrans": "true",
        "UbPort::UbInterframeGap": "+1ns",
        "UB_CC_ENABLED": "true",
    }
    more = {"transport_channel": ["0,0,1,1,0,1,3,2"], "fault": ["5,2,0,10,0,3,0"]}
    case = cases.write_case(HERE / "seeds", attributes, retrans_fault=["1,false"], **more)
    return [bytes([n]) + (case / name).read_bytes() for n, name in enumerate(CASE_FILES)]


def _toml(*pages):
    return [text.encode() for page in pages for text in manual.examples(f"docs/{page}.md", "toml")]


EXTREMES = [
    *(b"%d" % (2**bits + more) for bits in (0, 1, 4, 8, 10, 16, 32, 63, 64) for more in (-1, 0)),
    *b"-1 0.5 1e400 1e-400 nan inf true [] {} host0 leaf0 * 0..3 3..0".split(),
    "\N{ZERO WIDTH SPACE}".encode(),
]


def _with_extremes(target, seeds):
    """Most changes of a byte only spoil a file's syntax. These replace its words with extremes."""

    def run(data):
        parts = re.split(rb"(\d+(?:\.\d+)?|[A-Za-z_]+)", seeds[data[0] % len(seeds) if data else 0])
        words = len(parts) // 2
        for high, low, choice in zip(data[1:10:3], data[2::3], data[3::3], strict=False):
            others = [*EXTREMES, b"", *parts[1::2]]
            parts[2 * ((high << 8 | low) % words) + 1] = others[choice % len(others)]
        target(b"".join(parts))

    return run


# Each target, and the inputs that it starts from.
TARGETS = {
    "tickets": (tickets, [bytes([0, 7, *range(32), 0, 0, 0, 0, 0, 0, 0, 8])]),
    "management": (management, [bytes([n, 1, 20 + n, 1]) for n in range(0, 120, 8)]),
    "cases": (case_files, _case_seeds()),
    "scenarios": (scenarios, _toml("guides/simulator", "start/simulator")),
    "topologies": (topologies, _toml("reference/topologies")),
}
TARGETS |= {
    f"{name}-values": (_with_extremes(target, seeds), [bytes([n] * 7) for n in range(len(seeds))])
    for name, (target, seeds) in TARGETS.items()
    if name in ("cases", "scenarios", "topologies")
}
