"""The demo's Home: it lends memory, and reports what it finds there."""

import time

import softub
from softub._core import LOOPBACK, Settings
from softub.cli import _child
from softub.cli._channel import Channel
from softub.cli._pattern import holds, pattern

LENT = 64 << 20
WRITTEN = 40 << 20
# Two words just past the data.
COUNTER, NOTE = WRITTEN, WRITTEN + 8
# The last MiB, which is stored to through a pointer. Its last word is added to atomically.
MAPPED = 1 << 20
STORED = slice(LENT - MAPPED, LENT - 8)


def open_device(path: str, fabric: str, node: str) -> softub.Device:
    """`fabric` is empty for the flat one."""
    # Explicit, so that SOFTUB_* variables left in a shell cannot change what is shown.
    address, node = ("", node) if fabric else (LOOPBACK, "")
    return Settings(path, address, False, "", 5, fabric, node, name="", partition="", key="").open()


def _lend(channel: Channel) -> None:
    order = channel.receive("lend")
    with open_device(*(order.get(key, str) for key in ("path", "fabric", "node"))) as device:
        start = time.perf_counter()
        segment = device.alloc(LENT)
        first = segment.grant()
        second = segment.rotate(first)
        seconds = time.perf_counter() - start
        memory = segment.buffer
        channel.send("lent", first=str(first), second=str(second), seconds=seconds)
        data = pattern(order.get("seed", int), WRITTEN)

        while True:
            request = channel.receive("inspect", "rotate", "unregister")
            if request.kind == "inspect":
                channel.send(
                    "found",
                    data=holds(memory[:WRITTEN], data),
                    counter=int.from_bytes(memory[COUNTER:NOTE], "little"),
                    stored=holds(memory[STORED], data[8:MAPPED]),
                    sum=int.from_bytes(memory[STORED.stop :], "little"),
                    note=memory[NOTE : NOTE + 8].hex(),
                )
                continue
            start = time.perf_counter()
            if request.kind == "rotate":
                segment.rotate(second)
            else:
                segment.close()
            channel.send("done", seconds=time.perf_counter() - start)


if __name__ == "__main__":
    _child.serve(_lend)
