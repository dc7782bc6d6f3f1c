"""From a case folder or a scenario file to its results."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from softub._base import InvalidScenario, public
from softub.sim._limits import MAX_SEED
from softub.sim._ns3ub import load_case
from softub.sim._ns3ub._csv_file import choice, whole
from softub.sim._results import Results
from softub.sim._scenario import Scenario

Progress = Callable[[int, int], None]
MODES: dict[str, Literal["packet", "flow"]] = {"PACKET": "packet", "FLOW": "flow"}


class Source(Protocol):
    """A scenario that is still to be built. It pickles, so that another process may build it."""

    def load(self) -> Scenario: ...


class Case(NamedTuple):
    folder: Path
    changes: Mapping[str, object]

    def load(self) -> Scenario:
        attributes = dict(self.changes)
        try:
            seed = whole("seed", str(attributes.pop("seed", 0)), 0, MAX_SEED)
            mode = choice("mode", str(attributes.pop("mode", "packet")), MODES)
        except ValueError as error:
            raise InvalidScenario(str(error)) from None
        return replace(load_case(self.folder, seed=seed, attributes=attributes), mode=mode)


def find(path: Path, changes: Mapping[str, object]) -> Source:
    if path.is_dir():
        return Case(path, changes)
    if not path.exists() or path.suffix.lower() == ".csv":
        cause = "this is one file of a case" if path.exists() else "there is no such file or folder"
        raise InvalidScenario(f"{path}: {cause}; give a TOML scenario or an ns-3-UB case folder")
    from softub.sim._scenario_file import read_document

    return read_document(path, changes)


def simulate(scenario: Scenario, *, samples: bool, progress: Progress | None = None) -> Results:
    if scenario.mode == "flow":
        from softub.sim import _flow

        return Results(_flow.run(scenario, progress=progress))
    from softub.sim import _packets

    # The load of a link whose rate changes is worked out from the samples.
    samples = samples or bool(scenario.faults)
    return Results(_packets.run(scenario, samples=samples, progress=progress))


@public("softub.sim")
def run(
    source: str | os.PathLike[str],
    *,
    seed: int | None = None,
    mode: Literal["packet", "flow"] | None = None,
    changes: Mapping[str, object] | None = None,
    progress: Progress | None = None,
) -> Results:
    """Simulate a TOML scenario or an ns-3-UB case folder.

    seed, mode: replace the scenario's own.
    changes: replace keys, as in {"workload.size": "4MiB"}, or a case's attributes.
    progress: called now and then with the tasks that have completed, and all tasks.

    A mistake raises InvalidScenario, and a run that cannot finish raises SimulationStuck.
    """
    given = {key: value for key, value in (("seed", seed), ("mode", mode)) if value is not None}
    scenario = find(Path(source), {**(changes or {}), **given}).load()
    return simulate(scenario, samples=True, progress=progress)
