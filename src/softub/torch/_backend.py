"""One rank's operations, in the shape of torch's C++ class `Backend`."""

import atexit
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import _profiler_enabled

from softub._base import Closed, Error, LimitReached
from softub.collectives import Group, Pending, Request
from softub.torch import _collectives, _devices, _rendezvous, _transfers
from softub.torch._collectives import Call, Reduction, Task
from softub.torch._transfers import Transfer, start_recv, start_send
from softub.torch._work import BaseWork, Offloaded, Work, WorkQueue, as_torch_error, for_torch

NAME = "ub"
# Only from this version on can torch's C++ call a backend that is written in Python.
IS_NATIVE = torch.__version__ >= (2, 14)

_Tensors: TypeAlias = list[Tensor]

if TYPE_CHECKING or not IS_NATIVE:

    class _Base:
        def __init__(self, rank: int, size: int) -> None:
            pass

else:
    _Base = torch._C._distributed_c10d.Backend


class _Passage(threading.local):
    """This thread's call that is in torch's dispatcher, and the works that have come of it."""

    arguments: tuple[Any, ...] = ()
    works: list[dist.Work] | None = None


passage = _Passage()
_pid = os.getpid()


class Backend(_Base):
    """Its tensors are in host memory of their own. The process group has seen to that."""

    supports_coalescing = supports_splitting = False

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, name: str
    ) -> None:
        super().__init__(rank, size)
        self._rank, self._size, self._pid = rank, size, _pid
        self._timeout = timeout.total_seconds()
        self._calls = self._monitored_barriers = 0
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

    def allreduce(self, tensors: _Tensors, opts: Any) -> BaseWork:
        task = _collectives.all_reduce_many(tensors, Reduction.of(opts.reduceOp))
        return self._submit("all_reduce", task, tensors, tensors, opts)

    def allreduce_coalesced(self, tensors: _Tensors, opts: Any) -> BaseWork:
        task = _collectives.all_reduce_coalesced(list(tensors), Reduction.of(opts.reduceOp))
        return self._submit("all_reduce", task, tensors, tensors, opts)

    def reduce(self, tensors: _Tensors, opts: Any) -> BaseWork:
        root, how = self._checked(opts.rootRank), Reduction.of(opts.reduceOp)
        task = _collectives.reduce(_only(tensors), root, how, self._rank)
        return self._submit("reduce", task, tensors, tensors, opts)

    def broadcast(self, tensors: _Tensors, opts: Any) -> BaseWork:
        root = self._checked(opts.rootRank)
        task = _collectives.broadcast_many(tensors, root, opts.rootTensor, self._rank)
        return self._submit("broadcast", task, tensors, tensors, opts)

    def allgather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> BaseWork:
        task = _collectives.all_gather_many(outputs, inputs, self._rank, self._size)
        return self._submit("all_gather", task, [*chain(*outputs)], inputs, opts)

    def allgather_coalesced(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> BaseWork:
        # There is a list for each rank, with a tensor for each input.
        tasks = [
            _collectives.all_gather(list(parts), input, self._rank, self._size)
            for parts, input in zip(zip(*outputs, strict=True), inputs, strict=True)
        ]
        task = _collectives.in_sequence(tasks)
        return self._submit("all_gather", task, [*chain(*outputs)], inputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> BaseWork:
        task = _collectives.all_gather_single(output, input, self._size)
        return self._submit("all_gather", task, [output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any
    ) -> BaseWork:
        tasks = [
            _collectives.all_gather_single(output, input, self._size)
            for output, input in zip(outputs, inputs, strict=True)
        ]
        return self._submit("all_gather", _collectives.in_sequence(tasks), outputs, inputs, opts)

    def gather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> BaseWork:
        root = self._checked(opts.rootRank)
        parts = list(_only(outputs)) if root == self._rank else None
        task = _collectives.gather(parts, _only(inputs), root, self._size)
        return self._submit("gather", task, parts or [], inputs, opts)

    def scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any) -> BaseWork:
        root = self._checked(opts.rootRank)
        parts = list(_only(inputs)) if root == self._rank else None
        task = _collectives.scatter(_only(outputs), parts, root, self._size)
        return self._submit("scatter", task, outputs, parts or [], opts)

    def reduce_scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any) -> BaseWork:
        parts, how = list(_only(inputs)), Reduction.of(opts.reduceOp)
        task = _collectives.reduce_scatter(_only(outputs), parts, how, self._rank, self._size)
        return self._submit("reduce_scatter", task, outputs, parts, opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> BaseWork:
        how = Reduction.of(opts.reduceOp)
        task = _collectives.reduce_scatter_single(output, input, how, self._size)
        return self._submit("reduce_scatter", task, [output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any
    ) -> BaseWork:
        how = Reduction.of(opts.reduceOp)
        tasks = [
            _collectives.reduce_scatter_single(output, input, how, self._size)
            for output, input in zip(outputs, inputs, strict=True)
        ]
        task = _collectives.in_sequence(tasks)
        return self._submit("reduce_scatter", task, outputs, inputs, opts)

    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any) -> BaseWork:
        task = _collectives.all_to_all(list(outputs), list(inputs), self._size)
        return self._submit("all_to_all", task, outputs, inputs, opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, taken: list[int], given: list[int], opts: Any
    ) -> BaseWork:
        task = _collectives.all_to_all_single(output, input, taken, given, self._size)
        return self._submit("all_to_all", task, [output], [input], opts)

    def barrier(self, opts: Any) -> BaseWork:
        return self._submit("barrier", Call("barrier"), [], [], opts)

    def send(self, tensors: _Tensors, peer: int, tag: int) -> Transfer:
        return self._transfer("send", start_send, _only(tensors), self._checked(peer), tag)

    def recv(self, tensors: _Tensors, peer: int, tag: int) -> Transfer:
        return self._transfer("recv", start_recv, _only(tensors), self._checked(peer), tag)

    def recv_anysource(self, tensors: _Tensors, tag: int) -> Transfer:
        return self._transfer("recvAnySource", start_recv, _only(tensors), None, tag)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        self._admit("monitored_barrier")
        self._monitored_barriers += 1
        seconds = opts.timeout.total_seconds()
        seconds = self._timeout if seconds < 0 else seconds
        _devices.outlast(self._device, seconds)
        _transfers.call_roll(self._group, self._monitored_barriers, seconds, wait_all_ranks)

    def start_coalescing(self) -> None:
        self._coalesced = []

    def end_coalescing(self) -> BaseWork:
        works, self._coalesced = self._coalesced or [], None
        all_done = Work("coalesced work", lambda: [work.wait() for work in works], [])
        return self._block_ends.submit(all_done)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = self._group.timeout = timeout.total_seconds()
        _devices.outlast(self._device, self._timeout)

    _set_default_timeout = set_timeout

    def shutdown(self) -> None:
        """Collectives that have been called finish first."""
        if self._pid == _pid:
            self._queue.drain(self._finish_offloaded)
        self.abort()

    def abort(self) -> None:
        atexit.unregister(self.abort)
        if self._pid == _pid:
            self._resources.close()

    @property
    def options(self) -> Any:
        return torch._C._distributed_c10d.Backend.Options(NAME, timedelta(seconds=self._timeout))

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def name(self) -> str:
        return NAME

    getBackendName = _get_backend_name = name

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero, so there is nothing to agree on."""

    if not TYPE_CHECKING and not IS_NATIVE:
        # There, torch's `_set_pg_timeout` passes over any backend of the CPU that is not gloo's.
        __class__ = getattr(dist, "ProcessGroupGloo", object)

    def _submit(
        self, action: str, task: Task, outputs: _Tensors, inputs: _Tensors, opts: Any
    ) -> BaseWork:
        self._admit(action)
        seconds = opts.timeout.total_seconds()
        # A barrier may stay in line past its own timeout. Any other call would then go on to change
        # its tensors, so it fails.
        stays = seconds > 0 and action == "barrier"
        if seconds > 0:
            _devices.outlast(self._device, seconds)
            task = _collectives.with_timeout(task, max(seconds, self._timeout * stays))
        blocking, profiled = not (stays or opts.asyncOp), _profiler_enabled()
        work: BaseWork
        if not (blocking or profiled) and type(task) is Call and (pending := self._offload(task)):
            work = Offloaded(action, pending, list(outputs), self._queue)
        else:
            work = Work(
                action, lambda: task(self._group), list(outputs), seconds if stays else None
            )
            if profiled:
                work.record(f"{NAME}:{action}", inputs)
            self._queue.submit(work, blocking=blocking)
        self._note(work)
        return work

    def _offload(self, call: Call) -> Pending | None:
        try:
            return self._queue.if_idle(lambda: call.start(self._group))
        except LimitReached as error:
            raise as_torch_error(error) from None
        except (Error, TypeError, ValueError):
            return None  # it fails again in the queue, and so where it is waited for

    def _finish_offloaded(self) -> None:
        while pending := self._group._offload._first_unfinished():
            pending.wait()

    def _transfer(
        self, action: str, start: Callable[..., Request], tensor: Tensor, peer: int | None, tag: int
    ) -> Transfer:
        self._admit(action)
        work = Transfer(self._group, start(self._group, tensor, peer, tag), tensor)
        if _profiler_enabled():
            work.record(f"{NAME}:{action}", [tensor])
        self._note(work)
        return work

    def _admit(self, action: str) -> None:
        if self._pid != _pid:
            # Its threads were not forked, so the work would wait for ever.
            raise for_torch(
                Closed,
                f"{action}: the process group was inherited through fork, as by a DataLoader's "
                "worker; call it in the process that made it",
            )
        self._calls += 1

    def _note(self, work: dist.Work) -> None:
        if self._coalesced is not None:
            self._coalesced.append(work)
        if passage.works is not None:
            passage.works.append(work)

    def _checked(self, rank: int) -> int:
        if not 0 <= rank < self._size:
            raise ValueError(f"the group has the ranks 0 to {self._size - 1}, and no rank {rank}")
        return rank


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"this call takes one tensor from each rank, got {len(items)}")
    return items[0]


def _after_fork() -> None:
    global _pid
    _pid = os.getpid()


os.register_at_fork(after_in_child=_after_fork)
