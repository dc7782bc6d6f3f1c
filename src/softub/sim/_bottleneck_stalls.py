"""Where backpressure starts."""

from softub.sim._loads import FULL, Loads


def origins(loads: Loads, stalled: list[int]) -> list[int]:
    """Follows the worst stall downstream, to the ways that are full and not themselves stalled.

    Nothing records where a stalled packet was going, so the likeliest comes first.
    """
    if not stalled:
        return []
    waiting = set(stalled)
    trail = [max(stalled, key=loads.stall)]
    visited = set()
    found = []
    for way in trail:
        near, far = loads.ends(way)
        if far in visited:
            continue
        visited.add(far)
        held = loads.traffic[way]
        for onward in loads.ways[far].values():
            sent = loads.traffic.get(onward)
            if sent is None or loads.ends(onward)[1] == near:
                continue
            if sent.first >= held.last or sent.last <= held.first:
                continue
            if onward in waiting:
                trail.append(onward)
            elif _holds_up(loads, onward, way):
                found.append(onward)
    return sorted(found, key=lambda way: -loads.traffic[way].peak_queue * loads.load[way])


def _holds_up(loads: Loads, way: int, stalled: int) -> bool:
    # A port that keeps up with what arrives holds about one packet.
    if loads.traffic[way].peak_queue < 2 * loads.result.scenario.topology.settings.mtu:
        return False
    # One that was full in bursts, with idle spells between, shows only in its total.
    return loads.load_in_use(way) >= FULL or 4 * loads.load[way] >= loads.stall(stalled)
