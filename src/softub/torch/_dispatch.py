"""The operators of torch's dispatcher, and their way to the backend."""

import threading
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from softub.torch._backend import IS_NATIVE, Backend, passage
from softub.torch._work import held


class Operation(NamedTuple):
    # In the dispatcher's namespace c10d.
    operator: str
    # How many of the method's first arguments are tensors, or lists of them.
    tensors: int
    # How many it has in all, and the type of the last.
    arguments: int
    last: type
    # What ProcessGroup calls it before torch 2.13.
    old_name: str | None = None


_c10d = torch._C._distributed_c10d
_Key = torch._C.DispatchKey
_GATHER, _SCATTER = _c10d.AllgatherOptions, _c10d.ReduceScatterOptions

# By the name of Backend's method.
OPERATIONS = {
    "allreduce": Operation("allreduce_", 1, 2, _c10d.AllreduceOptions),
    "allreduce_coalesced": Operation("allreduce_coalesced_", 1, 2, _c10d.AllreduceCoalescedOptions),
    "reduce": Operation("reduce_", 1, 2, _c10d.ReduceOptions),
    "broadcast": Operation("broadcast_", 1, 2, _c10d.BroadcastOptions),
    "allgather": Operation("allgather_", 2, 3, _GATHER),
    "allgather_coalesced": Operation("allgather_coalesced_", 2, 3, _GATHER),
    "all_gather_single": Operation("_allgather_base_", 2, 3, _GATHER, "_allgather_base"),
    "all_gather_single_coalesced": Operation(
        "allgather_into_tensor_coalesced_", 2, 3, _GATHER, "allgather_into_tensor_coalesced"
    ),
    "gather": Operation("gather_", 2, 3, _c10d.GatherOptions),
    "scatter": Operation("scatter_", 2, 3, _c10d.ScatterOptions),
    "reduce_scatter": Operation("reduce_scatter_", 2, 3, _SCATTER),
    "reduce_scatter_single": Operation(
        "_reduce_scatter_base_", 2, 3, _SCATTER, "_reduce_scatter_base"
    ),
    "reduce_scatter_single_coalesced": Operation(
        "reduce_scatter_tensor_coalesced_", 2, 3, _SCATTER, "reduce_scatter_tensor_coalesced"
    ),
    "alltoall": Operation("alltoall_", 2, 3, _c10d.AllToAllOptions),
    "all_to_all_single": Operation("alltoall_base_", 2, 5, _c10d.AllToAllOptions, "alltoall_base"),
    "barrier": Operation("barrier", 0, 1, _c10d.BarrierOptions),
    "send": Operation("send", 1, 3, int),
    "recv": Operation("recv_", 1, 3, int),
    "recv_anysource": Operation("recv_any_source_", 1, 2, int),
}
_OPTIONS = {
    "reduce_op": "reduceOp",
    "root_rank": "rootRank",
    "root_tensor": "rootTensor",
    "async_op": "asyncOp",
    "timeout": "timeout",
}
_UNUSED = "sparse_indices", "device_ids"

_lock = threading.Lock()
_libraries: dict[str, torch.library.Library] = {}


def connect(*names: str) -> None:
    """Have the operators of these methods find Backend, where torch's own kernels cannot.

    Each then costs other groups a call of Python, so none is connected before it is needed.
    """
    if IS_NATIVE:
        return
    with _lock:
        for name in names:
            operator = OPERATIONS[name].operator
            if name not in _libraries:
                library = _libraries[name] = torch.library.Library("c10d", "IMPL")
                library.impl(operator, _kernel(name), "BackendSelect", with_keyset=True)


def _kernel(name: str) -> Any:
    """It runs just before the device's own, which only a redispatch calls without the GIL.

    With the GIL, gloo would deadlock: its threads take that while they hold its queue's lock.
    """
    operation = OPERATIONS[name]
    operator = getattr(torch.ops.c10d, operation.operator).default
    ours = (_Key.CPU, _Key.SparseCPU) if name == "allreduce" else (_Key.CPU,)
    parameters = operator._schema.arguments
    at = [each.name for each in parameters].index("process_group")
    returns_outputs = len(operator._schema.returns) == 2

    def kernel(keys: Any, *values: Any) -> Any:
        backend = getattr(dist.ProcessGroup.unbox(values[at]), "_ub", None)
        keys = keys.remove(_Key.BackendSelect)
        if backend is None or keys.highestPriorityTypeId() not in ours:
            return operator.redispatch(keys, *values)
        arguments, options = list(values[: operation.tensors]), {"timeout": -1}
        for index, parameter in enumerate(parameters[at + 1 :], at + 1):
            value = values[index] if index < len(values) else parameter.default_value
            if parameter.name in _OPTIONS:
                options[_OPTIONS[parameter.name]] = value
            elif parameter.name not in _UNUSED:
                arguments.append(value)
        if operation.last is not int:
            arguments.append(_options(options))
        work = held(getattr(Backend, name)(backend, *arguments)).boxed()
        return (values[0], work) if returns_outputs else work

    return kernel


def _options(values: dict[str, Any]) -> SimpleNamespace:
    options = SimpleNamespace(**values)
    options.timeout = timedelta(milliseconds=options.timeout)
    if "reduceOp" in values:
        options.reduceOp = _reduction(options.reduceOp)
    return options


def _reduction(boxed: Any) -> Any:
    """A boxed one never shows its factor, and in early versions of torch not even its kind."""
    kind = dist.ReduceOp.RedOpType(boxed.op()) if hasattr(boxed, "op") else None
    if kind is not None and kind != dist.ReduceOp.PREMUL_SUM:
        return kind
    if passage.works is None:
        raise NotImplementedError(
            f'torch {torch.__version__} hides this operator\'s reduction from the backend "ub"; '
            "call the function of torch.distributed instead, or use torch 2.14"
        )
    given = (getattr(each, "reduceOp", each) for each in passage.arguments)
    return next((each for each in given if isinstance(each, dist.ReduceOp)), dist.ReduceOp.SUM)
