"""Where the bytes of each block are in vLLM's paged KV memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from vllm.v1.kv_cache_interface import group_kernel_blocks

from softub import Unsupported
from softub.store import Addresses


class Pages:
    """A block is one object, whose parts are its contiguous runs in each layer."""

    def __init__(self, tensors: dict[str, torch.Tensor], cache: Any) -> None:
        (group,) = cache.kv_cache_groups
        specs = getattr(group.kv_cache_spec, "kv_cache_specs", {})
        self.layout: list[object] = []
        self._layers = []
        parts: list[list[int]] = []
        for name in group.layer_names:
            layer = group_kernel_blocks(tensors[name], cache.num_blocks)
            order = sorted(range(1, layer.dim()), key=layer.stride, reverse=True)
            offsets, size = _runs(layer, order)
            page = specs.get(name, group.kv_cache_spec).page_size_bytes
            if len(offsets) == 1:
                size = page  # Its padding may hold scales.
            stride = layer.stride(0) * layer.element_size()
            if len(offsets) * size != page or size > stride:
                raise Unsupported(f"SoftubConnector does not support the KV layout of {name}")
            for start in (layer.data_ptr() + offset for offset in offsets):
                if parts and parts[-1][0] + parts[-1][2] == start and parts[-1][1] == stride:
                    parts[-1][2] += size
                else:
                    parts.append([start, stride, size])
            self._layers.append(layer)
            self.layout.append([name, str(layer.dtype), list(layer.shape[1:]), order, page])
        self._starts, self._strides, self._sizes = np.array(parts, np.int64).T

    def addresses(self, blocks: list[int]) -> Addresses:
        starts = self._starts + np.array(blocks, np.int64)[:, None] * self._strides
        return Addresses(starts, np.tile(self._sizes, (len(blocks), 1)))

    def zero(self, blocks: list[int]) -> None:
        for layer in self._layers:
            layer.view(torch.uint8)[blocks] = 0

    def fence(self) -> Callable[[], object]:
        """A function with which any thread waits for the kernels launched so far."""
        device = self._layers[0].device
        if device.type == "cpu":
            return lambda: None
        event = torch.Event(device)
        event.record()
        wait: Callable[[], object] = event.synchronize
        return wait


def _runs(layer: torch.Tensor, order: list[int]) -> tuple[list[int], int]:
    """The offsets of a block's contiguous runs, and the size of each."""
    offsets, size = [0], layer.element_size()
    for axis in reversed(order):
        count, stride = layer.shape[axis], layer.stride(axis) * layer.element_size()
        if len(offsets) == 1 and stride == size:
            size *= count
        else:
            offsets = [index * stride + offset for index in range(count) for offset in offsets]
    return offsets, size
