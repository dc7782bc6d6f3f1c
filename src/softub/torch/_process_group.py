"""The process group of "ub". torch calls its methods, from Python and from C++.

A call on ordinary tensors, which nothing is watching, goes straight to the backend. Any other takes
torch's own way through the dispatcher, as on gloo.
"""

import functools
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _dispatch_keys, _len_torch_dispatch_stack
from torch._C._distributed_c10d import _allow_inflight_collective_as_graph_input
from torch.autograd import _profiler_enabled

from softub.torch import _ddp, _dispatch, _mixed, _tensors
from softub.torch._backend import IS_NATIVE, NAME, Backend, passage
from softub.torch._dispatch import OPERATIONS

_Base = dist.ProcessGroup
_CPU = torch.device("cpu")
_FOREIGN_KEYS = ~(
    DispatchKeySet(DispatchKey.CPU)
    .add(DispatchKey.ADInplaceOrView)
    .add(DispatchKey.AutogradCPU)
    .add(DispatchKey.AutocastCPU)
    .add(DispatchKey.Conjugate)
    .add(DispatchKey.Negative)
    .raw_repr()
)


@functools.cache
def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])
    _ddp.adapt(ProcessGroup)


def _create(options: Any, backend_options: object) -> "ProcessGroup":
    # torch tells a backend nothing of the others that the group was asked to have.
    request = sys._getframe(1).f_locals
    _mixed.others(request)
    group = ProcessGroup(
        options.store, options.group_rank, options.group_size, options.timeout, options.group_id
    )
    try:
        _mixed.add_others(group, request)
    except BaseException:
        group.abort()
        raise
    return group


class ProcessGroup(dist.ProcessGroup):
    """It also has a method for each of OPERATIONS.

    torch would hide a lone backend's work in a wrapper that can only be waited for.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, name: str
    ) -> None:
        super().__init__(rank, size)
        self._store, self._name, self._description = store, name, ""
        self._ub = Backend(store, rank, size, timeout, name)
        # The dispatcher's kernels run the hooks.
        self._hooked = os.environ.get("TORCH_DIST_NAN_CHECK") == "1"
        if IS_NATIVE:
            self._register_backend(_CPU, _Base.BackendType.CUSTOM, self._ub)
            self._set_default_backend(_Base.BackendType.CUSTOM)
        # C++ calls these without looking for a method in Python.
        _dispatch.connect("all_gather_single", "reduce_scatter_single")

    def boxed(self) -> Any:
        """The form in which the dispatcher's operators take it."""
        _dispatch.connect(*OPERATIONS)
        return super().boxed()

    def register_pre_hook(self, *arguments: Any, **keywords: Any) -> None:
        super().register_pre_hook(*arguments, **keywords)
        self._hooked = True

    def register_post_hook(self, *arguments: Any, **keywords: Any) -> None:
        super().register_post_hook(*arguments, **keywords)
        self._hooked = True

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        options = dist.BarrierOptions()
        if timeout is not None:
            options.timeout = timeout
        self._ub.monitored_barrier(options, wait_all_ranks)

    def _start_coalescing(self, device: torch.device) -> None:
        if device.type == "cpu":
            self._ub.start_coalescing()
        else:
            self._get_backend(device)._start_coalescing()

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        if device.type == "cpu":
            return self._ub.end_coalescing()
        return self._get_backend(device)._end_coalescing()

    def set_timeout(self, timeout: timedelta) -> None:
        for backend in self._backends():
            (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(timeout)

    def shutdown(self) -> None:
        for backend in self._backends():
            backend.shutdown()

    def abort(self) -> None:
        for backend in self._backends():
            backend.abort()

    # torch keeps these in a group's C++ backends, and this group may have none.

    def getBackendName(self) -> str:
        return NAME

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
        return [_CPU, *(device for device in super()._device_types if device != _CPU)]

    def _get_backend(self, device: torch.device) -> Any:
        return self._ub if torch.device(device).type == "cpu" else super()._get_backend(device)

    def _get_sequence_number_for_group(self) -> int:
        return self._ub._get_sequence_number_for_group()

    def _set_sequence_number_for_group(self) -> None:
        self._ub._set_sequence_number_for_group()

    def get_group_store(self) -> dist.Store:
        return self._store

    def __repr__(self) -> str:
        return f'<ProcessGroup {self._name!r} on "ub", rank {self.rank()} of {self.size()}>'

    def _backends(self) -> set[Any]:
        return set(map(self._get_backend, self._device_types))

    def _explain(self, name: str, values: Any, error: Exception) -> None:
        """Say so, if the dispatcher has failed for a tensor that no backend here takes."""
        others = {device.type for device in self._device_types[1:]}
        for value in values:
            if isinstance(value, list | tuple):
                self._explain(name, value, error)
            elif isinstance(value, Tensor) and value.device.type not in others:
                try:
                    if not (name == "allreduce" and value.is_sparse and value.is_cpu):
                        _tensors.check(f'{name} on the backend "{NAME}"', value)
                except TypeError as refusal:
                    raise refusal from error


def _are_ordinary(values: Any) -> bool:
    for value in values:
        if type(value) is list:
            if not _are_ordinary(value):
                return False
        elif not isinstance(value, Tensor) or _dispatch_keys(value).raw_repr() & _FOREIGN_KEYS:
            return False
    return True


def _method(name: str, known_as: str) -> Callable[..., dist.Work]:
    """ProcessGroup's method `known_as`, which leads to Backend's method `name`."""
    direct, inherited = getattr(Backend, name), getattr(_Base, known_as)
    _, tensors, count, last, _ = OPERATIONS[name]
    # The short forms, which torch's binding completes, have a lone tensor for a list.
    first = (Tensor if name.endswith("_single") else list) if tensors else last

    def method(self: ProcessGroup, *arguments: Any, **keywords: Any) -> dist.Work:
        if len(keywords) == 1 and "opts" in keywords:
            arguments = *arguments, keywords.pop("opts")
        if (
            len(arguments) == count
            and type(arguments[-1]) is last
            and isinstance(arguments[0], first)
            and not (keywords or self._hooked or _len_torch_dispatch_stack() or _profiler_enabled())
            and not _allow_inflight_collective_as_graph_input()
            and _are_ordinary(arguments[:tensors])
        ):
            return direct(self._ub, *arguments)
        _dispatch.connect(name)
        outer = passage.arguments, passage.works
        works: list[dist.Work] = []
        passage.arguments, passage.works = (*arguments, *keywords.values()), works
        try:
            work = inherited(self, *arguments, **keywords)
        except Exception as error:
            self._explain(name, arguments, error)
            raise
        finally:
            passage.arguments, passage.works = outer
        return works[0] if len(works) == 1 else work

    # torch's C++ calls Python's method again, unless it was called from a function of that name.
    method.__code__ = method.__code__.replace(co_name=known_as)
    method.__name__ = known_as
    return method


def _alias(name: str, old_name: str) -> property:
    """Within the dispatcher's call, torch's C++ must not find the method under this name either."""

    def get(self: ProcessGroup) -> Any:
        if passage.works is None:
            return getattr(self, name)
        return getattr(super(ProcessGroup, self), old_name)

    return property(get)


def _define_methods() -> None:
    for name, operation in OPERATIONS.items():
        if hasattr(_Base, name):
            setattr(ProcessGroup, name, _method(name, name))
            if operation.old_name:
                setattr(ProcessGroup, operation.old_name, _alias(name, operation.old_name))
        elif operation.old_name:
            setattr(ProcessGroup, operation.old_name, _method(name, operation.old_name))


_define_methods()
