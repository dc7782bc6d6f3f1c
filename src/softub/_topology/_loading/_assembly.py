"""From a file's keys to a Topology, with the checks that span several keys."""

import fnmatch
import math
from collections.abc import Mapping
from fractions import Fraction

from softub._topology._link_sizes import packet_credit
from softub._topology._loading._cabling import cable_lists, cable_shape
from softub._topology._loading._mistakes import Mistake, S, unknown
from softub._topology._loading._schema import File, PartSection
from softub._topology._loading._short_form import read_short_form
from softub._topology._model import MAX_ENDPOINTS, EidPlan, EndpointRule, Node, Topology
from softub._topology._settings import Settings


def assemble_topology(file: File, name: str) -> Topology:
    """`name` serves if the file gives none."""
    if file.shape is None:
        if not file.nodes:
            raise Mistake('give shape, such as shape = "star:hosts=4", or nodes and links')
        nodes, links = cable_lists(file.nodes, file.links, file.cables)
        chosen = file.settings
    else:
        if file.nodes or file.links:
            raise Mistake("shape: give either a shape or nodes and links, not both")
        shape, cables, in_shape = read_short_form(file.shape)
        nodes, links = cable_shape(shape, _merged("cables", file.cables, cables))
        chosen = _merged("settings", file.settings, in_shape)

    settings = Settings(**dict(chosen))
    check_credit(settings)
    eids = EidPlan(**dict(file.eids))
    if len(nodes) >> eids.node_bits:
        raise Mistake(
            f"eids.node_bits: must be from {len(nodes).bit_length()} to 32 "
            f"for {len(nodes)} nodes, not {eids.node_bits}"
        )
    if len(file.endpoints) > MAX_ENDPOINTS:
        raise Mistake(
            f"endpoints: has {len(file.endpoints):,}, and may have at most {MAX_ENDPOINTS:,}"
        )
    return Topology(
        name=name if file.name is None else file.name,
        nodes=tuple(_placed(nodes, file.parts) if file.parts else nodes),
        links=tuple(links),
        settings=settings,
        eids=eids,
        endpoints={key: EndpointRule(**dict(rule)) for key, rule in file.endpoints.items()},
        parts={key: part.address for key, part in file.parts.items()},
        notes=file.notes,
    )


def _merged(table: str, in_file: S, in_shape: S) -> S:
    if twice := in_file.model_fields_set & in_shape.model_fields_set:
        raise Mistake(f"{table}.{min(twice)}: is also given in shape; keep one of the two")
    return in_file.model_copy(update={k: v for k, v in in_shape if k in in_shape.model_fields_set})


def check_credit(settings: Settings) -> None:
    needed = 2 * packet_credit(settings.mtu)
    if settings.buffer < (least := math.ceil(needed / Fraction(str(settings.credit_share)))):
        raise Mistake(
            f"buffer: must be at least {least} bytes, not {settings.buffer}, so that its "
            f"credit_share of {settings.credit_share} holds two packets of mtu {settings.mtu}"
        )


def _placed(nodes: list[Node], parts: Mapping[str, PartSection]) -> list[Node]:
    names = dict.fromkeys(node.name for node in nodes)
    part_of: dict[str, str] = {}
    part_at: dict[str, str] = {}
    for key, part in parts.items():
        if (first := part_at.setdefault(part.address, key)) != key:
            raise Mistake(f"parts.{key}.address: {part.address} is also that of part {first}")
        for pattern in part.nodes:
            found = [pattern] if pattern in names else fnmatch.filter(names, pattern)
            if not found:
                raise Mistake(f"parts.{key}.nodes: {unknown('node', pattern, names)}")
            for name in found:
                if (first := part_of.setdefault(name, key)) != key:
                    raise Mistake(f"parts.{key}.nodes: {name} is already in part {first}")
    if left := [name for name in names if name not in part_of]:
        more = f" and {len(left) - 1} more" if left[1:] else ""
        raise Mistake(f"parts: no part has {left[0]}{more}; list each node in one of them")
    for key, part in parts.items():
        if not part.nodes:
            raise Mistake(f"parts.{key}.nodes: is empty; give the part a node, or leave it out")
    return [node._replace(part=part_of[node.name]) for node in nodes]
