"""The handle on a capture of a fabric's ports."""

from pathlib import Path
from typing import Protocol

from softub._base import Resource, public
from softub._capture import capture_totals


class Recording(Protocol):
    @property
    def ended(self) -> bool: ...

    def flush(self) -> None: ...

    def close(self) -> None:
        """Return once all that it has recorded is in the file."""


@public("softub.fabric")
class Capture(Resource):
    """From `Fabric.capture`. It records until it is closed, or until it reaches a limit."""

    def __init__(self, path: Path, recording: Recording) -> None:
        self._path = path
        self._recording = recording

    @property
    def running(self) -> bool:
        """False once it is closed, has reached a limit, or has lost its fabric."""
        return not (self._recording.ended or self.counters()["full"])

    def counters(self) -> dict[str, int]:
        """The file's "interfaces", "packets", "dropped" and "bytes", and "full" at a limit."""
        self._recording.flush()
        return capture_totals(self._path)

    def close(self) -> None:
        """Stop recording. The file is then complete."""
        self._recording.close()

    def __repr__(self) -> str:
        return f"<Capture to {self._path}>"
