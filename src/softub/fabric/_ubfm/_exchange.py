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
class _Flight:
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
        self._flights: dict[int, _Flight] = {}
        # Set when a link has failed: a batch is then given up as soon as any answer is overdue.
        self.hurried = False
        self.responses: list[Message | None] = []
        self.counters = Counter(requests=0, retries=0, unanswered=0)

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._flights)

    @property
    def deadline(self) -> int | None:
        return min((flight.due for flight in self._flights.values()), default=None)

    def begin(self, requests: Sequence[Message]) -> None:
        self._waiting.extend(enumerate(requests))
        self.responses = [None] * len(requests)

    def receive(self, response: Message) -> None:
        flight = self._flights.get(response.msn)
        if flight and response.queue == self._queue and type(response) is type(flight.request):
            del self._flights[response.msn]
            self.responses[flight.index] = response

    def packets(self, now: int) -> list[bytes]:
        out = []
        for msn, flight in list(self._flights.items()):
            if flight.due > now:
                continue
            if self.hurried:
                self.counters["unanswered"] += len(self._flights)
                self._flights.clear()
                self._waiting.clear()
                return []
            if flight.tries == TRIES:
                self.counters["unanswered"] += 1
                del self._flights[msn]
                continue
            flight.due = now + (self._timeout << flight.tries)
            flight.tries += 1
            self.counters["retries"] += 1
            out.append(flight.packet)
        while self._waiting and len(self._flights) < WINDOW:
            index, request = self._waiting.popleft()
            self._msn = (self._msn + 1) & 0xFFFF
            packet = packets.encode(request._replace(queue=self._queue, msn=self._msn))
            self._flights[self._msn] = _Flight(index, request, packet, now + self._timeout)
            self.counters["requests"] += 1
            out.append(packet)
        return out
