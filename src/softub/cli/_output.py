"""What several commands print: text, tables, warnings and progress."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import starmap, zip_longest

from softub._base import phrases

# A run shorter than this shows no bar, and does not pay for importing one.
_BAR_DELAY = 0.5
_REDRAW = 0.1


def show(text: str) -> None:
    """Names come from files, so they may hold control characters or unencodable ones."""
    printable = "".join(c if c.isprintable() or c == "\n" else "?" for c in text)
    print(printable.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))


def tell(result: Mapping[str, object], text: str, as_json: bool) -> None:
    show(json.dumps(result, indent=2) if as_json else text)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"softub: warning: {warning}", file=sys.stderr)


def printable(text: str) -> str:
    """Escape control characters, which a program could put in its own name."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return shown.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)


def short_size(nbytes: int) -> str:
    return phrases.size(nbytes).replace(" ", "")


def table(rows: Iterable[Sequence[object]], left: int = 1) -> str:
    """The first `left` columns are set to the left, the others to the right. Rows may be ragged."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip_longest(*cells, fillvalue="")]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - _width(cell))
        return cell + gap if column < left else gap + cell

    return "\n".join("  ".join(starmap(padded, enumerate(row))).rstrip() for row in cells)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def section(title: str, headings: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """An indented table under a title, with every column set to the left."""
    lines = [["", *row] for row in (headings, *rows)]
    return f"{title}\n{table(lines, len(lines[0]))}" if lines[1:] else f"{title}: none"


@contextmanager
def progress_bar(unit: str) -> Iterator[Callable[[int, int], None] | None]:
    """A function of what is done and the total, or None if stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    due = time.monotonic() + _BAR_DELAY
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
