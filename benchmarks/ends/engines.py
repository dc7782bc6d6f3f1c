"""Mooncake's transfer engine, or softub's."""

import os
from collections.abc import Callable

from benchmarks import cores, timing
from benchmarks.contenders.mooncake import open_engine
from benchmarks.ends import BaseEnd, Piece, Plan
from benchmarks.model import BenchmarkError


class End(BaseEnd):
    def __init__(self, plan: Plan, buffer: memoryview) -> None:
        super().__init__(plan, buffer)
        own = os.sched_getaffinity(0)
        if plan.library == "mooncake" and not plan.is_target:
            cores.pin(plan.far_cpu)  # Its caller spins, and would starve its I/O thread.
        self._engine = open_engine(plan.library, plan.address, buffer, plan.registrations(buffer))
        os.sched_setaffinity(0, own)

    def lend(self) -> str:
        port = self._engine.get_rpc_port()
        return f"{self.plan.address}:{port} {timing.address_of(self.buffer)}"

    def connect(self, contact: str, pieces: list[Piece]) -> Callable[[], object]:
        name, there = contact.split()
        near, far = timing.address_of(self.buffer), int(there)
        requests = [(near + local, far + remote, length) for local, remote, length in pieces]
        method = "transfer_sync_read" if self.plan.op == "read" else "transfer_sync_write"
        if len(requests) == 1:
            call, arguments = getattr(self._engine, method), requests[0]
        else:
            call = getattr(self._engine, f"batch_{method}")
            arguments = tuple(map(list, zip(*requests, strict=True)))

        def transfer() -> None:
            if call(name, *arguments) != 0:
                raise BenchmarkError(f"{call.__name__} failed")

        return transfer
