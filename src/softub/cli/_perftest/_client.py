"""The end of `softub perf` that makes the requests and times them."""

import math
import secrets

import softub
from softub.cli._failure import Failure
from softub.cli._pattern import pattern
from softub.cli._perftest import _timing
from softub.cli._perftest._channel import Channel, field
from softub.cli._perftest._plan import Plan, Test
from softub.cli._perftest._timing import Figures
from softub.cli._perftest._workloads import CompareSwaps, Copies, FetchAdds, Sends, Workload

_WARM_UP_REQUESTS = 100
_WARM_UP_BYTES = 16 << 20


class Client:
    def __init__(self, device: softub.Device, channel: Channel, plan: Plan) -> None:
        self._device, self._channel, self._plan = device, channel, plan
        self._jetty = device.create_jetty(depth=plan.depth)
        channel.send(
            "hello",
            test=plan.test,
            largest=plan.sizes[-1],
            depth=plan.depth,
            heap=plan.heap,
            ticket=str(self._jetty.grant()),
        )
        ticket = field(channel.receive("welcome"), "ticket", str)
        connect = device.import_jetty if plan.test.operation == "send" else device.import_segment
        self.remote: softub.RemoteSegment | softub.RemoteJetty = connect(ticket)

    def measure(self, size: int) -> Figures:
        """Run one size, and check its bytes at both ends."""
        seed = secrets.randbits(32)
        self._channel.send("begin", size=size, seed=seed)
        data = pattern(seed, size)
        workload = self._workload(size)
        self._channel.receive("ready")

        warm_up = max(1, min(_WARM_UP_REQUESTS, _WARM_UP_BYTES // size))
        with self._channel.working():
            self._run(workload, size, warm_up, None)
            workload.arm(data)
            figures = self._run(
                workload, size, self._plan.iterations_for(size), self._plan.duration
            )
            if not workload.finish(data):
                raise Failure(f"the check failed: the {size:,} bytes that came back are wrong")
        self._channel.send("check", requests=warm_up + figures["iterations"])
        self._channel.receive("checked")
        return {"bytes": size, **figures}

    def finish(self) -> dict[str, int]:
        """Let the peer go, and return the counters of both devices, summed."""
        self._channel.send("end")
        theirs = field(self._channel.receive("counters"), "counters", dict)
        return {
            name: ours + (theirs[name] if type(theirs.get(name)) is int else 0)
            for name, ours in self._device.counters().items()
        }

    def _workload(self, size: int) -> Workload:
        if isinstance(self.remote, softub.RemoteJetty):
            # Longer than the timeout, so that the device's own error comes first.
            return Sends(self._jetty, self.remote, size, 2 * self._device.timeout)
        if self._plan.atomic is not None:
            atomics = CompareSwaps if self._plan.atomic == "cas" else FetchAdds
            return atomics(self._jetty, self.remote)
        return Copies(self._jetty, self.remote, size, reads=self._plan.test.operation == "read")

    def _run(self, workload: Workload, size: int, count: int, seconds: float | None) -> Figures:
        if not self._plan.test.is_latency:
            limits = (count, math.inf) if seconds is None else (math.inf, seconds)
            return _timing.bandwidth(workload.post, self._jetty, size, self._plan.depth, *limits)
        legs = 2 if self._plan.test is Test.send_lat else 1
        if seconds is None:
            return _timing.latency(workload.once, count, legs)
        return _timing.mean_latency(workload.once, seconds, legs)
