"""The two places where DDP's C++ cannot use a work or a future that is written in Python."""

from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from softub.torch._work import held


def adapt(ours: type[dist.ProcessGroup]) -> None:
    """Nothing changes for a model whose group is not one of `ours`."""
    keep_work = dist.Reducer._set_forward_pass_work_handle
    register_builtin = DistributedDataParallel._register_builtin_comm_hook

    def keep_held(reducer: dist.Reducer, work: dist.Work, use_static_world_size: bool) -> None:
        # In `join`, DDP hands the work over and drops it.
        keep_work(reducer, held(work), use_static_world_size)

    def register_hook(model: DistributedDataParallel, comm_hook_type: Any) -> None:
        compresses = comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS
        if compresses and isinstance(model.process_group, ours):
            # That hook cannot read a list of Python's. torch has the same one in Python.
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

            model.register_comm_hook(model.process_group, default_hooks.fp16_compress_hook)
        else:
            register_builtin(model, comm_hook_type)

    dist.Reducer._set_forward_pass_work_handle = keep_held
    DistributedDataParallel._register_builtin_comm_hook = register_hook
