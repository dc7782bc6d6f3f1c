"""Letters between parts, through etcd, so that they arrive whichever trunks are down.

Beside the store's keys are `parts/PART`, which lives as long as that part's lease, and
`mail/PART/ID`. A part's mailbox is the number of its lease, and its letters end with that lease.
With a fabric key every value is sealed, and a letter that is put back is not delivered again.
"""

import itertools
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from softub._base import InvalidSetting, KeyMismatch, LimitReached
from softub._coord import EtcdFolder, Lease, StoreError, text_of
from softub._core import Key
from softub.fabric._live import _wire
from softub.fabric._live._plan import Plan
from softub.fabric._live._wire import Message

# Below the most that etcd takes by default.
MAX_LETTER = 1 << 20
# Runs of other parts that a mailbox has heard from. Past that, the part takes a new one.
MAX_SENDERS = 1024
_LEASE_SECONDS = 4
# A watch that has been quiet this long is made again, in case its connection has died.
_QUIET = 10.0
_RESPITE = 0.2
# Threads send letters, so they may overtake each other, but not by this many.
_WINDOW = 4096


class _Delivered:
    """The numbers of one sender's letters."""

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


class Post(EtcdFolder):
    def __init__(self, plan: Plan, part: str, key: Key) -> None:
        super().__init__(plan.store, plan.shared_name, key=key)
        self._part = part
        self._digest = plan.digest
        self.mailbox = 0
        self._run = secrets.token_hex(8)
        self._numbers = itertools.count()
        # By the mailbox that they came to, and the run of the part that sent them.
        self._delivered: defaultdict[tuple[int, str], _Delivered] = defaultdict(_Delivered)

    def join(self) -> None:
        """Take the place of any earlier run of this part."""
        for part, text in self._entries().items():
            if self._entry(part, text).get("topology") != self._digest:
                raise InvalidSetting(
                    f"the part {part!r} of {self._name} runs another topology; give every part "
                    "the same file, or this fabric another name"
                )
        self._register()

    def renew(self) -> None:
        with self._reporting():
            alive = Lease(self.mailbox, self._client).refresh() > 0
        if not alive or len(self._delivered) > MAX_SENDERS:
            self._register()

    def leave(self) -> None:
        # If etcd does not hear this, the lease runs out by itself.
        if self.mailbox:
            with suppress(StoreError), self._reporting():
                Lease(self.mailbox, self._client).revoke()

    def others(self) -> dict[str, int]:
        found = {}
        for part, text in self._entries().items():
            with suppress(KeyMismatch):
                if (entry := self._entry(part, text)).get("topology") == self._digest:
                    found[part] = entry["mailbox"]
        return found

    def send(self, part: str, mailbox: int, letter: Message) -> None:
        stamp = {"to": mailbox, "serial": [self._run, next(self._numbers)]}
        text = self._sealed(f"mail/{part}", _wire.encode(letter | stamp).decode())
        if len(text) > MAX_LETTER:
            raise LimitReached(
                f"the answer has {len(text):,} bytes, and at most {MAX_LETTER:,} pass between "
                f"parts; ask on the host of the part {self._part!r}"
            )
        still_there = self._range(f"parts/{part}") | {
            "target": "LEASE",
            "result": "EQUAL",
            "lease": mailbox,
        }
        key = f"mail/{part}/{secrets.token_hex(8)}"
        self._transact([still_there], [self._put(key, text, lease=mailbox)])

    def listen(self, deliver: Callable[[Message], None]) -> None:
        """Deliver letters for ever. The watch says only that there may be some."""
        mail = self._under(f"mail/{self._part}")
        watch = {"create_request": mail | {"filters": ["NODELETE"]}}
        url = self._client.get_url("/watch")
        while True:
            with (
                suppress(StoreError),
                self._reporting(),
                self._client.session.post(url, json=watch, stream=True, timeout=_QUIET) as events,
            ):
                for _ in events.iter_content(None):
                    reply = self._transact([], [{"request_delete_range": mail | {"prev_kv": True}}])
                    items = reply["responses"][0]["response_delete_range"].get("prev_kvs", [])
                    for item in sorted(items, key=lambda item: int(item["mod_revision"])):
                        with suppress(InvalidSetting, KeyMismatch):
                            text = self._unsealed(f"mail/{self._part}", text_of(item))
                            if self._is_new(letter := _wire.decode(text)):
                                deliver(letter)
            time.sleep(_RESPITE)

    def _is_new(self, letter: Message) -> bool:
        match letter:
            case {"to": self.mailbox, "serial": [str(run), int(number)]}:
                return self._delivered[letter["to"], run].admit(number)
        return False

    def _register(self) -> None:
        # Not left to etcd, so that no letter to an earlier run can ever be for this one.
        mailbox = secrets.randbits(62) + 1
        with self._reporting():
            lease = {"TTL": _LEASE_SECONDS, "ID": mailbox}
            self._client.post(self._client.get_url("/lease/grant"), json=lease)
        entry = _wire.encode({"mailbox": mailbox, "topology": self._digest}).decode()
        entry = self._sealed(f"parts/{self._part}", entry)
        # Letters may come as soon as the entry is there.
        before, self.mailbox = self.mailbox, mailbox
        try:
            self._transact([], [self._put(f"parts/{self._part}", entry, lease=mailbox)])
        except StoreError:
            self.mailbox = before
            raise
        # No letter to an earlier mailbox is delivered, so none need be remembered.
        for sender in list(self._delivered):
            if sender[0] != mailbox:
                del self._delivered[sender]

    def _entries(self) -> dict[str, str]:
        stored = self._read_under("parts")
        return {part: text for part, text in stored.items() if part != self._part}

    def _entry(self, part: str, text: str) -> Message:
        return _wire.decode(self._unsealed(f"parts/{part}", text))
