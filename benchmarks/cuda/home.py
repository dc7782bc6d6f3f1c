"""The far end: a process that lends tensors, and sleeps between the initiator's calls."""

import ctypes
from contextlib import ExitStack
from typing import Any

import torch

import softub
from benchmarks.cuda import calls, memory
from benchmarks.cuda.memory import Memory
from benchmarks.cuda.rows import PAGE
from softub.transfer import TransferEngine


class Home:
    def __init__(self, device: str, options: dict[str, Any]) -> None:
        memory.use(device)
        self._options = options
        self._stack = ExitStack()
        self._lent: list[Memory] = []

    def lend(self, size: int, device: str, paged: bool, allocated: bool) -> dict[str, Any]:
        """allocated: the memory is from `Device.alloc`, and otherwise from torch."""
        own = self._stack.enter_context(softub.open(**self._options))
        lent = Memory(size, device, paged=paged)
        if allocated:
            segment = own.alloc(size) if device == "cpu" else own.alloc(size, device=device)
            lent.parts = lent.tensors = [_words_of(segment.buffer).copy_(lent.tensors[0])]
            memory.synchronize()
            self._stack.enter_context(segment)
            self._stack.callback(lent.tensors.clear)  # closing waits for the tensor to be dropped
        else:
            segment = self._stack.enter_context(own.register(lent.tensors[0]))
        return self._keep(lent) | {"ticket": str(segment.grant()), "offsets": lent.offsets}

    def lend_by_engine(self, size: int, device: str) -> dict[str, Any]:
        lent = Memory(size, device, paged=True)
        engine = self._stack.enter_context(open_engine(lent))
        name = f"127.0.0.1:{engine.get_rpc_port()}"
        return self._keep(lent) | {"name": name, "addresses": lent.addresses}

    def lend_managed(self, size: int) -> dict[str, Any]:
        """Pages in an engine's managed buffer, which is host memory that peers map."""
        lent = Memory(size, "cpu", paged=True)
        offsets, (words,) = lent.offsets, lent.tensors
        engine = self._stack.enter_context(open_engine(lent))
        start = engine.allocate_managed_buffer(words.nbytes)
        managed = _words_of(memoryview((ctypes.c_char * words.nbytes).from_address(start)))
        lent.tensors = [managed.copy_(words)]
        lent.parts = [managed.view(torch.uint8)[at : at + PAGE] for at in offsets]
        name = f"127.0.0.1:{engine.get_rpc_port()}"
        return self._keep(lent) | {"name": name, "addresses": lent.addresses}

    def renew(self, number: int) -> None:
        self._lent[number].renew()

    def checksum(self, number: int) -> int:
        return self._lent[number].checksum()

    def end_row(self) -> None:
        try:
            self._stack.close()
        finally:
            self._lent.clear()

    def _keep(self, lent: Memory) -> dict[str, Any]:
        self._lent.append(lent)
        return {"number": len(self._lent) - 1}


def open_engine(registered: Memory) -> TransferEngine:
    engine, tensors = TransferEngine(), registered.tensors
    succeed(engine.initialize("127.0.0.1", "P2PHANDSHAKE", "ub", ""))
    starts, sizes = [each.data_ptr() for each in tensors], [each.nbytes for each in tensors]
    succeed(engine.batch_register_memory(starts, sizes))
    return engine


def succeed(code: int) -> None:
    if code:
        raise RuntimeError(f"the transfer engine returned {code}")


def _words_of(buffer: Any) -> torch.Tensor:
    if isinstance(buffer, memoryview):
        return torch.frombuffer(buffer, dtype=torch.int64)
    return buffer.tensor(torch.int64)


if __name__ == "__main__":
    calls.serve(Home, memory.is_usable)
