"""`softub sim collective`."""

import gc
import json
from collections.abc import Mapping

from softub._topology import unknown, validated
from softub.cli._failure import BadUsage
from softub.cli._output import show
from softub.cli._sim._run import prepare, watch
from softub.sim import (
    COLLECTIVES,
    ScenarioFile,
    algorithm_of,
    assemble,
    changed,
    reporting,
    size,
    stage_of,
)

_OPS = (*COLLECTIVES, "all-to-all")


def run(op: str, keys: Mapping[str, object], out: str | None, as_json: bool) -> None:
    """`keys` are those of a scenario file."""
    if op not in _OPS:
        raise BadUsage(unknown("collective", op, _OPS))
    gc.disable()
    with reporting(f"cannot simulate {op}"):
        file = validated(ScenarioFile, changed({}, keys))
        stage = stage_of(file)
        scenario = assemble(file, f"{op} on {stage.topology.name}", stage)
    if out is not None:
        prepare(out)
    results = watch(scenario, samples=out is not None)
    if out is not None:
        results.save(out)

    workload, time_us = file.workload, results.makespan_us
    ranks, algorithm = workload.ranks or len(stage.ranks), algorithm_of(workload, stage.shape)
    gbps = 8 * workload.size * workload.repeat / time_us / 1e3 if time_us else 0.0
    if as_json:
        found = {
            "op": op,
            "topology": stage.topology.name,
            "ranks": ranks,
            "size": workload.size,
            "algorithm": algorithm,
            "mode": scenario.mode,
            "time_us": time_us,
            "algorithm_gbps": round(gbps, 3),
            "warnings": results.warnings,
            "notes": stage.topology.notes,
        }
        print(json.dumps(found))
    else:
        how = f"{algorithm}, " if algorithm else ""
        lines = [
            f"{op} of {size(workload.size)} among {ranks:,} ranks of {stage.topology.name} "
            f"({how}{scenario.mode} mode): {time_us:,.3f} us, {gbps:,.1f} Gbps",
            *(f"Note: {note}" for note in stage.topology.notes),
        ]
        show("\n".join(lines))
    gc.freeze()
