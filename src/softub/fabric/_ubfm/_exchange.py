"""The UBFM's requests in flight: matched by MSN, retried, and held to a window."""

from collections import Counter, deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from softub._management import Config, Scan, packets
from softub._topology import Topology

WINDOW = 32
TRIES = 5
# What a management packet may have to wait behind at each hop: a window of its kind.
_QUEUED_BITS = WINDOW * 8 * 1280

Message = Scan | Config
T = TypeVar("T")
# A job yields a batch of requests, and gets their responses, with None for each that had none.
Job = Generator[Sequence[Message], Sequence[Message | None], T]


def round_trip_bound(topology: Topology) -> int:
    """The picoseconds of a round trip by the longest way there could be."""
    switching = WINDOW * topology.settings.allocation_time
    hops = (k.delay + switching + int(_QUEUED_BITS * 10**12 / k.rate) for k in topology.links)
    return 2 * sum(sorted(hops)[-len(topology.nodes) :])


@dataclass
class _Outstanding:
    index: int
    request: Message
    packet: bytes
    due: int
    tries: int = 1


class Exchange:
    """Runs one batch at a time, in order. `timeout` is the first wait, which doubles."""

    def __init__(self, *, queue: int, timeout: int) -> None:
        self._queue = queue
        self._timeout = timeout
        self._msn = 0
        self._waiting: deque[tuple[int, Message]] = deque()
        self._outstanding: dict[int, _Outstanding] = {}
        # Set when a link has failed: a batch is then given up as soon as any answer is overdue.
        self.fail_fast = False
        self.responses: list[Message | None] = []
        self.counters = Counter(requests=0, retries=0, unanswered=0)

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._outstanding)

    @property
    def deadline(self) -> int | None:
        return min((entry.due for entry in self._outstanding.values()), default=None)

    def begin(self, requests: Sequence[Message]) -> None:
        self._waiting.extend(enumerate(requests))
        self.responses = [None] * len(requests)

    def receive(self, response: Message) -> None:
        entry = self._outstanding.get(response.msn)
        if entry and response.queue == self._queue and type(response) is type(entry.request):
            del self._outstanding[response.msn]
            self.responses[entry.index] = response

    def packets(self, now: int) -> list[bytes]:
        out = []
        for msn, entry in list(self._outstanding.items()):
            if entry.due > now:
                continue
            if self.fail_fast:
                self.counters["unanswered"] += len(self._outstanding)
                self._outstanding.clear()
                self._waiting.clear()
                return []
            if entry.tries == TRIES:
                self.counters["unanswered"] += 1
                del self._outstanding[msn]
                continue
            entry.due = now + (self._timeout << entry.tries)
            entry.tries += 1
            self.counters["retries"] += 1
            out.append(entry.packet)
        while self._waiting and len(self._outstanding) < WINDOW:
            index, request = self._waiting.popleft()
            self._msn = (self._msn + 1) & 0xFFFF
            packet = packets.encode(request._replace(queue=self._queue, msn=self._msn))
            self._outstanding[self._msn] = _Outstanding(index, request, packet, now + self._timeout)
            self.counters["requests"] += 1
            out.append(packet)
        return out
