"""The other backends of a group such as "cpu:ub,cuda:nccl"."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from softub.torch._backend import NAME


def others(request: Mapping[str, Any]) -> dict[str, str]:
    """By device. `request` has the variables of torch's function that is making the group."""
    config = request.get("backend_config")
    wanted = config.get_device_backend_map() if config else {}
    for device, name in wanted.items():
        if name == NAME and device != "cpu":
            raise ValueError(
                f'the backend "{NAME}" takes host memory only, and was asked to serve {device}; '
                f'give each device its own, as in "cpu:{NAME},cuda:nccl"'
            )
    return {device: name for device, name in wanted.items() if name != NAME}


def add_others(group: dist.ProcessGroup, request: Mapping[str, Any]) -> None:
    """torch drops what it has made, and makes no more, once it is given a whole group."""
    wanted = others(request)
    if not wanted:
        return
    begun = request["pg"]
    makers = {device.type: begun for device in begun._device_types}
    if rest := {device: name for device, name in wanted.items() if device not in makers}:
        makers |= dict.fromkeys(rest, _unlisted_group(rest, request))
    group.bound_device_id = request["device_id"]
    for kind, name in wanted.items():
        device, backend_type = torch.device(kind), dist.Backend.backend_type_map[name]
        group._register_backend(device, backend_type, makers[kind]._get_backend(device))
        group._set_default_backend(backend_type)


def _unlisted_group(backends: dict[str, str], request: Mapping[str, Any]) -> dist.ProcessGroup:
    """It has the name and the keys in the store that torch would have given these backends."""
    passed_on = "group_size", "group_rank", "global_ranks_in_group", "store", "group_name"
    group, _ = c10d._new_process_group_helper(
        backend=",".join(f"{device}:{name}" for device, name in backends.items()),
        **{name: request[name] for name in (*passed_on, "backend_options", "timeout")},
    )
    world = c10d._world
    for table in (world.pg_map, world.pg_names, world.pg_backend_config, world.pg_to_tag):
        del table[group]
    world.pg_group_ranks.pop(group, None)
    for tagged in world.tags_to_pg.values():
        tagged[:] = [each for each in tagged if each is not group]
    c10d._unregister_process_group(request["group_name"])
    return group
