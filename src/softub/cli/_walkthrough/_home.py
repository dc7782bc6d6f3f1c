"""The demo's Home: it lends memory, and reports what it finds there."""

import math
import time

import softub
from softub._coord import Connection, Message, parent
from softub._core import LOOPBACK, Settings
from softub.cli._deadlines import DEVICE_TIMEOUT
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
    return Settings(
        path, address, False, "", DEVICE_TIMEOUT, fabric, node, name="", partition="", key=""
    ).open()


def _lend(users: Connection) -> None:
    config = users.receive()
    with open_device(config["path"], config["fabric"], config["node"]) as device:
        start = time.perf_counter()
        segment = device.alloc(LENT)
        first = segment.grant()
        second = segment.rotate(first)
        seconds = time.perf_counter() - start
        memory = segment.buffer
        users.send({"first": str(first), "second": str(second), "seconds": seconds})
        data = pattern(config["seed"], WRITTEN)

        def handle(request: Message) -> Message:
            if request["op"] == "inspect":
                return {
                    "data": holds(memory[:WRITTEN], data),
                    "counter": int.from_bytes(memory[COUNTER:NOTE], "little"),
                    "stored": holds(memory[STORED], data[8:MAPPED]),
                    "sum": int.from_bytes(memory[STORED.stop :], "little"),
                    "note": memory[NOTE : NOTE + 8].hex(),
                }
            start = time.perf_counter()
            if request["op"] == "rotate":
                segment.rotate(second)
            else:
                segment.close()
            return {"seconds": time.perf_counter() - start}

        while True:
            users.answer(handle, math.inf)


if __name__ == "__main__":
    with parent() as connection:
        _lend(connection)
