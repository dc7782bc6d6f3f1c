"""Which checkpoints a series has, in memory and on disk, and which of them stay."""

import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from softub.torch._checkpoint._disk import Disk
from softub.torch._checkpoint._memory import Memory
from softub.torch._checkpoint._records import Checkpoint, CheckpointNotFound, Key

# The save that each thread of this process last began. torch does not tell a writer that a rank was
# lost, so a save counts as abandoned once its thread has ended or begun another.
_begun: dict[threading.Thread, Key] = {}
_beginning = threading.Lock()


@dataclass
class Catalogue:
    name: str
    memory: Memory
    disk: Disk | None
    keep: int

    def scan(self) -> dict[Key, Checkpoint]:
        """Those that were committed, oldest first. A lost one has neither `in_pool` nor `path`."""
        in_pool = self.memory.scan()
        on_disk = self.disk.scan() if self.disk else {}
        checkpoints = {}
        for key in sorted({*in_pool, *on_disk}):
            found, stored = in_pool.get(key), on_disk.get(key)
            if summary := stored or (found and found.summary):
                path = self.disk.path(key) if self.disk and stored else None
                whole = bool(found and found.whole)
                checkpoints[key] = Checkpoint(summary.id, summary.nbytes, summary.time, whole, path)
            elif found and found.regions.get("") == "lost":
                checkpoints[key] = Checkpoint(str(key), 0, 0.0, False, None)
        return checkpoints

    def find(self, wanted: str | None) -> tuple[Key, Checkpoint]:
        """The newest that can be loaded, of those with that id or of all."""
        checkpoints = self.scan()
        for key, each in reversed(checkpoints.items()):
            if wanted in (None, each.id):
                if each.in_pool or each.path:
                    return key, each
                warnings.warn(
                    f"checkpoint {each.id!r} of {self.name!r} is passed over, since a lender that "
                    "held part of it is lost; see `softub pool list`",
                    stacklevel=3,
                )
        ids = ", ".join(repr(each.id) for each in checkpoints.values() if each.in_pool or each.path)
        raise CheckpointNotFound(
            f"load from {self.name!r}: there is no whole checkpoint"
            f"{'' if wanted is None else f' {wanted!r}'} in the pool {self.memory.pool.name!r}"
            f"{f' or in {self.disk.folder}' if self.disk else ''}; "
            + (f"there are {ids}" if ids else "test list() before loading")
        )

    def begin(self) -> Key:
        """Clear away what dead trainers left, and open a save."""
        me = threading.current_thread()
        with _beginning:
            for thread in [each for each in _begun if each is me or not each.is_alive()]:
                del _begun[thread]
            in_pool = self.memory.scan()
            on_disk = self.disk.scan() if self.disk else {}
            for key, found in in_pool.items():
                if found.unfinished and key not in _begun.values():
                    self.memory.abandon(key, found)
            for key, summary in on_disk.items():
                # One that the pool has committed may be about to get its summary.
                unfinished = not summary and (key not in in_pool or in_pool[key].unfinished)
                # Its head is still there if it is under way here, or has only just been committed.
                if self.disk and unfinished and not self.memory.has(key):
                    self.disk.remove(key)
            newest = max((key.number for key in (*in_pool, *on_disk)), default=0)
            key = Key.fresh(self.name, newest + 1)
            self.memory.begin(key)
            if self.disk:
                self.disk.begin(key)
            _begun[me] = key
        return key

    def abandon(self, key: Key) -> None:
        if found := self.memory.scan().get(key):
            self.memory.abandon(key, found)
        if self.disk:
            self.disk.remove(key)

    def prune(self) -> None:
        """Keep the last `keep` whole ones and all later ones, separately in memory and on disk."""
        in_pool = self.memory.scan()
        for key in self._outdated(in_pool, (key for key in in_pool if in_pool[key].whole)):
            self.memory.remove(key, in_pool[key])
        if self.disk:
            on_disk = self.disk.scan()
            for key in self._outdated(on_disk, filter(on_disk.get, on_disk)):
                self.disk.remove(key)

    def delete(self, wanted: str | None) -> None:
        checkpoints = self.scan()
        keys = {key for key, each in checkpoints.items() if each.id == wanted}
        if wanted is not None and not keys:
            raise CheckpointNotFound(f"delete: {self.name!r} has no checkpoint {wanted!r}")
        for key, found in self.memory.scan().items():
            if wanted is None or key in keys:
                self.memory.remove(key, found)
        if self.disk:
            for key in self.disk.scan() if wanted is None else keys:
                self.disk.remove(key)

    def _outdated(self, keys: Iterable[Key], whole: Iterable[Key]) -> list[Key]:
        kept = sorted(whole)[-self.keep :]
        if len(kept) < self.keep:
            return []
        return [key for key in keys if key < kept[0]]
