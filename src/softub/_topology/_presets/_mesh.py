"""UB-Mesh: a 2D full mesh of NPUs in a rack, one of racks in a pod, and switches between pods.

A node's number is its pod from 1, its rack, then its slot. Both meshes route alike: along the row
and then the column, with one detour at most. A packet steps up a layer at every turn within a mesh
but that from a row into a column, so a layer has no cycle, and no way has two such turns. What
comes down from a switch to an NPU, or from above a pod to a rack, enters no mesh at that level.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import combinations

from softub._base import InvalidScenario
from softub._topology._presets._parts import Assembly, Cable, Layout, prefix
from softub._topology._settings import Settings
from softub._topology._tables import Table, Ways, cna_of

_LANE = 100e9
_PLANES = 4
_IN_RACK = Cable(4 * _LANE, 20_000)
_BETWEEN_RACKS = Cable(128 // _PLANES * _LANE, 50_000)
_BETWEEN_PODS = Cable(4 * _LANE, 500_000)
# Twelve channels cover the 11 ways to a neighbour, and load the 4 planes evenly.
_SETTINGS = Settings(balancing="packet", paths="all", channels=12, layers=2)

_NOTES = (
    "Published (arXiv:2503.20377, mostly as others quote it): racks of 8 x 8 NPUs in a 2D full "
    "mesh, with one spare; 72 lanes for an NPU, 16 of them for other racks; 4 switch planes of "
    "256 lanes; pods of 16 racks, 128 lanes apart; up to 8192 NPUs by switches of 512 lanes; "
    "all-path routing on 2 virtual lanes.",
    "Published, but known only from summaries: racks lie 4 x 4; the spare is behind the switches.",
    "Assumed: 100 Gbit/s for a lane; 4 lanes between NPUs; delays of 20 ns in a rack, 50 ns "
    "between racks and 500 ns to the pod switches, which take a rack's other 256 lanes; buffers, "
    "spraying and the choice of detours. A plane's 18 switches are one, and CPUs are left out.",
)

# For each point of a mesh, by neighbour: the port that leads there.
_Ports = tuple[tuple[tuple[int, int], ...], ...]


def ub_mesh(
    name: str, sides: tuple[int, ...], failed: Sequence[str] = (), *, spines: int = 16
) -> Layout:
    """`sides` is pods, rows and columns of racks, then of NPUs. Each plane has `spines` on top."""
    pods, rack_rows, rack_columns, rows, columns = sides
    slots, per_pod = rows * columns, rack_rows * rack_columns
    slot_bits = (slots + _PLANES).bit_length()
    pod_bits = slot_bits + (per_pod - 1).bit_length()
    racks = [
        pod + 1 << pod_bits | rack << slot_bits for pod in range(pods) for rack in range(per_pod)
    ]
    lost = _find_failed(failed, len(racks) * slots, slots)

    parts = Assembly()
    ranks = [
        parts.add(f"npu{n}", "host", racks[n // slots] | n % slots) for n in range(math.prod(sides))
    ]
    planes = []
    for rack, number in enumerate(racks):
        spare = parts.add(f"spare{rack}", "host", number | slots)
        switches = [
            parts.add(f"lrs{plane}.{rack}", "switch", number | slots + 1 + plane)
            for plane in range(_PLANES)
        ]
        npus = [n if n != lost.get(rack) else None for n in range(rack * slots, (rack + 1) * slots)]
        _build_rack(parts, npus, columns, spare, switches)
        planes.append(switches)
        if rack in lost:
            ranks[lost[rack]] = spare

    for plane, in_plane in enumerate(zip(*planes, strict=True)):
        for first in range(0, len(racks), per_pod):
            _build_pod(parts, in_plane[first : first + per_pod], rack_columns, slot_bits)
        if pods > 1:
            first = (pods + 1 << pod_bits) + plane * spines
            tops = [parts.add(f"hrs{plane}.{n}", "switch", first + n) for n in range(spines)]
            _join_pods(parts, in_plane, tops, slot_bits, pod_bits)

    notes = _NOTES + tuple(f"npu{n} has failed over to spare{rack}." for rack, n in lost.items())
    topology, routes = parts.finish(name, _SETTINGS, notes)
    return Layout(topology, routes, ranks, tuple(side for side in sides if side > 1))


def _find_failed(names: Sequence[str], npus: int, slots: int) -> dict[int, int]:
    """The NPU that has failed, by rack."""
    known = {f"npu{n}": n for n in range(npus)}
    lost: dict[int, int] = {}
    for name in names:
        if (npu := known.get(name)) is None:
            raise InvalidScenario(f"failed: there is no NPU {name!r}; give npu0 to npu{npus - 1}")
        if (other := lost.setdefault(npu // slots, npu)) != npu:
            raise InvalidScenario(
                f"failed: npu{other} and {name} are in one rack, which has one spare; name only one"
            )
    return lost


def _build_rack(
    parts: Assembly, npus: Sequence[int | None], columns: int, spare: int, switches: Sequence[int]
) -> None:
    # Cabled first, so the planes are on every NPU's first ports.
    planes = tuple(range(_PLANES))
    for npu in (*npus, spare):
        if npu is not None:
            parts.tables[npu] = Table({}, {}, Ways(planes), {})
            for switch in switches:
                _, port = parts.join(npu, switch, _IN_RACK)
                parts.tables[switch].exact[cna_of(parts.numbers[npu])] = Ways((port,))

    cnas = {slot: cna_of(parts.numbers[npu]) for slot, npu in enumerate(npus) if npu is not None}
    for npu, ways in _build_mesh(parts, npus, columns, _IN_RACK, planes):
        parts.tables[npu].exact.update({cnas[slot]: way for slot, way in ways.items()})


def _build_pod(parts: Assembly, switches: Sequence[int], columns: int, slot_bits: int) -> None:
    blocks = [prefix(parts.numbers[switch], slot_bits) for switch in switches]
    for switch, ways in _build_mesh(parts, switches, columns, _BETWEEN_RACKS, ()):
        parts.tables[switch].prefixes.update({blocks[rack]: way for rack, way in ways.items()})


def _join_pods(
    parts: Assembly, switches: Sequence[int], tops: Sequence[int], slot_bits: int, pod_bits: int
) -> None:
    pods = {prefix(parts.numbers[switch], pod_bits) for switch in switches}
    for switch in switches:
        number = parts.numbers[switch]
        ends = [parts.join(switch, top, _BETWEEN_PODS) for top in tops]
        for top, (_, port) in zip(tops, ends, strict=True):
            parts.tables[top].prefixes[prefix(number, slot_bits)] = Ways((port,))
        others = sorted(pods - {prefix(number, pod_bits)})
        upward = Ways(tuple(port for port, _ in ends))
        parts.tables[switch].prefixes.update(dict.fromkeys(others, upward))


def _build_mesh(
    parts: Assembly, nodes: Sequence[int | None], columns: int, cable: Cable, aside: tuple[int, ...]
) -> Iterator[tuple[int, dict[int, Ways]]]:
    """Cable a mesh and set its steps. Yields each node with its ways, by the place they lead to.

    The ports in `aside` lead to every place by some way outside the mesh.
    """
    present = {place: node for place, node in enumerate(nodes) if node is not None}
    ports: list[dict[int, int]] = [{} for _ in nodes]
    for a, b in combinations(present, 2):
        if a // columns == b // columns or a % columns == b % columns:
            ports[a][b], ports[b][a] = parts.join(present[a], present[b], cable)

    routes = _route_mesh(tuple(tuple(each.items()) for each in ports), columns, aside)
    for place, node in present.items():
        ways, steps = routes[place]
        parts.tables[node].steps.update(steps)
        yield node, ways


@functools.lru_cache(16)
def _route_mesh(
    cabling: _Ports, columns: int, aside: tuple[int, ...]
) -> list[tuple[dict[int, Ways], dict[int, tuple[int, ...]]]]:
    """The ways and steps of each place. Racks that are cabled alike share them."""
    routes = []
    for here, ports in enumerate(map(dict, cabling)):
        row = tuple(port for place, port in ports.items() if place // columns == here // columns)
        column = tuple(port for port in ports.values() if port not in row)
        ways = {}
        for there in (place for place, cables in enumerate(cabling) if cables and place != here):
            if there in ports:
                best: tuple[int, ...] = (ports[there],)
                other = tuple(p for p in (row if best[0] in row else column) if p != best[0])
            else:
                # Column first counts as the detour, since it uses up the step.
                across = there % columns - here % columns
                best = (ports[here + across],) if here + across in ports else ()
                other = (ports[there - across],) if there - across in ports else ()
            detours = other + aside
            ways[there] = Ways(best, detours, aside or other) if best else Ways(aside, other)
        routes.append((ways, dict.fromkeys(row, row) | dict.fromkeys(column, row + column)))
    return routes
