"""The ranks of a torch.distributed job all-reduce and broadcast."""

import torch
import torch.distributed as dist

import softub.torch  # noqa: F401

from . import collectives
from .collectives import CASES, SIZE, check

__all__ = ["CASES", "DEADLINES", "ROLES", "VARIANTS", "check"]

VARIANTS = {}
# A job that has lost a rank is over.
DEADLINES = ()


def perform(call, data):
    tensor = torch.from_numpy(data.view("i8"))
    if call == "broadcast":
        dist.broadcast(tensor, 0)
    else:
        dist.all_reduce(tensor)
    return data


def rank(worker):
    store = f"file://{worker.folder}/store"
    dist.init_process_group("ub", store, rank=collectives.rank_of(worker), world_size=SIZE)
    turn = collectives.take_part(worker, "world", perform, ("all_reduce", "broadcast"))
    worker.repeat(lambda _: turn())


ROLES = dict.fromkeys(collectives.ROLES, rank)
