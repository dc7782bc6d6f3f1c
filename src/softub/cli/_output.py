"""What several commands print: text, tables, warnings and progress."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

# A run shorter than this shows no bar, and does not pay for importing one.
_PATIENCE = 0.5
_REDRAW = 0.1


def show(text: str) -> None:
    """Names come from files, so they may hold what a terminal would obey or cannot encode."""
    printable = "".join(c if c.isprintable() or c == "\n" else "?" for c in text)
    print(printable.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))


def tell(result: Mapping[str, object], text: str, as_json: bool) -> None:
    show(json.dumps(result, indent=2) if as_json else text)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"softub: warning: {warning}", file=sys.stderr)


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is set to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in rows
    )


def section(title: str, headings: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """A table under a title, with every column set to the left."""
    cells = [[str(cell) for cell in row] for row in (headings, *rows)]
    if len(cells) == 1:
        return f"{title}: none"
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(["", *map(str.ljust, row, widths)]).rstrip() for row in cells)
    return "\n".join([title, *lines])


@contextmanager
def progress_bar(unit: str) -> Iterator[Callable[[int, int], None] | None]:
    """A function of what is done and the total, or None if stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    due = time.monotonic() + _PATIENCE
    draw: Callable[[int, int], None] | None = None

    def advance(done: int, total: int) -> None:
        nonlocal due, draw
        if time.monotonic() >= due:
            draw = draw or stack.enter_context(_bar(unit))
            draw(done, total)
            due = time.monotonic() + _REDRAW

    with ExitStack() as stack:
        yield advance


@contextmanager
def _bar(unit: str) -> Iterator[Callable[[int, int], None]]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        unit,
        progress.TimeElapsedColumn(),
    )
    # With no thread of its own to redraw it, the process may still fork.
    with progress.Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=True
    ) as bar:
        task = bar.add_task(unit)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=True)
