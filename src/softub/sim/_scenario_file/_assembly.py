"""From a scenario file's keys to a Scenario, with the checks that span several keys."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from softub._base import phrases
from softub._topology import (
    PRESETS,
    SHAPES,
    File,
    Layout,
    Mistake,
    Section,
    Settings,
    Topology,
    assemble_topology,
    check_credit,
    load_topology,
    preset,
    unknown,
    validated,
)
from softub.sim._loads import BYTE_TIME
from softub.sim._model import PROFILES, Credits, FrameSizes, Model
from softub.sim._scenario import Fault, Scenario
from softub.sim._scenario_file._keys import FaultSection, ScenarioFile
from softub.sim._scenario_file._tasks import all_tasks, node_finder
from softub.sim._workload import shape_of

# They govern a device's programming interface and its fabric manager, which no task goes through.
_UNUSED_SETTINGS = ("max_registered", "queue_depth", "moderation", "eid_cache")


def assemble(file: ScenarioFile, name: str, layout: Layout | None = None) -> Scenario:
    """`name` serves if the file gives none. `layout` is the file's, if it is already built."""
    layout = layout or layout_of(file)
    topology, model = layout.topology, _model(file)
    return Scenario(
        name=name if file.name is None else file.name,
        topology=topology,
        tasks=all_tasks(file, layout),
        faults=sorted(_faults(file.faults, topology), key=lambda fault: fault.at),
        model=model,
        routes=layout.routes,
        mode=file.mode,
        seed=file.seed,
        warnings=list(_without_effect(file, topology, model)),
    )


def layout_of(file: ScenarioFile) -> Layout:
    if file.topology in PRESETS:
        layout = preset(file.topology, file.failed)
    elif file.failed:
        raise Mistake("failed: only the ub-mesh presets have spare NPUs")
    else:
        topology = _topology(file.topology)
        hosts = [n for n, node in enumerate(topology.nodes) if node.kind == "host"]
        layout = Layout(topology, None, hosts, shape_of(topology))

    own = layout.topology.settings
    settings = replace(own, **_given(file.settings))
    if layout.routes and settings.layers < own.layers:
        raise Mistake(f"settings.layers: the routes of {file.topology} need at least {own.layers}")
    check_credit(settings)
    return layout._replace(topology=replace(layout.topology, settings=settings))


def _topology(spec: object) -> Topology:
    if isinstance(spec, Topology):
        return spec
    if isinstance(spec, dict):
        try:
            return assemble_topology(validated(File, spec), spec.get("shape", "fabric"))
        except Mistake as mistake:
            lines = (f"in topology, {line}" for line in str(mistake).splitlines())
            raise Mistake("\n".join(lines)) from None
    if not isinstance(spec, str):
        raise Mistake(f"topology: must be text in quotes or a table, not {spec!r:.60}")
    if ":" not in spec and spec not in SHAPES and not spec.endswith(".toml"):
        raise Mistake(
            f"topology: {unknown('preset', spec, PRESETS)}, "
            "or give a .toml file or a short form such as star:hosts=4"
        )
    return load_topology(spec)


def _given(section: Section) -> dict[str, Any]:
    return {key: getattr(section, key) for key in section.model_fields_set}


def _model(file: ScenarioFile) -> Model:
    profile, given = PROFILES[file.profile], _given(file.model)
    if "frame_sizes" in given:
        sizes = profile.frame_sizes or FrameSizes()
        given["frame_sizes"] = sizes._replace(**_given(file.model.frame_sizes))
    if "credits" in given:
        given["credits"] = (profile.credits or Credits())._replace(**_given(file.model.credits))
    if "pfc" in given:
        given["pfc"] = (file.model.pfc.pause, file.model.pfc.resume)
    return replace(profile, **given)


def _without_effect(file: ScenarioFile, topology: Topology, model: Model) -> Iterator[str]:
    settings, default = topology.settings, Settings()
    for key in _UNUSED_SETTINGS:
        if getattr(settings, key) != getattr(default, key):
            yield f"settings.{key} is not modelled, and has no effect"
    if topology.endpoints:
        yield "the topology's endpoint rules are not modelled, and have no effect"
    for key, instead in (
        ("weights", "quanta"),
        ("credit_share", "credits"),
        ("flow_control", "pfc"),
    ):
        if getattr(settings, key) != getattr(default, key) and getattr(model, instead):
            yield f"settings.{key} has no effect, since model.{instead} takes its place"
    credited = model.credits and not model.pfc and settings.flow_control != "none"
    if credited and "buffer" in file.settings.model_fields_set:
        yield "settings.buffer has no effect, since model.credits takes its place"
    if settings.balancing == "packet" and model.spray is False:
        yield "settings.balancing is packet, but nothing is sprayed unless model.spray is true"
    if (settings.weights or file.model.quanta) and settings.scheduler != "dwrr":
        yield "weights and quanta have no effect unless settings.scheduler is dwrr"
    fastest = max((link.rate for link in topology.links), default=0)
    if settings.allocation_time * fastest > settings.mtu * BYTE_TIME:
        ceiling = phrases.rate(settings.mtu * BYTE_TIME / settings.allocation_time)
        yield (
            f"links of {phrases.rate(fastest)} carry at most {ceiling}, since a port sends one "
            "packet for each settings.allocation_time; shorten that, or raise settings.mtu"
        )


def _faults(sections: Sequence[FaultSection], topology: Topology) -> Iterator[Fault]:
    if not sections:
        return
    node_of = node_finder(topology)
    # By a node and its neighbour, the link on each port.
    cables: dict[tuple[int, int], dict[int, int]] = {}
    for index, link in enumerate(topology.links):
        cables.setdefault((link.a, link.b), {})[link.a_port] = index
        cables.setdefault((link.b, link.a), {})[link.b_port] = index

    for n, fault in enumerate(sections):
        a, b = (node_of(f"faults[{n}].link", name) for name in fault.link)
        if (links := cables.get((a, b))) is None:
            near = [topology.nodes[far].name for node, far in cables if node == a]
            cause = unknown(f"link from {fault.link[0]} to", fault.link[1], near)
            raise Mistake(f"faults[{n}].link: {cause}")
        if fault.port is not None and fault.port not in links:
            ports = ", ".join(map(str, links))
            raise Mistake(
                f"faults[{n}].port: must be a port of {' to '.join(fault.link)} ({ports}), "
                f"not {fault.port}"
            )
        for index in links.values() if fault.port is None else [links[fault.port]]:
            if fault.state:
                yield Fault(fault.at, index, fault.state)
            elif fault.rate:
                yield Fault(fault.at, index, "rate", fault.rate)
            else:
                yield Fault(fault.at, index, "error_rate", fault.error_rate or 0.0)
