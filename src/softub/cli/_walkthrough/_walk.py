"""The demo's users: the pooling walkthrough on one path, with a check after every step."""

import secrets
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import softub
from softub._coord import Child, Message
from softub.cli._deadlines import control_timeout
from softub.cli._failure import Failure
from softub.cli._pattern import pattern
from softub.cli._walkthrough import _home
from softub.cli._walkthrough._home import COUNTER, LENT, MAPPED, NOTE, STORED, WRITTEN, open_device

ADDS = 1000
# On a managed fabric.
ALICE, BOB, HOME = "host0", "host1", "host3"


@dataclass(frozen=True)
class Walk:
    """A walkthrough whose every check passed."""

    path: str
    home_pid: int
    seconds: dict[str, float]


def walk(path: str, fabric: str = "", while_open: Callable[[], object] = lambda: None) -> Walk:
    """On the flat fabric, unless one is named. `while_open` runs before the devices close."""
    with (
        # In a group of its own it never sees Ctrl-C, so only this process reports that.
        Child("the Home", _home.__name__, process_group=0) as home,
        open_device(path, fabric, ALICE) as alice,
        open_device(path, fabric, BOB) as bob,
    ):
        home.timeout = control_timeout(alice.timeout)
        seconds = dict(_steps(path, fabric, home, alice, bob))
        while_open()
        return Walk("fabric" if fabric else path, home.process.pid, seconds)


def _steps(
    path: str, fabric: str, home: Child, alice_device: softub.Device, bob_device: softub.Device
) -> Iterator[tuple[str, float]]:
    def expect(fact: bool, otherwise: str) -> None:
        if not fact:
            where = "across the switches" if fabric else f"on the {path} path"
            raise Failure(f"a check failed {where}: {otherwise}")

    def ask(request: str) -> Message:
        return home.call({"op": request})

    def note_at_home() -> bytes:
        return bytes.fromhex(ask("inspect")["note"])

    seed = secrets.randbits(32)
    data, back = pattern(seed, WRITTEN), bytearray(WRITTEN)
    lent = home.start({"path": path, "fabric": fabric, "node": HOME, "seed": seed})
    yield "lend", lent["seconds"]

    expect(not ask("inspect")["data"], "the Home had the data before it was written")
    start = time.perf_counter()
    alice = alice_device.import_segment(lent["second"])
    yield "import", time.perf_counter() - start
    bob = bob_device.import_segment(lent["first"])
    expect(alice.path == bob.path == path, "a connection took the other path")
    expect(alice.size == bob.size == LENT, "the tickets do not cover what was lent")

    yield "write", _timed(lambda: alice.write(data))
    expect(ask("inspect")["data"], "the Home's memory differs from what was written")

    yield "read", _timed(lambda: alice.read_into(back))
    expect(back == data, "what was read back differs from what was written")

    olds: list[int] = []
    times = [_timed(lambda: olds.append(alice.fetch_add(COUNTER, 1))) for _ in range(ADDS)]
    yield "fetch_add", statistics.median(times)
    expect(olds == list(range(ADDS)), "a fetch-add returned the wrong old value")
    expect(ask("inspect")["counter"] == ADDS, "the Home's counter is wrong")

    expect(not ask("inspect")["stored"], "the Home had the stores before they were made")
    with alice.map() as window:
        start = time.perf_counter()
        with window.own("read", 0, MAPPED), window.own("write", STORED.start, MAPPED):
            loaded = bytes(window.buffer[8:MAPPED])
            window.buffer[STORED] = loaded
        olds = [window.uncached.fetch_add(STORED.stop, seed) for _ in range(2)]
        yield "pointer", time.perf_counter() - start
        found = ask("inspect")
    expect(loaded == data[8:MAPPED], "what was loaded through the pointer differs")
    expect(found["stored"], "the Home's memory differs from what was stored")
    expect([*olds, found["sum"]] == [0, seed, 2 * seed], "an uncached add went wrong")

    bob.write(b"from Bob", NOTE)
    expect(note_at_home() == b"from Bob", "Bob's write did not arrive while he was let in")
    yield "rotate", ask("rotate")["seconds"]
    expect(_is_denied(bob), "Bob was let in after his TokenValue was replaced")
    expect(note_at_home() == b"from Bob", "Bob's refused write changed the Home's memory")
    alice.write(b"by Alice", NOTE)
    expect(note_at_home() == b"by Alice", "Alice's write did not arrive after the rotation")

    yield "unregister", ask("unregister")["seconds"]
    expect(_is_denied(alice), "Alice was let in after the segment was unregistered")
    expect(note_at_home() == b"by Alice", "Alice's refused write changed the Home's memory")


def _timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _is_denied(user: softub.RemoteSegment) -> bool:
    try:
        user.write(b"too late", NOTE)
    except softub.AccessDenied:
        return True
    return False
