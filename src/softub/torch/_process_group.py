"""The backend "ub". torch calls these methods, from Python and from C++."""

import atexit
import os
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from itertools import chain
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from softub._base import Closed
from softub.collectives import Group, Request
from softub.torch import _collectives, _devices, _rendezvous, _tensors
from softub.torch._collectives import Reduction, Task
from softub.torch._transfers import Transfer, start_recv, start_send
from softub.torch._work import Work, WorkQueue, for_torch

_NAME = "ub"
# As torch marks it.
_NO_TIMEOUT = timedelta(milliseconds=-1)

_Tensors: TypeAlias = list[Tensor]


def register() -> None:
    dist.Backend.register_backend(_NAME, _create, extended_api=True, devices=["cpu"])


def _create(options: Any, backend_options: object) -> "ProcessGroup":
    return ProcessGroup(
        options.store, options.group_rank, options.group_size, options.timeout, options.group_id
    )


class ProcessGroup(dist.ProcessGroup):
    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, name: str
    ) -> None:
        super().__init__(rank, size)
        self._store, self._rank, self._size = store, rank, size
        self._name, self._description = name, ""
        self._pid = os.getpid()
        self._timeout = timeout.total_seconds()
        # Whatever ends a coalesced block waits for collectives, so it cannot be in line with them.
        self._queue, self._block_ends = WorkQueue(), WorkQueue()
        self._coalesced: list[dist.Work] | None = None
        with ExitStack() as stack:
            self._device, session = _rendezvous.join(stack, store, rank, size, self._timeout)
            _devices.outlast(self._device, self._timeout)
            stack.callback(self._block_ends.close)
            stack.callback(self._queue.close)
            self._group = Group(self._device, rank, size, session, name=name, timeout=self._timeout)
            stack.callback(self._group.close)
            self._resources = stack.pop_all()
        atexit.register(self.abort)

    def allreduce(self, tensors: _Tensors | Tensor, opts: Any = None) -> Work:
        task = _collectives.all_reduce(tensor := _only(tensors), _reduction(opts))
        return self._submit("all_reduce", task, [tensor], [], opts)

    def allreduce_coalesced(self, tensors: _Tensors, opts: Any = None) -> Work:
        task = _collectives.all_reduce_coalesced(list(tensors), _reduction(opts))
        return self._submit("all_reduce", task, tensors, [], opts)

    def reduce(self, tensors: _Tensors, opts: Any = None) -> Work:
        tensor, root = _only(tensors), self._root(opts)
        task = _collectives.reduce(tensor, root, _reduction(opts), self._rank)
        return self._submit("reduce", task, [tensor], [], opts)

    def broadcast(self, tensors: _Tensors | Tensor, opts: Any = None) -> Work:
        task = _collectives.broadcast(tensor := _only(tensors), self._root(opts), self._rank)
        return self._submit("broadcast", task, [tensor], [], opts)

    def allgather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any = None) -> Work:
        parts, input = list(_only(outputs)), _only(inputs)
        task = _collectives.all_gather(parts, input, self._rank, self._size)
        return self._submit("all_gather", task, parts, [input], opts)

    def allgather_coalesced(
        self, outputs: list[_Tensors], inputs: _Tensors, opts: Any = None
    ) -> Work:
        # There is a list for each rank, with a tensor for each input.
        tasks = [
            _collectives.all_gather(list(parts), input, self._rank, self._size)
            for parts, input in zip(zip(*outputs, strict=True), inputs, strict=True)
        ]
        return self._submit(
            "all_gather", _collectives.in_sequence(tasks), [*chain(*outputs)], inputs, opts
        )

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> Work:
        tasks = [
            _collectives.all_gather_single(output, input, self._size)
            for output, input in zip(outputs, inputs, strict=True)
        ]
        return self._submit("all_gather", _collectives.in_sequence(tasks), outputs, inputs, opts)

    def gather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any = None) -> Work:
        root = self._root(opts)
        parts = list(_only(outputs)) if root == self._rank else None
        task = _collectives.gather(parts, _only(inputs), root, self._size)
        return self._submit("gather", task, parts or [], inputs, opts)

    def scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any = None) -> Work:
        root = self._root(opts)
        parts = list(_only(inputs)) if root == self._rank else None
        task = _collectives.scatter(_only(outputs), parts, root, self._size)
        return self._submit("scatter", task, outputs, parts or [], opts)

    def reduce_scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any = None) -> Work:
        parts, how = list(_only(inputs)), _reduction(opts)
        task = _collectives.reduce_scatter(_only(outputs), parts, how, self._rank, self._size)
        return self._submit("reduce_scatter", task, outputs, parts, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any = None
    ) -> Work:
        tasks = [
            _collectives.reduce_scatter_single(output, input, _reduction(opts), self._size)
            for output, input in zip(outputs, inputs, strict=True)
        ]
        return self._submit(
            "reduce_scatter", _collectives.in_sequence(tasks), outputs, inputs, opts
        )

    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any = None) -> Work:
        task = _collectives.all_to_all(list(outputs), list(inputs), self._size)
        return self._submit("all_to_all", task, outputs, inputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Work:
        task = _collectives.all_to_all_single(output, input, output_rows, input_rows, self._size)
        return self._submit("all_to_all", task, [output], [input], opts)

    def barrier(self, opts: Any = None) -> Work:
        return self._submit("barrier", Group.barrier, [], [], opts)

    # Their names before torch 2.13, which libraries still call.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def send(self, tensors: _Tensors, peer: int, tag: int = 0) -> Transfer:
        return self._transfer("send", start_send, _only(tensors), self._checked(peer), tag)

    def recv(self, tensors: _Tensors, peer: int, tag: int = 0) -> Transfer:
        return self._transfer("recv", start_recv, _only(tensors), self._checked(peer), tag)

    def recv_anysource(self, tensors: _Tensors, tag: int = 0) -> Transfer:
        return self._transfer("recv", start_recv, _only(tensors), None, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        all_done = Work("coalesced work", lambda: [work.wait() for work in works], [])
        return self._block_ends.submit(all_done)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = self._group.timeout = timeout.total_seconds()
        _devices.outlast(self._device, self._timeout)

    def shutdown(self) -> None:
        """Collectives that have been called finish first."""
        if os.getpid() == self._pid:
            self._queue.drain()
        self.abort()

    def abort(self) -> None:
        atexit.unregister(self.abort)
        if os.getpid() == self._pid:
            self._resources.close()

    # torch keeps these in a group's C++ backends, and this group has none.

    def getBackendName(self) -> str:
        return _NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    _set_group_name, group_name = setGroupName, property(getGroupName)
    _set_group_desc, group_desc = setGroupDesc, property(getGroupDesc)

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def get_group_store(self) -> dist.Store:
        return self._store

    def __repr__(self) -> str:
        return f'<ProcessGroup {self._name!r} on "ub", rank {self._rank} of {self._size}>'

    def _submit(
        self, action: str, task: Task, outputs: _Tensors, inputs: _Tensors, opts: Any
    ) -> Work:
        self._check(action, *outputs, *inputs)
        seconds = getattr(opts, "timeout", _NO_TIMEOUT).total_seconds()
        # A barrier may stay in line past its own timeout. Any other call would then go on to change
        # its tensors, so it fails.
        stays = seconds > 0 and action == "barrier"
        if seconds > 0:
            _devices.outlast(self._device, seconds)
            task = _collectives.with_timeout(task, max(seconds, self._timeout * stays))
        work = Work(action, lambda: task(self._group), list(outputs), seconds if stays else None)
        self._queue.submit(work, blocking=not getattr(opts, "asyncOp", True) and not stays)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _transfer(
        self, action: str, start: Callable[..., Request], tensor: Tensor, peer: int | None, tag: int
    ) -> Transfer:
        self._check(action, tensor)
        request = start(self._group, tensor, peer, tag)
        work = Transfer(self._group, request, tensor, lambda: self._timeout)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _check(self, action: str, *tensors: Tensor) -> None:
        if os.getpid() != self._pid:
            # Its threads were not forked, so the work would wait for ever.
            raise for_torch(
                Closed,
                f"{action}: the process group was inherited through fork, as by a DataLoader's "
                "worker; call it in the process that made it",
            )
        _tensors.check(f'{action} on the backend "{_NAME}"', *tensors)

    def _root(self, opts: Any) -> int:
        return self._checked(opts if isinstance(opts, int) else opts.rootRank if opts else 0)

    def _checked(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"the group has the ranks 0 to {self._size - 1}, and no rank {rank}")
        return rank


def _only(items: Any) -> Any:
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise ValueError(f'the backend "ub" takes one tensor from each rank, got {len(items)}')
    return items[0]


def _reduction(opts: Any) -> Reduction:
    return Reduction.of(dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts))
