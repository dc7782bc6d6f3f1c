"""The StorageWriter. Every rank writes its data, and the coordinator begins and commits."""

import io
import math
import os
import pickle
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch.distributed.checkpoint import FileSystemWriter, Metadata, StorageWriter
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from softub._base import Error, InvalidSetting
from softub.memory import PoolExhausted, QuotaExceeded, Region
from softub.torch import _tensors
from softub.torch._checkpoint._batch import Batch
from softub.torch._checkpoint._catalogue import Catalogue
from softub.torch._checkpoint._memory import INDEX
from softub.torch._checkpoint._records import Entry, Key, Placement, Summary, checked_id
from softub.torch._checkpoint._slots import HEADER

_ALIGNMENT = 64
# torch's writer keeps a host copy of each GPU tensor until it has closed that tensor's file.
_GPU_BYTES_PER_FILE = 1 << 30


@dataclass
class _Task:
    """What the coordinator tells a rank."""

    key: Key
    placement: Placement
    rank: int
    for_disk: Any
    used: bool = False


@dataclass
class _Report:
    """What a rank tells the coordinator."""

    key: Key
    # As plain tuples, so that the stored form names no class of softub's.
    entries: dict[MetadataIndex, tuple[Any, ...]]
    nbytes: int
    on_disk: list[WriteResult]


class Writer(StorageWriter):
    def __init__(self, catalogue: Catalogue, id: str | None) -> None:
        self._catalogue = catalogue
        self._id = id

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        self._id = checked_id(checkpoint_id) or self._id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        # torch cannot make one from an id alone.
        return False

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True):
            raise InvalidSetting(
                "save: a checkpoint is committed for all ranks at once; leave use_collectives on"
            )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        begun = self._begun = self._catalogue.begin([_tensor_bytes(plan) for plan in plans])
        files = self._files(begun.key)
        return [
            replace(plan, storage_data=_Task(begun.key, begun.placement, rank, plan.storage_data))
            for rank, plan in enumerate(files.prepare_global_plan(plans) if files else plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        outcome: _Report | Exception
        try:
            outcome = self._write(plan, planner)
        except Exception as error:
            # If a rank raised, torch would skip finish(), and the others' regions would stay.
            outcome = error
        future: Future[list[WriteResult]] = Future()
        future.set_result([WriteResult(MetadataIndex(""), 0, outcome)])
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        catalogue, key = self._catalogue, self._begun.key
        try:
            reports = [
                self._accept(rank, each.storage_data) for rank, (each,) in enumerate(results)
            ]
            self._commit(metadata, reports)
        except Exception:
            # What stays is cleared by the next save.
            with suppress(Error, OSError):
                catalogue.abandon(key)
            raise
        try:
            catalogue.prune(self._begun)
        except (Error, OSError) as error:
            message = f"{key} is saved, but older ones stay until the next save: {error}"
            warnings.warn(message, stacklevel=1)

    def _files(self, key: Key) -> FileSystemWriter | None:
        disk = self._catalogue.disk
        # Copying ahead would wait only for the current GPU, whichever one a tensor is on.
        return FileSystemWriter(disk.path(key), per_thread_copy_ahead=0) if disk else None

    def _write(self, plan: SavePlan, planner: SavePlanner) -> _Report:
        task: _Task = plan.storage_data
        key, placement = self._destination(task)
        entries, sources, end = {}, [], HEADER
        for item in plan.items:
            data = planner.resolve_data(item)
            if isinstance(data, io.BytesIO):
                data = data.getvalue()
                entry = Entry(task.rank, end, len(data), None, ())
            else:
                _tensors.check(f"save of {item.index.fqn!r}", data, anywhere=True)
                dtype = str(data.dtype).removeprefix("torch.")
                entry = Entry(task.rank, end, data.nbytes, dtype, tuple(data.shape))
            entries[item.index] = tuple(entry)
            sources.append((data, entry))
            end += entry.nbytes + -entry.nbytes % _ALIGNMENT
        if nbytes := sum(entry.nbytes for _, entry in sources):
            with self._catalogue.memory.slots.writing(key, placement, task.rank, end) as region:
                _store(region, sources)
        on_disk = []
        if files := self._files(key):
            gpu_bytes = [
                each.nbytes if each.dtype and not data.is_cpu else 0 for data, each in sources
            ]
            for part in _split(replace(plan, storage_data=task.for_disk), gpu_bytes):
                on_disk += files.write_data(part, planner).wait()
        return _Report(key, entries, nbytes, on_disk)

    def _destination(self, task: _Task) -> tuple[Key, Placement]:
        memory, disk = self._catalogue.memory, self._catalogue.disk
        # A planner that caches plans hands out an earlier save's. finish() checks this guess.
        key, placement = (task.used and memory.newest()) or (task.key, task.placement)
        task.used = True
        if not memory.has(key):
            raise Error(
                f"save of {key}: rank {task.rank} does not find it in the pool "
                f"{memory.pool.name!r}. Either it has another pool than the coordinator (across "
                "hosts, set SOFTUB_POOL_STORE to one etcd), or a later save has ended it"
            )
        if disk and not disk.path(key).is_dir():
            raise InvalidSetting(
                f"save of {key}: rank {task.rank} does not see the coordinator's {disk.folder}; "
                "give a folder that all hosts share"
            )
        return key, placement

    def _accept(self, rank: int, outcome: _Report | Exception) -> _Report:
        if isinstance(outcome, Exception):
            outcome.add_note(f"Rank {rank} failed so. Earlier checkpoints are untouched.")
            if isinstance(outcome, PoolExhausted | QuotaExceeded) and self._begun.held:
                outcome.add_note(
                    f"These stay until delete(), since the job went back: {self._begun.held}"
                )
            raise outcome
        if outcome.key != self._begun.key:
            raise Error(
                f"save of {self._begun.key}: rank {rank} wrote to {outcome.key}; with a planner "
                "that caches plans, wait for each save before the next"
            )
        return outcome

    def _commit(self, metadata: Metadata, reports: list[_Report]) -> None:
        slots, begun = self._catalogue.memory.slots, self._begun
        id = self._id or str(begun.key.number)
        metadata.storage_meta = StorageMeta(checkpoint_id=id, save_id=str(begun.key))
        metadata.storage_data = dict(item for each in reports for item in each.entries.items())
        index = pickle.dumps(metadata, protocol=5)
        with slots.writing(begun.key, begun.placement, INDEX, HEADER + len(index)) as region:
            region.write(index, HEADER)
        if files := self._files(begun.key):
            files.finish(replace(metadata), [each.on_disk for each in reports])
        parts = {INDEX, *(str(rank) for rank, each in enumerate(reports) if each.nbytes)}
        nbytes = sum(each.nbytes for each in reports)
        summary = Summary(id, nbytes, time.time(), len(parts), begun.held)
        self._catalogue.commit(begun, summary, parts)


def _tensor_bytes(plan: SavePlan) -> int:
    tensors = (item.tensor_data for item in plan.items if item.tensor_data)
    return sum(math.prod(each.chunk.sizes) * each.properties.dtype.itemsize for each in tensors)


def _store(region: Region, sources: Sequence[tuple[Any, Entry]]) -> None:
    batch = Batch(region.write, region.write_many)
    for data, entry in sources:
        if entry.dtype and not _tensors.is_plain(data):
            # By itself, so that there is a contiguous copy of only one at a time.
            region.write(_tensors.flat(data), entry.offset)
        elif entry.nbytes:
            batch.add(data, entry.offset, entry.nbytes)
    batch.flush()


def _split(plan: SavePlan, gpu_bytes: list[int]) -> Iterator[SavePlan]:
    """A plan for each of a rank's files. `gpu_bytes` has a number for each item."""
    names, start, total = plan.storage_data, 0, 0
    for number, nbytes in enumerate(gpu_bytes):
        if total and total + nbytes > _GPU_BYTES_PER_FILE:
            yield replace(plan, items=plan.items[start:number], storage_data=names)
            names = replace(names, prefix=f"{plan.storage_data.prefix}{number}_")
            start, total = number, 0
        total += nbytes
    yield replace(plan, items=plan.items[start:], storage_data=names)
