"""The StorageReader. It fetches only the rows that a rank wants, however they were sharded."""

import functools
import io
import math
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, Metadata, StorageReader
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from softub._base import Error, PeerLost
from softub.memory import LeaseExpired, Region, RegionNotFound
from softub.torch import _tensors
from softub.torch._checkpoint._catalogue import Catalogue
from softub.torch._checkpoint._memory import INDEX
from softub.torch._checkpoint._records import CheckpointNotFound, Entry, checked_id

# The most that is fetched at once for a tensor that cannot be read in place.
_STAGING = 16 << 20


class Reader(StorageReader):
    def __init__(self, catalogue: Catalogue, id: str | None) -> None:
        self._catalogue = catalogue
        # Now, since torch turns whatever read_metadata raises into an AssertionError.
        self._choose(id)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None:
            self._choose(checked_id(checkpoint_id))

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        # torch cannot make one from an id alone.
        return False

    def read_metadata(self) -> Metadata:
        if not self._files:
            with self._disk_fallback(), self._catalogue.memory.open(self._key, INDEX) as index:
                return pickle.loads(index.read(index.size))
        assert self._files
        return self._files.read_metadata()

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool) -> None:
        self._entries = metadata.storage_data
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
        if not self._files:
            with self._disk_fallback():
                self._read(plan, planner)
        if self._files:
            return self._files.read_data(plan, planner)
        future: Future[None] = Future()
        future.set_result(None)
        return future

    def _choose(self, id: str | None) -> None:
        self._key, checkpoint = self._catalogue.find(id)
        self._path = checkpoint.path
        self._files = None if checkpoint.in_pool else FileSystemReader(self._path)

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
        with ExitStack() as stack:

            @functools.cache
            def region(rank: int) -> Region:
                return stack.enter_context(self._catalogue.memory.open(self._key, rank))

            for item in plan.items:
                entry = Entry(*self._entries[item.storage_index])
                if entry.dtype is None:
                    data = region(entry.rank).read(entry.nbytes, entry.offset)
                    planner.load_bytes(item, io.BytesIO(data))
                    continue
                target = planner.resolve_tensor(item).detach()
                _check(item, entry, target)
                if target.numel():
                    _fetch(region(entry.rank).read_into, entry, item.storage_offsets, target)
                planner.commit_tensor(item, target)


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
    read_into: Callable[[Any, int], None], entry: Entry, corner: torch.Size, target: torch.Tensor
) -> None:
    """Fill `target` with the box of the stored chunk that starts at `corner`."""
    dtype = getattr(torch, str(entry.dtype))
    strides = [math.prod(entry.shape[axis + 1 :]) for axis in range(len(entry.shape))]

    def copy(first: int, box: torch.Tensor) -> None:
        span = 1 + sum((n - 1) * stride for n, stride in zip(box.shape, strides, strict=True))
        offset = entry.offset + first * dtype.itemsize
        if span == box.numel() and box.dtype == dtype and _tensors.is_plain(box):
            read_into(box, offset)
        elif span * dtype.itemsize <= _STAGING:
            staged = torch.empty(span, dtype=dtype, device="cpu")
            read_into(staged, offset)
            box.copy_(staged.as_strided(box.shape, strides))
        else:
            axis = next(axis for axis, length in enumerate(box.shape) if length > 1)
            front, back = box.tensor_split(2, axis)
            copy(first, front)
            copy(first + front.shape[axis] * strides[axis], back)

    copy(sum(start * stride for start, stride in zip(corner, strides, strict=True)), target)
