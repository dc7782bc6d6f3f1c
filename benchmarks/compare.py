"""Alternates softub with a peer, so that both meet the same moods of the machine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.model import BenchmarkError, Contender, Row, Work

# After so many rounds, only so many of a contender's forms go on. Sampling them all to the end
# would double the run, and choosing on one sample would often drop the best.
_FORMS_KEPT = {2: 2, 4: 1}


@dataclass(frozen=True)
class Side:
    """A contender's best form, and its cost in each round."""

    form: str
    costs: list[float]


@dataclass(frozen=True)
class Result:
    row: Row
    ours: Side | None = None
    peer: Side | None = None
    error: str | None = None

    @property
    def ratios(self) -> list[float]:
        """How many times faster softub was in each round."""
        if self.ours is None or self.peer is None:
            return []
        return [peer / ours for ours, peer in zip(self.ours.costs, self.peer.costs, strict=True)]

    def figures(self, side: Side) -> list[float]:
        return [self.row.unit.convert(cost, self.row.work) for cost in side.costs]

    @property
    def met(self) -> bool | None:
        if self.ours is None or self.row.target is None:
            return None
        if self.peer is None:
            figure = median(self.figures(self.ours))
            return figure >= self.row.target if self.row.floor else figure < self.row.target
        return median(self.ratios) >= self.row.target


@dataclass
class _Race:
    """The forms of one contender that are still in the running."""

    contender: Contender
    costs: dict[str, list[float]] = field(init=False)
    error: str | None = None

    def __post_init__(self) -> None:
        self.costs = {form: [] for form in self.contender.forms}

    def sample(self, work: Work, peers: Path) -> None:
        try:
            for form, costs in self.costs.items():
                costs.append(self.contender.forms[form](work, peers))
        except BenchmarkError as error:
            self.error = str(error)

    def keep(self, count: int) -> None:
        if len(self.costs) > count:
            ranked = sorted(self.costs.items(), key=lambda item: geometric_mean(item[1]))
            self.costs = dict(ranked[:count])

    def winner(self) -> Side:
        self.keep(1)
        return Side(*next(iter(self.costs.items())))


def compare(rows: Sequence[Row], rounds: int, peers: Path) -> list[Result]:
    """Measure rows that differ only in their peer, with one sample of softub in each round.

    A failure becomes a result, so that the other rows still run.
    """
    ours = _Race(rows[0].ours)
    sides = [[ours, _Race(row.peer)] if row.peer else [ours] for row in rows]
    for number in range(1, rounds + 1):
        if not (live := [races for races in sides if not any(race.error for race in races)]):
            break
        for race in ours, *(race for _, *peer in live for race in peer):
            race.sample(rows[0].work, peers)
            if number in _FORMS_KEPT and not race.error:
                race.keep(_FORMS_KEPT[number])
    return list(map(_result, rows, sides))


def _result(row: Row, races: list[_Race]) -> Result:
    for race in races:
        if race.error:
            return Result(row, error=race.error)
    return Result(row, *(race.winner() for race in races))
