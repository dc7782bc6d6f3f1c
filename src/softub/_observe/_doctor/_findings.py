"""What the doctor finds."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    # A note is something that works, less well than it could.
    level: Literal["ok", "note", "fault"]
    # docs/guides/operations.md lists them.
    kind: str
    subject: str
    cause: str
    next_step: str = ""
