"""What is known of a checkpoint, wherever it is kept."""

import json
import os
import re
import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

from softub._base import Error, PeerLost, public

# It reads every earlier one too.
VERSION = 2
MAX_HELD = 1024
_MAX_ID = 256


@public("softub.torch")
class CheckpointNotFound(Error, LookupError):
    """There is no whole checkpoint, or none with that id."""


@public("softub.torch")
@dataclass(frozen=True)
class Checkpoint:
    """One that can be loaded.

    time: when it was committed.
    path: its folder on disk.
    copies: how many the pool has of each of its bytes.
    held: it stays beyond `keep`, since the job went back to an older one.
    """

    id: str
    nbytes: int
    time: float
    in_pool: bool
    path: Path | None
    copies: int = 0
    held: bool = False


@public("softub.torch")
class CheckpointLost(PeerLost):
    """The checkpoint was committed, and cannot be reached. `available` has those that can."""

    available: Sequence[Checkpoint] = ()


class Key(NamedTuple):
    """Orders the saves of a series. The token sets apart two that took the same number."""

    series: str
    number: int
    token: str

    @classmethod
    def fresh(cls, series: str, number: int) -> Self:
        return cls(series, number, secrets.token_hex(3))

    @classmethod
    def parse(cls, series: str, text: str) -> Self | None:
        found = re.fullmatch(rf"{re.escape(series)}@([1-9][0-9]*)-([0-9a-f]{{6}})", text)
        return cls(series, int(found[1]), found[2]) if found else None

    def __str__(self) -> str:
        return f"{self.series}@{self.number}-{self.token}"


@dataclass(frozen=True)
class Summary:
    id: str
    nbytes: int
    time: float
    # How many regions hold it, besides its head.
    parts: int
    # The keys of the earlier saves that must not be pruned.
    held: list[str] = field(default_factory=list)

    def encode(self) -> bytes:
        fields = {"version": VERSION, **asdict(self)}
        if not self.held:
            # So that softub 0.1 can read the folder.
            fields["version"] = 1
            del fields["held"]
        return json.dumps(fields).encode()

    @classmethod
    def decode(cls, key: Key | Path, data: bytes) -> Self:
        try:
            fields = json.loads(data)
            check_version(key, fields.pop("version"))
            return cls(**fields)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise Error(f"checkpoint {key}: its summary is damaged ({error}); remove it") from None


class Placement(NamedTuple):
    """Where a save's data goes."""

    # What its regions' names start with: the key of the first save that used them.
    slot: str
    copies: int
    # The same for saves whose regions would be alike, and on the same lenders.
    layout: str


def check_version(key: Key | Path | str, version: int) -> None:
    if version not in range(1, VERSION + 1):
        raise Error(
            f"checkpoint {key}: its format is version {version}, and this softub has version "
            f"{VERSION}; use the softub that wrote it, or another name for the series"
        )


def checked_id(id: str | int | os.PathLike[str] | None) -> str | None:
    if id is None:
        return None
    if not isinstance(id, str | int | os.PathLike):
        raise TypeError(f"a checkpoint's id must be text or an integer, got {type(id).__name__}")
    if not 1 <= len(text := str(id)) <= _MAX_ID:
        raise ValueError(f"a checkpoint's id has 1 to {_MAX_ID} characters, got {len(text):,}")
    return text


class Entry(NamedTuple):
    """Where one tensor's chunk, or one pickled object, is. A chunk is in row-major order."""

    rank: int
    offset: int
    nbytes: int
    # Such as "float32". An object has none.
    dtype: str | None
    shape: tuple[int, ...]
