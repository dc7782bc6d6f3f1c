"""SuperPoDs of two tiers of switches in separate planes, with a cable from each NPU to each plane.

Every way goes up and then down, so one layer is free of deadlock.
"""

import math
from typing import NamedTuple

from softub._topology._presets._parts import Assembly, Cable, Layout, prefix
from softub._topology._settings import Settings
from softub._topology._tables import Ways, cna_of


class Design(NamedTuple):
    # A group is the NPUs that share their first-tier switches. Each is given as a grid of ranks.
    groups: tuple[int, ...]
    group: tuple[int, ...]
    planes: int
    # In each plane.
    spines: int
    downlink: Cable
    uplink: Cable
    buffer: int
    # A port sends one packet in this time at most, so it must suit the fastest link.
    allocation_time: int
    notes: tuple[str, ...]


CLOUDMATRIX_384 = Design(
    groups=(48,),
    group=(8,),
    planes=7,
    spines=16,
    downlink=Cable(448e9, 280_000),
    uplink=Cable(224e9, 160_000),
    buffer=256 << 10,
    allocation_time=10_000,
    notes=(
        "Published (arXiv:2506.12708, partly as others quote it): 48 nodes of 8 NPUs and 7 "
        "first-tier switches; 392 GB/s each way for an NPU; 448 GB/s up from each switch.",
        "Published, but known only from summaries: 7 planes of 16 second-tier switches; reads "
        "of 1.2 us within a node and 1.9 us between nodes.",
        "Assumed: link delays of 280 ns and 160 ns, chosen to give about those reads; an even "
        "split of bandwidth over links; buffers, spraying and routes. An NPU's two dies are one "
        "host, and the 192 CPUs are left out.",
    ),
)

ATLAS_950 = Design(
    groups=(16, 8),
    group=(8, 8),
    planes=4,
    spines=16,
    downlink=Cable(2e12, 750_000),
    uplink=Cable(8e12, 250_000),
    buffer=800 << 10,
    allocation_time=2_000,
    notes=(
        "Published (the vendor's claims of 2025, as the press reports them): 8192 NPUs in 128 "
        "cabinets; 2 TB/s for an NPU; a latency of 2.1 us.",
        "Assumed: all of the wiring, which is 4 planes, each with a switch in every cabinet and "
        "16 above, and no oversubscription; that 2 TB/s counts both directions; that 2.1 us is "
        "one way between cabinets, spent on the links; 2 ns to allocate a port; buffers, "
        "spraying and routes.",
    ),
)


def switched(name: str, design: Design) -> Layout:
    groups, slots = math.prod(design.groups), math.prod(design.group)
    # A number is a group from 1, then a slot. The group's switches sit after its NPUs.
    bits = (slots + design.planes - 1).bit_length()
    parts = Assembly()
    everywhere = Ways(tuple(range(design.planes)))
    for n in range(groups * slots):
        parts.add(f"npu{n}", "host", n // slots + 1 << bits | n % slots)
        parts.tables[n] = parts.tables[n]._replace(default=everywhere)

    blocks = [prefix(group + 1 << bits, bits) for group in range(groups)]
    upward = Ways(tuple(range(slots, slots + design.spines)))
    for plane in range(design.planes):
        first = (groups + 1 << bits) + plane * design.spines
        spines = [parts.add(f"spine{plane}.{n}", "switch", first + n) for n in range(design.spines)]
        for group, block in enumerate(blocks):
            leaf = parts.add(f"leaf{plane}.{group}", "switch", group + 1 << bits | slots + plane)
            table = parts.tables[leaf]
            for npu in range(group * slots, (group + 1) * slots):
                _, port = parts.join(npu, leaf, design.downlink)
                table.exact[cna_of(parts.numbers[npu])] = Ways((port,))
            for spine in spines:
                _, port = parts.join(leaf, spine, design.uplink)
                parts.tables[spine].prefixes[block] = Ways((port,))
            # The other groups, by the highest bit in which they differ from this one.
            for bit in range(bits, bits + groups.bit_length()):
                table.prefixes[prefix(parts.numbers[leaf] ^ 1 << bit, bit)] = upward

    settings = Settings(
        balancing="packet",
        channels=design.planes,
        layers=1,
        buffer=design.buffer,
        allocation_time=design.allocation_time,
    )
    topology, routes = parts.finish(name, settings, design.notes)
    return Layout(topology, routes, range(groups * slots), design.groups + design.group)
