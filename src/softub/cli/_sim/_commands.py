"""`softub sim`."""

import gc
import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from softub import sim
from softub._base import phrases
from softub.cli._failure import BadUsage, Failure, usage_errors
from softub.cli._options import JsonOption, command_group
from softub.cli._output import progress_bar, show, table, warn
from softub.cli._sim import _run, _values

app = command_group("Simulate a fabric under load.")

MAX_RUNS = 4096
# Each key's title and format.
_COMPARED = {
    "name": ("scenario", "s"),
    "mode": ("mode", "s"),
    "tasks": ("tasks", ",d"),
    "payload_bytes": ("payload (bytes)", ",d"),
    "makespan_us": ("makespan (us)", ",.3f"),
    "makespan_ratio": ("against the first", ".3f"),
    "task_mean_us": ("mean task (us)", ",.3f"),
    "task_p50_us": ("median task (us)", ",.3f"),
    "task_p99_us": ("99th percentile (us)", ",.3f"),
    "task_max_us": ("slowest task (us)", ",.3f"),
    "packet_hops": ("packet-hops", ",d"),
}

Mode = Literal["packet", "flow"]


CaseArgument = Annotated[
    str, Argument(metavar="CASE", help="A TOML scenario, or an ns-3-UB case folder.")
]
OutOption = Annotated[str, Option("--out", metavar="DIR", help="The folder for the results.")]
NoReportOption = Annotated[bool, Option("--no-report", help="Write no report.html.")]
ModeOption = Annotated[
    Mode | None, Option(help="Every packet, or max-min fair flows.  [default: packet]")
]
SeedOption = Annotated[
    int | None, Option(metavar="N", help="The seed of random choices.  [default: 0]")
]
SetOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Replace a key, as in settings.congestion=dcqcn."),
]


@app.command()
def run(
    case: CaseArgument,
    out: OutOption,
    no_report: NoReportOption = False,
    trace: Annotated[bool, Option("--trace", help="Write trace.json, for Perfetto.")] = False,
    seed: SeedOption = None,
    mode: ModeOption = None,
    changes: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a scenario, and write its tables, summary and report."""
    given = _values.single(changes or [], seed=seed, mode=mode)
    _run.run(case, out, given, report=not no_report, trace=trace, as_json=as_json)


@app.command()
def collective(
    op: Annotated[
        str,
        Argument(
            metavar="OP", help="all-reduce, all-gather, reduce-scatter, broadcast or all-to-all."
        ),
    ],
    topology: Annotated[
        str, Option(metavar="T", help="A preset such as ub-mesh-64, a short form or a TOML file.")
    ],
    size: Annotated[str, Option(metavar="BYTES", help="The whole buffer, as in 1GiB.")],
    algorithm: Annotated[
        str | None,
        Option(metavar="NAME", help="ring, halving-doubling or dimensions.  [default: auto]"),
    ] = None,
    ranks: Annotated[
        int | None, Option(metavar="N", help="Use only the first N.  [default: all]")
    ] = None,
    failed: Annotated[
        list[str] | None, Option(metavar="NPU", help="An NPU whose rank moves to its rack's spare.")
    ] = None,
    mode: ModeOption = None,
    seed: SeedOption = None,
    changes: SetOption = None,
    out: Annotated[
        str | None, Option("--out", metavar="DIR", help="Also write the results and a report.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Time one collective."""
    workload = {"kind": op, "size": size, "algorithm": algorithm, "ranks": ranks}
    given = _values.single(
        changes or [],
        topology=topology,
        workload={key: value for key, value in workload.items() if value is not None},
        failed=failed or None,
        seed=seed,
        mode=mode,
    )
    gc.disable()
    with usage_errors():
        scenario, found = sim.load_collective(op, given)
    if out is not None:
        _run.prepare(out)
    results = _run.watch(scenario, samples=out is not None)
    if out is not None:
        results.save(out)

    time_us, nbytes = results.makespan_us, found["size"] * found.pop("repeat")
    gbps = 8 * nbytes / time_us / 1e3 if time_us else 0.0
    found |= {"time_us": time_us, "algorithm_gbps": round(gbps, 3), "warnings": results.warnings}
    how = f"{found['algorithm']}, " if found["algorithm"] else ""
    lines = [
        f"{op} of {phrases.size(found['size'])} among {found['ranks']:,} ranks of "
        f"{found['topology']} ({how}{scenario.mode} mode): {time_us:,.3f} us, {gbps:,.1f} Gbps",
        *(f"Note: {note}" for note in found["notes"]),
    ]
    show(json.dumps(found) if as_json else "\n".join(lines))
    gc.freeze()


@app.command()
def compare(
    folders: Annotated[list[str], Argument(metavar="DIR", help="Two or more runs' results.")],
    as_json: JsonOption = False,
) -> None:
    """Set runs side by side."""
    if not 2 <= len(folders) <= MAX_RUNS:
        raise BadUsage(f"give 2 to {MAX_RUNS} folders that `softub sim run` wrote")
    runs: list[dict[str, Any]] = [
        sim.read_summary(Path(folder)) | {"folder": folder} for folder in folders
    ]
    first = runs[0]["makespan_us"]
    for run in runs:
        run["makespan_ratio"] = run["makespan_us"] / first if first else None
    if as_json:
        print(json.dumps({"runs": runs}))
        return
    rows = [
        [title, *("-" if run[key] is None else format(run[key], spec) for run in runs)]
        for key, (title, spec) in _COMPARED.items()
    ]
    lines = [table([["", *folders], *rows]), ""]
    for run in runs:
        lines.append(f"{run['folder']}: {run['bottleneck']}")
        lines += (f"  warning: {warning}" for warning in run["warnings"])
    show("\n".join(lines))


@app.command()
def sweep(
    case: CaseArgument,
    values: Annotated[
        list[str],
        Option("--set", metavar="KEY=A,B", help="A key's values, as in workload.size=1MiB,4MiB."),
    ],
    out: OutOption,
    jobs: Annotated[
        int | None,
        Option(metavar="N", min=1, max=256, help="Points at a time.  [default: one for each core]"),
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the points on this Ray cluster.")
    ] = None,
    no_report: NoReportOption = False,
    as_json: JsonOption = False,
) -> None:
    """Run a scenario with every combination of the given values."""
    if jobs and ray is not None:
        raise BadUsage("--jobs is for local processes; Ray uses the cores that its cluster has")
    source = Path(os.path.abspath(case) if ray else case)
    points = sim.Sweep(source, _values.several(values), Path(out), report=not no_report)
    if any(Path(out).glob("[0-9]" * 4)):
        raise Failure(f"{out} holds an earlier sweep; remove it, or choose another --out")
    _run.prepare(out)
    with progress_bar("points") as progress:
        points.run(jobs, ray, progress)

    rows = points.rows
    warn(dict.fromkeys(warning for row in rows for warning in row.get("warnings", ())))
    show(json.dumps(points.summary) if as_json else table(points.table("failed")))
    if failed := [row for row in rows if row["error"]]:
        raise Failure(
            f"{len(failed)} of {len(rows)} points failed, and {Path(out, 'sweep.csv')} says why. "
            f"The first is {failed[0]['folder']}: {failed[0]['error']}"
        )
