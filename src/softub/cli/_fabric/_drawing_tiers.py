"""A two-tier fabric as a crossbar: a row for each leaf and its hosts, a column for each spine."""

from softub.cli._fabric._cabling import DOWN, WIDTH, Bundle, Cabling, spans, stem_and_number


def draw_tiers(cabling: Cabling) -> list[str] | None:
    """None if the fabric is not of this kind, or would be too wide."""
    hosts = set(cabling.hosts)
    leaves = [switch for switch in cabling.switches if hosts & cabling.near[switch].keys()]
    spines = [switch for switch in cabling.switches if not hosts & cabling.near[switch].keys()]
    if not (leaves and spines and all(cabling.near[host] for host in hosts)):
        return None
    for tier in (hosts, set(leaves), set(spines)):
        if any(tier & cabling.near[node].keys() for node in tier):
            return None

    groups = [cabling.branches(leaf, hosts & cabling.near[leaf].keys()) for leaf in leaves]
    names_width = max(len(names) for group in groups for _, names in group)
    leaf_width = max(map(len, leaves))
    margin = names_width + leaf_width + 6

    labels, title = spines, []
    if margin + len(spines) * (max(map(len, spines)) + 2) > WIDTH:
        stems, numbers = zip(*map(stem_and_number, spines), strict=True)
        if len(set(stems)) > 1:
            return None
        labels, title = [str(number) for number in numbers], [" " * margin + spans(spines)]
    pitch = max(map(len, labels)) + (1 if title else 2)
    if margin + len(spines) * pitch > WIDTH:
        return None

    def across(marks: list[str], fill: str = " ") -> str:
        return "".join(mark.center(pitch, fill) for mark in marks)

    lines = [*title, " " * margin + across(labels), " " * margin + across(["│"] * len(spines))]
    for leaf, group in zip(leaves, groups, strict=True):
        *earlier, (stroke, names) = group
        for n, (mark, some) in enumerate(earlier):
            branch = f"{some:>{names_width}} {mark}{'┤' if n else '┐'}"
            lines.append(branch.ljust(margin) + across(["│"] * len(spines)))
        joints = across([_joint(cabling.near[leaf].get(spine)) for spine in spines], "─")
        row = f"{names:>{names_width}} {stroke}{'┴' if earlier else '─'}─ {leaf} "
        lines.append(row.ljust(margin, "─") + joints.rstrip("─"))
    return lines


def _joint(bundle: Bundle | None) -> str:
    if bundle is None:
        return "┼"
    if bundle.down:
        return DOWN
    return "●" if bundle.cables == 1 else str(bundle.cables)
