"""A Ray Direct Transport. Importing this registers the tensor transport "softub".

The actor that returns tensors registers them, Ray carries their tickets, and each receiver reads.
"""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from ray.experimental import (
    CommunicatorMetadata,
    TensorTransportManager,
    TensorTransportMetadata,
    register_tensor_transport,
)
from ray.experimental.rdt.tensor_transport_manager import FetchRequest

import softub

__all__: list[str] = []

_NAME = "SOFTUB"
_READS_IN_FLIGHT = 1024
_RAYS_TIMEOUT = int(os.environ.get("RAY_rdt_fetch_fail_timeout_milliseconds", 60_000)) / 1000  # noqa: SIM112
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class _Offer(TensorTransportMetadata):
    """For each tensor, its kind of device, and a ticket unless it is empty."""

    devices: list[str] = field(default_factory=list)
    tickets: list[softub.Ticket | None] = field(default_factory=list)


@dataclass
class _Fetch(FetchRequest):
    tickets: list[softub.Ticket | None]


class _Transport(TensorTransportManager):
    """Ray makes one in each process, and calls it from several threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._opened: softub.Device | None = None
        self._offers: dict[str, tuple[_Offer, ExitStack]] = {}

    def tensor_transport_backend(self) -> str:
        return _NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        """Otherwise Ray would kill both actors of a transfer that is late."""
        return True

    def abort_transport(self, obj_id: str, communicator_metadata: Any) -> None:
        """Ray aborts a live receiver only at its timeout, where the reads end by themselves."""

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> Any:
        return CommunicatorMetadata()

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> _Offer:
        # A task that is retried asks again, and the first tickets may be in use.
        if known := self._offers.get(obj_id):
            return known[0]
        offer = _Offer([])
        with ExitStack() as segments:
            for tensor in rdt_object:
                data, ticket = _in_order(tensor), None
                if data.numel():
                    ticket = segments.enter_context(self._device().register(data, "r")).grant()
                offer.tensor_meta.append((tensor.shape, tensor.dtype))
                offer.devices.append(tensor.device.type)
                offer.tickets.append(ticket)
            offer.tensor_device = next(iter(offer.devices), None)
            self._offers[obj_id] = offer, segments.pop_all()
        return offer

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Any, tensors: Any) -> None:
        if known := self._offers.pop(obj_id, None):
            known[1].close()

    def send_multiple_tensors(self, *arguments: Any) -> None:
        raise softub.Unsupported("this transport is one-sided: only a receiver moves tensors")

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Offer,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        return self.wait_fetch_complete(
            self.fetch_multiple_tensors(obj_id, tensor_transport_metadata, None, target_buffers)
        )

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Offer,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> _Fetch:
        """Nothing moves yet, since Ray gives the caller's timeout only to the wait."""
        offer = tensor_transport_metadata
        tensors = target_buffers or [
            torch.empty(shape, dtype=dtype, device=device)
            for (shape, dtype), device in zip(offer.tensor_meta, offer.devices, strict=True)
        ]
        return _Fetch(obj_id, tensors, offer.tickets)

    def wait_fetch_complete(self, fetch_request: _Fetch, timeout: float = -1) -> list[Any]:
        deadline = time.monotonic() + (_RAYS_TIMEOUT if timeout < 0 else timeout)
        tensors: list[Any] = fetch_request.tensors
        pairs = zip(fetch_request.tickets, tensors, strict=True)
        reads = [(ticket, tensor) for ticket, tensor in pairs if ticket]
        for start in range(0, len(reads), _READS_IN_FLIGHT):
            _read(self._device(), reads[start : start + _READS_IN_FLIGHT], deadline)
        return tensors

    def _device(self) -> softub.Device:
        """It opens late, since a driver that only passes references on needs none."""
        with self._lock:
            self._opened = self._opened or softub.open()
            return self._opened


def _in_order(tensor: Any) -> Any:
    """The tensor's values in C order: its own memory if they already are."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(
            'the tensor transport "softub" moves dense tensors only; return a sparse, nested or '
            "quantized one from a method that names no transport"
        )
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.is_contiguous():
        return tensor
    # torch cannot copy some dtypes, such as uint4, as they are.
    return tensor.view(_INTEGERS.get(tensor.itemsize, tensor.dtype)).contiguous()


def _read(
    device: softub.Device, reads: Sequence[tuple[softub.Ticket, Any]], deadline: float
) -> None:
    """Once this returns or raises, nothing more lands in the tensors."""

    def left() -> float:
        return max(deadline - time.monotonic(), 0.001)

    with ExitStack() as imports, device.create_jetty(depth=len(reads)) as jetty:
        for ticket, tensor in reads:
            remote = imports.enter_context(device.import_segment(ticket, timeout=left()))
            jetty.post_read(remote, tensor, order="no")
        for done in jetty.wait(len(reads), left()):
            if done.error:
                raise done.error


register_tensor_transport(_NAME, ["cpu", "cuda"], _Transport, torch.Tensor)
