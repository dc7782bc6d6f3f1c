"""A NIXL agent: NIXL's own on its UCX back end, or softub's."""

from collections.abc import Callable
from importlib import import_module

from benchmarks import timing
from benchmarks.ends import BaseEnd, Piece, Plan
from benchmarks.model import BenchmarkError


class End(BaseEnd):
    def __init__(self, plan: Plan, buffer: memoryview) -> None:
        super().__init__(plan, buffer)
        nixl = import_module("nixl_cu12" if plan.library == "nixl" else "nixl")
        # The initiator polls for itself, and a progress thread would only take its core.
        config = nixl.nixl_agent_config(enable_prog_thread=plan.is_target)
        self._agent, self._base = nixl.nixl_agent(plan.address, config), timing.address_of(buffer)
        parts = [(self._base + start, size, 0, "") for start, size in plan.registrations(buffer)]
        self._agent.register_memory(parts, "DRAM")

    def lend(self) -> str:
        return f"{self._agent.get_agent_metadata().hex()} {self._base}"

    def connect(self, contact: str, pieces: list[Piece]) -> Callable[[], object]:
        agent, (metadata, there) = self._agent, contact.split()
        target, far = agent.add_remote_agent(bytes.fromhex(metadata)), int(there)
        handle = agent.initialize_xfer(
            "READ" if self.plan.op == "read" else "WRITE",
            agent.get_xfer_descs([(self._base + p.local, p.length, 0) for p in pieces], "DRAM"),
            agent.get_xfer_descs([(far + p.remote, p.length, 0) for p in pieces], "DRAM"),
            target,
        )

        def transfer() -> None:
            state = agent.transfer(handle)
            while state == "PROC":
                state = agent.check_xfer_state(handle)
            if state != "DONE":
                raise BenchmarkError("a transfer by NIXL failed")

        return transfer
