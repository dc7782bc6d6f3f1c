"""The end of `softub perf` that lends memory or receives messages, and checks what arrived."""

import dataclasses

import softub
from softub._base import MAX_DEPTH
from softub._coord import Message, parent
from softub.cli._failure import Failure
from softub.cli._pattern import holds, pattern
from softub.cli._perftest._channel import Channel, field, invalid
from softub.cli._perftest._plan import Test

# Over twice what --all asks for.
_MAX_SIZES = 64
_ECHO_BUFFERS = 8
_MIN_RECEIVES = 512
# How soon a receiver notices that its client has gone.
_POLL_INTERVAL = 0.2


@dataclasses.dataclass(frozen=True)
class TestRequest:
    """What a client asks for, checked."""

    test: Test
    largest: int
    depth: int
    heap: bool
    ticket: str = dataclasses.field(repr=False)

    @classmethod
    def read(cls, hello: Message) -> "TestRequest":
        if (name := field(hello, "test", str)) not in Test.__members__:
            raise invalid("test")
        if (largest := field(hello, "largest", int)) not in Test(name).sizes:
            raise invalid("largest")
        if not 1 <= (depth := field(hello, "depth", int)) <= MAX_DEPTH:
            raise invalid("depth")
        return cls(
            Test(name), largest, depth, field(hello, "heap", bool), field(hello, "ticket", str)
        )


class _MemoryTarget:
    """The target of writes, reads and atomics. It makes no call while they run."""

    def __init__(self, device: softub.Device, request: TestRequest) -> None:
        self._operation = request.test.operation
        size = request.largest
        self._segment = device.register(bytearray(size)) if request.heap else device.alloc(size)
        self.ticket = self._segment.grant()

    def prepare(self, data: bytes) -> None:
        self._segment.buffer[: len(data)] = data if self._operation == "read" else bytes(len(data))

    def receive(self, channel: Channel) -> None:
        pass

    def verify(self, data: bytes, requests: int) -> str | None:
        memory = self._segment.buffer[: len(data)]
        if self._operation == "atomic":
            word = int.from_bytes(memory, "little")
            return None if word == requests else f"{requests:,} atomics counted to {word:,}"
        return None if holds(memory, data) else f"the target's {len(data):,} bytes are wrong"


class _Receiver:
    """The target of sends. In a latency test it sends each message back."""

    def __init__(self, device: softub.Device, request: TestRequest) -> None:
        if request.test.is_latency:
            self._echo_to: softub.RemoteJetty | None = device.import_jetty(request.ticket)
            buffers = [memoryview(bytearray(request.largest)) for _ in range(_ECHO_BUFFERS)]
        else:
            self._echo_to = None
            # One buffer, as for writes, so that both tests meet the same caches.
            receives = min(max(4 * request.depth, _MIN_RECEIVES), MAX_DEPTH)
            buffers = [memoryview(bytearray(request.largest))] * receives
        self._jetty = device.create_jetty(depth=len(buffers))
        for buffer in buffers:
            self._jetty.post_recv(buffer, wr_id=buffer)
        self.ticket = self._jetty.grant()
        self.prepare(b"")

    def prepare(self, data: bytes) -> None:
        self._messages = self._bytes = 0
        self._last = memoryview(b"")

    def receive(self, channel: Channel) -> None:
        """Receive until a message with an immediate marks the end."""
        jetty, echo_to, over = self._jetty, self._echo_to, False
        while not over:
            try:
                completions = jetty.wait(1, _POLL_INTERVAL)
            except softub.Timeout:
                channel.check()
                continue
            if echo_to is None:
                completions += jetty.poll()
            for completion in completions:
                if completion.error is not None:
                    raise completion.error
                buffer = completion.wr_id
                if completion.immediate is not None:
                    over = True
                elif echo_to is None or completion.operation == "recv":
                    self._messages += 1
                    self._bytes += completion.nbytes
                    self._last = buffer
                    if echo_to is not None:
                        # Its buffer becomes a receive again when the echo completes.
                        jetty.post_send(echo_to, buffer[: completion.nbytes], wr_id=buffer)
                        continue
                jetty.post_recv(buffer, wr_id=buffer)

    def verify(self, data: bytes, requests: int) -> str | None:
        if (self._messages, self._bytes) != (requests, requests * len(data)):
            return (
                f"{requests:,} messages of {len(data):,} bytes were sent, and {self._messages:,} "
                f"arrived, with {self._bytes:,} bytes in all"
            )
        return None if holds(self._last[: len(data)], data) else "the last message is wrong"


def serve(device: softub.Device, channel: Channel, request: TestRequest) -> list[int]:
    """Serve one client to its end. Returns the sizes that passed their check."""
    target = (_Receiver if request.test.operation == "send" else _MemoryTarget)(device, request)
    channel.send("welcome", ticket=str(target.ticket))
    checked: list[int] = []
    while (message := channel.receive("begin", "end"))["op"] == "begin":
        if len(checked) == _MAX_SIZES:
            raise Failure(f"{channel.peer} asked for more than {_MAX_SIZES} sizes")
        if not 1 <= (size := field(message, "size", int)) <= request.largest:
            raise invalid("size")
        data = pattern(field(message, "seed", int), size)
        target.prepare(data)
        channel.send("ready")
        target.receive(channel)
        channel.receive("finished")
        if problem := target.verify(data, field(channel.receive("check"), "requests", int)):
            raise Failure(f"the check failed: {problem}")
        channel.send("checked")
        checked.append(size)
    channel.send("counters", counters=device.counters())
    return checked


if __name__ == "__main__":
    with parent() as connection, softub.open() as device:
        channel = Channel(connection)
        serve(device, channel, TestRequest.read(channel.receive("hello")))
