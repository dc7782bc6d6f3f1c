"""What the doctor has found, and how it is printed."""

import json
import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from softub.cli._operations._watching import printable


class Finding(NamedTuple):
    # A note is something that works, less well than it could.
    level: Literal["ok", "note", "fault"]
    # docs/guides/operations.md lists them.
    kind: str
    subject: str
    cause: str
    next_step: str = ""


def report(steps: Mapping[str, Sequence[Finding]], as_json: bool) -> int:
    """Return the number of faults."""
    faults = sum(each.level == "fault" for findings in steps.values() for each in findings)
    if as_json:
        every = [{"step": step, **each._asdict()} for step in steps for each in steps[step]]
        print(json.dumps({"faults": faults, "findings": every}, indent=2))
        return faults
    for step, findings in steps.items():
        if findings:
            print(step.capitalize())
        for each in findings:
            kind = f"{each.kind.replace('_', ' ')}: " if each.level == "fault" else ""
            level = each.level.upper() if kind else each.level
            _say(f"  {level:7}", f"{kind}{each.subject}: {each.cause}")
            if each.next_step:
                _say(" " * 9, f"Next: {each.next_step}")
    if not faults:
        print("No fault found.")
    return faults


def _say(lead: str, text: str) -> None:
    lines = textwrap.wrap(
        printable(text, sys.stdout.encoding),
        max(40, min(100, shutil.get_terminal_size((100, 0)).columns)),
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )
    print("\n".join(lines))
