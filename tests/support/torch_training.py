"""A small model, and its training. As a script, it is what torchrun starts."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import softub.torch


def make_model(seed=0):
    torch.manual_seed(seed)
    layers = (
        nn.Linear(13, 301),
        nn.BatchNorm1d(301),
        nn.Tanh(),
        nn.Linear(301, 67),
        nn.Linear(67, 1),
    )
    return nn.Sequential(*layers)


def train(model, steps=6, optimizer=None):
    """The loss of each step, on data that differs by rank."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    inputs = torch.randn(32, 13, generator=torch.Generator().manual_seed(dist.get_rank()))
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train_ddp(group=None, **options):
    # Each rank starts from other weights, and DDP must broadcast rank 0's.
    model = make_model(seed=dist.get_rank())
    return train(DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.01, **options))


def main(folder, *paths):
    report = {}
    for path in ("gloo", *paths):
        os.environ["SOFTUB_PATH"] = path
        # The same keys each time, in a store that torchrun keeps.
        dist.init_process_group("gloo" if path == "gloo" else "ub")
        report[path] = {"losses": train_ddp()}
        for device in softub.torch._devices._open.values():
            report[path] |= {"address": device.address, **device.counters()}
        dist.destroy_process_group()
    Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
