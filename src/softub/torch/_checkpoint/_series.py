"""The handle on a series of checkpoints."""

import operator
import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path

from torch.distributed.checkpoint import StorageReader, StorageWriter

from softub._base import Error, InvalidSetting, Resource, public
from softub.memory import Pool
from softub.torch import _devices
from softub.torch._checkpoint._catalogue import Catalogue
from softub.torch._checkpoint._disk import Disk
from softub.torch._checkpoint._memory import Memory
from softub.torch._checkpoint._reader import Reader
from softub.torch._checkpoint._records import Checkpoint, checked_id
from softub.torch._checkpoint._writer import Writer


@public("softub.torch")
class Checkpoints(Resource):
    """A job's checkpoints in the pool. Each rank makes one, with the same arguments.

    name: which series, of the many that a pool may hold.
    pool: where they are kept. The default is `softub.memory.Pool()`.
    keep: how many stay. An older one goes only after a newer one is committed.
    copies: 2 keeps each byte on two lenders. The default is 2 whenever the pool has the room.
    folder: where each is also written to disk. Every rank must see it.
    """

    def __init__(
        self,
        name: str,
        pool: Pool | None = None,
        *,
        keep: int = 2,
        copies: int | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9._-]{1,24}", name):
            raise InvalidSetting(
                f"a series' name must be 1 to 24 letters, digits and . _ -, got {name!r}"
            )
        if not isinstance(pool, Pool | None):
            raise TypeError(f"expected a Pool, got {type(pool).__name__}; for a path use folder=")
        if operator.index(keep) < 1:
            raise ValueError(f"keep must be 1 or more, got {keep}")
        if copies is not None and operator.index(copies) not in (1, 2):
            raise ValueError(f"copies must be 1 or 2, got {copies}")
        if folder is not None and "://" in os.fspath(folder):
            raise InvalidSetting(
                f"folder must be a path, not a URL, got {folder!r}; mount it first"
            )
        disk = None if folder is None else Disk(Path(folder).expanduser().absolute(), name)
        with ExitStack() as stack:
            if pool is None:
                device = stack.enter_context(_devices.shared(_devices.routable_address()))
                pool = stack.enter_context(Pool(device))
            self._catalogue = Catalogue(name, Memory(pool, name, copies), disk, keep)
            stack.callback(self._catalogue.memory.slots.close)
            self._resources = stack.pop_all()
        self._has_written = False

    def writer(self, id: str | int | None = None) -> StorageWriter:
        """For `save` and `async_save`. The default id counts the series' saves from 1."""
        self._has_written = True
        return Writer(self._catalogue, checked_id(id))

    def reader(self, id: str | int | None = None) -> StorageReader:
        """For `load`: the newest checkpoint, or the newest with that id.

        It waits while that is on a silent lender, and raises CheckpointLost if on a lost one.
        """
        return Reader(self._catalogue, checked_id(id))

    def list(self) -> list[Checkpoint]:
        """Those that can be loaded, oldest first. It waits and raises as `reader()` does."""
        _, saves = self._catalogue.reach(None)
        return [each.checkpoint for each in saves if each.is_available]

    def delete(self, id: str | int) -> None:
        """Remove those with that id, from the pool and from the folder."""
        if id is None:
            raise TypeError("delete needs a checkpoint's id; to remove them all, call clear()")
        self._catalogue.delete(checked_id(id))

    def clear(self) -> None:
        """Remove them all, unfinished ones included."""
        self._catalogue.delete(None)

    def close(self) -> None:
        """Free the memory kept for the next save, and close the pool if this opened it."""
        with self._resources, suppress(Error):
            if self._has_written:
                self._has_written = False
                self._catalogue.memory.free_spare()

    def __repr__(self) -> str:
        return f"<Checkpoints {self._catalogue.name!r}>"
