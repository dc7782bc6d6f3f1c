"""A softub device: on the flat wire, or on this host's part of a managed fabric."""

from collections.abc import Callable
from functools import partial

import softub
from benchmarks.ends import BaseEnd, Piece, Plan, Sent


class End(BaseEnd):
    def __init__(self, plan: Plan, buffer: memoryview) -> None:
        super().__init__(plan, buffer)
        if plan.library == "softub":
            self._device = softub.open(address=plan.address)
        elif plan.is_target:
            self._join("target", "host3")

    def lend(self) -> str:
        self._segment = self._device.register(self.buffer)
        return str(self._segment.grant())

    def connect(self, contact: str, pieces: list[Piece]) -> Callable[[], object]:
        if self.plan.library == "fabric":
            self._join("initiator", "host0")  # Second, so that the same part always leads.
        remote, (piece,) = self._device.import_segment(contact), pieces
        call = remote.read_into if self.plan.op == "read" else remote.write
        return partial(call, self.buffer, piece.remote)

    def sent(self) -> Sent:
        counters = self._device.counters()
        return Sent(counters["packets_sent"], counters["retransmits"], counters["bytes_sent"])

    def _join(self, part: str, node: str) -> None:
        from softub.fabric import start

        folder = self.plan.folder
        self._fabric = start(f"{folder}/fabric.toml", part=part, etcd=f"{folder}/fabric.db")
        self._fabric.settle()
        self._device = self._fabric.open(node)
