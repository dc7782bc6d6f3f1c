"""The options of `softub sim`. Each command imports its implementation only when it runs."""

from enum import StrEnum
from typing import Annotated

import typer
from typer import Argument, Option

from softub.cli._options import JsonOption

app = typer.Typer(help="Simulate a fabric under load.", no_args_is_help=True, rich_markup_mode=None)


class Mode(StrEnum):
    packet = "packet"
    flow = "flow"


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
    from softub.cli._sim import _run, _values

    given = _values.single(changes or [], seed=seed, mode=mode and mode.value)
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
    from softub.cli._sim import _collective, _values

    workload = {"kind": op, "size": size, "algorithm": algorithm, "ranks": ranks}
    given = _values.single(
        changes or [],
        topology=topology,
        workload={key: value for key, value in workload.items() if value is not None},
        failed=failed or None,
        seed=seed,
        mode=mode and mode.value,
    )
    _collective.run(op, given, out, as_json)


@app.command()
def compare(
    folders: Annotated[list[str], Argument(metavar="DIR", help="Two or more runs' results.")],
    as_json: JsonOption = False,
) -> None:
    """Set runs side by side."""
    from softub.cli._sim import _compare

    _compare.compare(folders, as_json)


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
    from softub.cli._sim import _sweep

    _sweep.sweep(case, values, out, jobs, ray, report=not no_report, as_json=as_json)
