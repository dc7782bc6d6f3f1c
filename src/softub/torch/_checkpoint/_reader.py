"""The StorageReader. It fetches only the rows that a rank wants, however they were sharded."""

import io
import math
import os
import pickle
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace

import torch
from torch.distributed.checkpoint import (
    DefaultLoadPlanner,
    FileSystemReader,
    Metadata,
    StorageReader,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from softub._base import Error, PeerLost
from softub.memory import LeaseExpired, Region, RegionNotFound
from softub.torch import _tensors
from softub.torch._checkpoint._batch import Batch
from softub.torch._checkpoint._catalogue import Catalogue
from softub.torch._checkpoint._memory import INDEX
from softub.torch._checkpoint._records import CheckpointNotFound, Entry, checked_id
from softub.torch._checkpoint._slots import HEADER

# The most that is fetched at once for a tensor that cannot be read in place.
_STAGING = 16 << 20


class Reader(StorageReader):
    def __init__(self, catalogue: Catalogue, id: str | None) -> None:
        self._catalogue = catalogue
        self._choose(id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self._choose(checked_id(checkpoint_id))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        # torch cannot make one from an id alone.
        return False

    def read_metadata(self) -> Metadata:
        return self._files.read_metadata() if self._files else pickle.loads(self._index)

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool) -> None:
        self._entries = metadata.storage_data
        self._is_coordinator = is_coordinator
        if self._files:
            self._files.set_up_storage_reader(metadata, is_coordinator)

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return replace(plan, storage_data=self._key)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        for rank, plan in enumerate(plans):
            if plan.storage_data not in (None, self._key):
                raise Error(
                    f"load of {self._key}: rank {rank} chose {plan.storage_data} instead; wait for "
                    "a save that is under way, or give reader() an id"
                )
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        self._catalogue.note_load(self._save, self._saves, self._is_coordinator)
        if not self._files:
            with self._disk_fallback():
                self._read(plan, planner)
        if self._files:
            return self._files.read_data(plan, planner)
        future: Future[None] = Future()
        future.set_result(None)
        return future

    def _choose(self, id: str | None) -> None:
        """Fetch its index too, since torch makes any error of read_metadata an AssertionError."""
        self._save, self._saves = self._catalogue.find(id)
        self._key, self._path = self._save.key, self._save.checkpoint.path
        in_pool = self._save.in_pool
        from_disk = self._path and (in_pool.silence or not in_pool.answers)
        self._files = FileSystemReader(self._path) if from_disk else None
        if not from_disk:
            with self._disk_fallback(), self._open(INDEX) as index:
                start = HEADER if in_pool.placement else 0
                self._index = index.read(index.size - start, start)

    def _open(self, part: int | str) -> AbstractContextManager[Region]:
        return self._catalogue.memory.slots.reading(self._key, self._save.in_pool.placement, part)

    @contextmanager
    def _disk_fallback(self) -> Iterator[None]:
        """If the pool loses the checkpoint during the block, go on with its files."""
        try:
            yield
        except (PeerLost, RegionNotFound, LeaseExpired) as error:
            if self._path and self._path.is_dir():
                self._files = FileSystemReader(self._path)
                self._files.set_up_storage_reader(self._files.read_metadata(), False)
            elif isinstance(error, PeerLost):
                raise
            else:
                raise CheckpointNotFound(
                    f"load of {self._key}: it was removed meanwhile, so the state may be partly "
                    "loaded; load again with a new reader, and raise `keep`"
                ) from error

    def _read(self, plan: LoadPlan, planner: LoadPlanner) -> None:
        entries = [Entry(*self._entries[item.storage_index]) for item in plan.items]
        # A planner that commits tensors may hand out one buffer for several in turn.
        can_defer = type(planner).commit_tensor is DefaultLoadPlanner.commit_tensor
        with ExitStack() as stack:
            # All at once, so that no later save takes one in the middle of the load.
            ranks = sorted({entry.rank for entry in entries if entry.nbytes})
            regions = {rank: stack.enter_context(self._open(rank)) for rank in ranks}
            batches = {n: Batch(each.read_into, each.read_many) for n, each in regions.items()}
            for item, entry in zip(plan.items, entries, strict=True):
                if entry.dtype is None:
                    data = regions[entry.rank].read(entry.nbytes, entry.offset)
                    planner.load_bytes(item, io.BytesIO(data))
                    continue
                target = planner.resolve_tensor(item).detach()
                _check(item, entry, target)
                if target.numel():
                    batch = batches[entry.rank]
                    _fetch(regions[entry.rank], batch, entry, item.storage_offsets, target)
                    if not can_defer:
                        batch.flush()
                planner.commit_tensor(item, target)
            for batch in batches.values():
                batch.flush()


def _check(item: ReadItem, entry: Entry, target: torch.Tensor) -> None:
    action = f"load of {item.dest_index.fqn!r}"
    _tensors.check(action, target, anywhere=True)
    ends = (
        start + length for start, length in zip(item.storage_offsets, item.lengths, strict=True)
    )
    inside = all(end <= size for end, size in zip(ends, entry.shape, strict=True))
    if not inside or target.shape != tuple(item.lengths):
        raise ValueError(
            f"{action}: the planner asks for {list(item.lengths)} at {list(item.storage_offsets)} "
            f"of a chunk of {list(entry.shape)}, into a tensor of {list(target.shape)}"
        )


def _fetch(
    region: Region, batch: Batch, entry: Entry, corner: torch.Size, target: torch.Tensor
) -> None:
    """Fill `target` with the box of the stored chunk that starts at `corner`.

    What can be read in place is left to `batch`.
    """
    dtype = getattr(torch, str(entry.dtype))
    if target.shape == entry.shape and target.dtype == dtype and _tensors.is_plain(target):
        batch.add(target, entry.offset, entry.nbytes)
        return
    strides = [math.prod(entry.shape[axis + 1 :]) for axis in range(len(entry.shape))]

    def copy(first: int, box: torch.Tensor) -> None:
        span = 1 + sum((n - 1) * stride for n, stride in zip(box.shape, strides, strict=True))
        offset = entry.offset + first * dtype.itemsize
        if span == box.numel() and box.dtype == dtype and _tensors.is_plain(box):
            batch.add(box, offset, box.nbytes)
        elif span * dtype.itemsize <= _STAGING:
            staged = torch.empty(span, dtype=dtype, device="cpu")
            region.read_into(staged, offset)
            box.copy_(staged.as_strided(box.shape, strides))
        else:
            axis = next(axis for axis, length in enumerate(box.shape) if length > 1)
            front, back = box.tensor_split(2, axis)
            copy(first, front)
            copy(first + front.shape[axis] * strides[axis], back)

    copy(sum(start * stride for start, stride in zip(corner, strides, strict=True)), target)
