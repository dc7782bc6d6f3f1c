"""Devices, as in "cpu" or "cuda:0", and the two kinds of memory that they have."""

import os
import re

from softub._core import HOST, accelerator_number

# The other kind is HOST. A region is all of one kind, and stays so.
GPU = "cuda"


def checked_device(device: object) -> str:
    """Its name. It may be a torch.device, and "cuda" is this process's current GPU."""
    return HOST if (number := accelerator_number(device)) is None else f"{GPU}:{number}"


def kind_of(device: str) -> str:
    return device.partition(":")[0]


def on_host(device: str) -> str:
    """The name that all processes on this host have for what this one knows as `device`.

    It has the GPU's entry in CUDA_VISIBLE_DEVICES: a number, or the start of a UUID.
    """
    if not (ordinal := device.partition(":")[2]):
        return device
    visible = dict(enumerate(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    entry = re.sub(r"GPU|MIG|\W", "", visible.get(int(ordinal), ""), flags=re.ASCII)
    return f"{GPU}:{entry[:8] or ordinal}"
