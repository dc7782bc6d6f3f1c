"""`softub sim run`."""

import gc
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from softub import sim
from softub._base import count
from softub.cli._failure import Failure
from softub.cli._output import progress_bar, show, warn

_FLAGS = ("--no-report", "--trace", "--json")


def run_if_plain(args: Sequence[str]) -> None:
    """Run `CASE --out DIR` and its flags without typer, which takes longer than many a case.

    Returns only for other arguments, which typer then reads or refuses.
    """
    match [arg for arg in args if arg not in _FLAGS]:
        case [case, "--out", out] | ["--out", out, case] if (
            not any(word.startswith("-") for word in (case, out))
            and args[args.index("--out") + 1] == out
        ):
            no_report, trace, as_json = (flag in args for flag in _FLAGS)
            # Kept until the exit, since freeing the results takes as long as writing them.
            _results = run(case, out, {}, report=not no_report, trace=trace, as_json=as_json)
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)


def run(
    case: str, out: str, changes: Mapping[str, object], *, report: bool, trace: bool, as_json: bool
) -> "sim.Results":
    # A scenario is a great many small tuples, and none of them is garbage before the exit.
    gc.disable()
    scenario = sim.find(Path(case), changes).load()
    prepare(out)
    results = watch(scenario, samples=report or trace)
    files = results.save(out, report=report, trace=trace)
    summary = results.summary
    if as_json:
        print(json.dumps(summary))
    else:
        hops = f", {count(summary['packet_hops'], 'packet-hop')}" if summary["packet_hops"] else ""
        show(
            f"{scenario.name}: {count(summary['tasks'], 'task')} in "
            f"{results.makespan_us:,.3f} us ({scenario.mode} mode{hops})\n{summary['bottleneck']}\n"
            f"Wrote {', '.join(file.name for file in files)} to {out}"
        )
    gc.freeze()
    return results


def prepare(out: str) -> None:
    """Make the folder before the run, which may be long."""
    try:
        os.makedirs(out, exist_ok=True)
    except OSError as error:
        raise Failure(f"cannot make the folder {out!r} for --out: {error.strerror}") from None
    if not os.access(out, os.W_OK):
        raise Failure(f"cannot write to the folder {out!r}; choose another for --out")


def watch(scenario: "sim.Scenario", *, samples: bool) -> "sim.Results":
    """Simulate with a progress bar. Warnings come first, since they may explain a failure."""
    warn(scenario.warnings)
    with progress_bar("tasks") as progress:
        results = sim.simulate(scenario, samples=samples, progress=progress)
    warn(warning for warning in results.warnings if warning not in scenario.warnings)
    return results
