"""Tasks as arrays: how each is cut up, and what it puts on the wire."""

from typing import NamedTuple, cast

import numpy as np

from softub._topology import ANSWER, DATA_HEADERS, on_link
from softub.sim._flow._arrays import Flags, Ints, Reals, fan_out
from softub.sim._model import FrameSizes
from softub.sim._scenario import Scenario

SEGMENT = 64 << 10
_WINDOW = 1 << 20
_FIRST_WINDOW_PACKETS = 32
_THREADS = 2
# The headers of the real encoding, before flits.
_ENCODED = FrameSizes(
    data=DATA_HEADERS, taack=ANSWER, tpack=40, memory_request=28, memory_response=16
)


class Streams(NamedTuple):
    """Bytes of a task that `width` of its channels, from number `lbf`, take as they have room."""

    task: Ints
    lbf: Ints
    width: Ints
    left: Reals
    begun: Reals


class Transfers:
    """By task. Data goes from `source` to `destination`, whichever is the initiator."""

    def __init__(self, scenario: Scenario, port_counts: Ints) -> None:
        tasks, model, settings = scenario.tasks, scenario.model, scenario.topology.settings
        self._model = model
        initiator = np.array([task.source for task in tasks], np.int64)
        target = np.array([task.destination for task in tasks], np.int64)
        ops = np.array([task.op for task in tasks], "U7")
        size = np.array([task.size for task in tasks], np.float64)
        pulls, memory = (ops == "read") | (ops == "load"), (ops == "store") | (ops == "load")

        self.source, self.destination = (
            np.where(pulls, target, initiator),
            np.where(pulls, initiator, target),
        )
        self.moves: Flags = (ops != "compute") & (initiator != target)
        self.memory: Flags = memory
        lanes = np.array([settings.lane_of(level) for level in range(16)]) // settings.layers
        self.level: Ints = lanes[np.array([task.priority for task in tasks], np.int64)]
        sprays = settings.balancing != "flow" if model.spray is None else model.spray
        self.sprays = np.where(memory, model.memory_spray, sprays)
        self.detours = np.where(memory, model.memory_detours, settings.paths == "all")

        self._group = np.array([task.channels for task in tasks], np.int64)
        groups = scenario.channels
        self._group_a = np.array([group.a for group in groups], np.int64)
        self._ends = np.array([end for g in groups for end in g.ports], np.int64).reshape(-1, 2)
        widths = np.array([len(group.ports) for group in groups], np.int64)
        self._first_end = np.cumsum(widths) - widths
        self.pinned: Flags = (self._group >= 0) & ~memory
        self.width = np.where(memory, 1, np.clip(port_counts[initiator], 1, settings.channels))
        self.width[self.pinned] = widths[self._group[self.pinned]]

        # An empty task still sends a packet.
        size = np.maximum(size, 1)
        holds = (ops == "write") & (self.width > 1) & model.last_byte_last
        # What is sent only once the rest has been acknowledged. It is cleared then.
        self.final: Reals = np.where(holds & (size > SEGMENT), (size - 1) % SEGMENT + 1, 0)
        self.body: Reals = size - self.final
        self._size_frames(size, pulls, settings.mtu)

    def cut(self, task: Ints, size: Reals, begun: Reals) -> Streams:
        """Channels take their first segments at once, so only a long task goes where room is."""
        width = self.width[task]
        segments = np.ceil(size / SEGMENT).astype(np.int64)
        pooled = segments > self._model.segments_held * width
        counts = np.where(pooled, 1, np.minimum(segments, width))
        rows, lbf = fan_out(counts)
        size, segments, counts = size[rows], segments[rows], counts[rows]
        dealt = (segments - lbf + counts - 1) // counts * float(SEGMENT)
        dealt -= (segments * SEGMENT - size) * ((segments - 1) % counts == lbf)
        return Streams(task[rows], lbf, np.where(pooled, width, 1)[rows], dealt, begun[rows])

    def port(self, task: Ints, lbf: Ints) -> Ints:
        """The port of each channel where the scenario names it, or else -1."""
        ports, pinned = np.full(len(task), -1), self.pinned[task]
        task, lbf = task[pinned], lbf[pinned] % self.width[task[pinned]]
        group = self._group[task]
        side = (self._group_a[group] != self.source[task]).astype(np.int64)
        ports[pinned] = self._ends[self._first_end[group] + lbf, side]
        return ports

    def _size_frames(self, size: Reals, pulls: Flags, mtu: int) -> None:
        model, memory = self._model, self.memory
        sizes = model.frame_sizes or _ENCODED
        request = np.where(pulls, model.load_size, model.store_size)
        payload = np.minimum(size, np.where(memory, request, mtu))
        header = np.where(pulls, sizes.memory_response, sizes.memory_request)
        header = np.where(memory, header, sizes.data)
        packets, rest = np.divmod(size, payload)
        self.packet = self._on_wire(payload + header)
        sent = packets * self.packet + (rest > 0) * self._on_wire(rest + header)

        asking = sizes.memory_request + (sizes.load_payload if model.frame_sizes else 0)
        answer = np.where(pulls, asking, sizes.memory_response)
        self.answer = self._on_wire(np.where(memory, answer, sizes.taack))
        packets += rest > 0
        # The frame that sets its pace. A lone one's gap and rounds are all in its latency.
        self.pacing: Reals = np.where(packets > 1, self.packet, np.inf)
        tpacks = np.ceil(packets / model.ack_every) * self._on_wire(np.array(sizes.tpack))
        returned = np.where(
            memory, packets * self.answer, np.ceil(size / SEGMENT) * self.answer + tpacks
        )

        # Bytes on the wire for a byte of payload, and bytes back for each of those.
        self.cost: Reals = sent / size
        self.acks: Reals = returned / sent
        # The payload that a channel may have in flight.
        outstanding = _THREADS * np.where(pulls, model.loads_outstanding, model.stores_outstanding)
        window = model.max_in_flight * mtu if model.max_in_flight else _WINDOW
        self.window = np.where(memory, payload * outstanding, window)
        # The first task between two nodes finds the windows of their channels small.
        first = np.unique(self.source << 32 | self.destination, return_index=True)[1]
        self.first_window = np.full(len(size), np.inf)
        if not model.max_in_flight:
            self.first_window[first[~memory[first]]] = _FIRST_WINDOW_PACKETS * mtu

    def _on_wire(self, size: Reals) -> Reals:
        # on_link is plain arithmetic, so it takes arrays too.
        return np.asarray(size if self._model.frame_sizes else on_link(cast(int, size)), np.float64)
