"""The scenario of one collective, which needs no file."""

from collections.abc import Mapping
from typing import Any

from softub._base import InvalidSetting
from softub._topology import unknown, validated
from softub.sim._scenario import Scenario
from softub.sim._scenario_file import changed, reporting
from softub.sim._scenario_file._assembly import assemble, layout_of
from softub.sim._scenario_file._keys import ScenarioFile
from softub.sim._workload import algorithm_of
from softub.sim._workload._keys import COLLECTIVES

_OPS = (*COLLECTIVES, "all-to-all")


def load_collective(op: str, keys: Mapping[str, object]) -> tuple[Scenario, dict[str, Any]]:
    """`keys` are those of a scenario file. Also return what they and their defaults come to."""
    if op not in _OPS:
        raise InvalidSetting(unknown("collective", op, _OPS))
    with reporting(f"cannot simulate {op}"):
        file = validated(ScenarioFile, changed({}, keys))
        layout = layout_of(file)
        scenario = assemble(file, f"{op} on {layout.topology.name}", layout)
    return scenario, {
        "op": op,
        "topology": layout.topology.name,
        "ranks": file.workload.ranks or len(layout.ranks),
        "size": file.workload.size,
        "repeat": file.workload.repeat,
        "algorithm": algorithm_of(file.workload, layout.topology, layout.ranks, layout.shape),
        "mode": scenario.mode,
        "notes": layout.topology.notes,
    }
