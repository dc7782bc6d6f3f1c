"""Messages between parts, through the store, so that they arrive whichever trunks are down.

Beside the UBFM's keys are `parts/PART`, which lives as long as that part's lease, and
`mail/PART/ID`. A part's address is the number of its lease, and its messages end with that lease.
With a fabric key every value is sealed, and a message that is replayed is not delivered again.
"""

import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from softub._base import InvalidSetting, KeyMismatch, LimitReached
from softub._coord import Message, StoreError, Url
from softub._core import Key
from softub.fabric._live._plan import Plan
from softub.fabric._live._protocol import FABRIC
from softub.fabric._ubfm._store import Store

# Below the most that etcd takes by default.
MAX_MESSAGE = 1 << 20
# Runs of other parts that an address has heard from. Past that, the part takes a new one.
MAX_SENDERS = 1024
# Seconds.
_TTL = 4
_RETRY_INTERVAL = 0.2
# Threads send messages, so they may overtake each other, but not by this many.
_WINDOW = 4096


class _ReplayWindow:
    """The numbers of one sender's messages that have been delivered."""

    def __init__(self) -> None:
        self._floor = -1
        self._above: set[int] = set()

    def admit(self, number: int) -> bool:
        if number <= self._floor or number in self._above:
            return False
        self._above.add(number)
        if len(self._above) > 2 * _WINDOW:
            self._floor = sorted(self._above)[_WINDOW]
            self._above = {each for each in self._above if each > self._floor}
        return True


class Mailbox:
    def __init__(self, plan: Plan, part: str, key: Key) -> None:
        self._store = Store(Url.parse(plan.store), plan.shared_name, key)
        self._metadata = self._store.metadata
        self._part = part
        self._digest = plan.digest
        self.address = 0
        self._run = secrets.token_hex(8)
        self._numbers = itertools.count()
        # By the address that they came to, and the run of the part that sent them.
        self._delivered: defaultdict[tuple[int, str], _ReplayWindow] = defaultdict(_ReplayWindow)

    def join(self) -> None:
        """Take the place of any earlier run of this part."""
        self._store.check_format()
        next(self._metadata.watch(f"mail/{self._part}/"))  # `listen` could not report a refusal
        for part, text in self._entries().items():
            if self._decode(f"parts/{part}", text).get("topology") != self._digest:
                raise InvalidSetting(
                    f"the part {part!r} of {self._store.name} runs another topology; give every "
                    "part the same file, or this fabric another name"
                )
        self._register()

    def renew(self) -> None:
        if not self._metadata.renew(self.address) or len(self._delivered) > MAX_SENDERS:
            self._register()

    def leave(self) -> None:
        # If the store is unreachable, the lease expires by itself.
        if self.address:
            with suppress(StoreError):
                self._metadata.revoke(self.address)

    def leader(self) -> str | None:
        return self._store.leader()

    def others(self) -> dict[str, int]:
        found = {}
        for part, text in self._entries().items():
            with suppress(KeyMismatch):
                if (entry := self._decode(f"parts/{part}", text)).get("topology") == self._digest:
                    found[part] = entry["mailbox"]
        return found

    def send(self, part: str, address: int, message: Message) -> None:
        number = next(self._numbers)
        text = self._encode(
            f"mail/{part}", message | {"to": address, "serial": [self._run, number]}
        )
        if len(text) > MAX_MESSAGE:
            raise LimitReached(
                f"the answer has {len(text):,} bytes, and at most {MAX_MESSAGE:,} pass between "
                f"parts; ask on the host of the part {self._part!r}"
            )
        self._metadata.transact({}, {f"mail/{part}/{self._run}-{number:016x}": text}, address)

    def listen(self, deliver: Callable[[Message], None]) -> None:
        """Deliver messages for ever."""
        folder = f"mail/{self._part}"
        while True:
            with suppress(StoreError):
                for _ in self._metadata.watch(f"{folder}/"):
                    waiting = self._metadata.list(f"{folder}/")
                    for _, text in sorted(waiting.items()):
                        with suppress(InvalidSetting, KeyMismatch):
                            if self._is_new(message := self._decode(folder, text)):
                                deliver(message)
                    if waiting:
                        self._metadata.transact({}, {f"{folder}/{key}": None for key in waiting})
            time.sleep(_RETRY_INTERVAL)

    def _is_new(self, message: Message) -> bool:
        match message:
            case {"to": self.address, "serial": [str(run), int(number)]}:
                return self._delivered[message["to"], run].admit(number)
        return False

    def _register(self) -> None:
        address, key = self._metadata.lease(_TTL), f"parts/{self._part}"
        entry = self._encode(key, {"mailbox": address, "topology": self._digest})
        # Messages may come as soon as the entry is there.
        before, self.address = self.address, address
        try:
            self._metadata.transact({}, {key: entry}, address)
        except StoreError:
            self.leave()
            self.address = before
            raise
        # No message to an earlier address is delivered, so none need be remembered.
        for sender in list(self._delivered):
            if sender[0] != address:
                del self._delivered[sender]
        if before:
            self._metadata.revoke(before)

    def _entries(self) -> dict[str, str]:
        stored = self._metadata.list("parts/")
        return {part: text for part, text in stored.items() if part != self._part}

    def _encode(self, key: str, message: Message) -> str:
        return self._store.seal(key, FABRIC.encode(message))

    def _decode(self, key: str, text: str) -> Message:
        return FABRIC.decode(self._store.unseal(key, text), "another part")
