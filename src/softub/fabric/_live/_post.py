"""Letters between parts, through etcd, so that they arrive whichever trunks are down.

Beside the store's keys are `parts/PART`, which lives as long as that part's lease, and
`mail/PART/ID`. A part's mailbox is the number of its lease, and its letters end with that lease.
"""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from softub._errors import InvalidSetting, LimitReached
from softub.fabric._etcd_folder import EtcdFolder, Lease, text_of
from softub.fabric._live import _wire
from softub.fabric._live._plan import Plan
from softub.fabric._live._wire import Message
from softub.fabric._store import StoreError

# Below the most that etcd takes by default.
MAX_LETTER = 1 << 20
_LEASE_SECONDS = 4
# A watch that has been quiet this long is made again, in case its connection has died.
_QUIET = 10.0
_RESPITE = 0.2


class Post(EtcdFolder):
    def __init__(self, plan: Plan, part: str) -> None:
        super().__init__(plan.store, plan.shared_name)
        self._part = part
        self._digest = plan.digest
        self.mailbox = 0

    def join(self) -> None:
        """Take the place of any earlier run of this part."""
        for part, entry in self._entries().items():
            if entry.get("topology") != self._digest:
                raise InvalidSetting(
                    f"the part {part!r} of {self._name} runs another topology; give every part "
                    "the same file, or this fabric another name"
                )
        self._register()

    def renew(self) -> None:
        with self._reporting():
            alive = Lease(self.mailbox, self._client).refresh() > 0
        if not alive:
            self._register()

    def leave(self) -> None:
        # If etcd does not hear this, the lease runs out by itself.
        if self.mailbox:
            with suppress(StoreError), self._reporting():
                Lease(self.mailbox, self._client).revoke()

    def others(self) -> dict[str, int]:
        return {
            part: entry["mailbox"]
            for part, entry in self._entries().items()
            if entry.get("topology") == self._digest
        }

    def send(self, part: str, mailbox: int, letter: Message) -> None:
        text = _wire.encode(letter | {"to": mailbox}).decode()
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
                        with suppress(InvalidSetting):
                            letter = _wire.decode(text_of(item))
                            if letter.get("to") == self.mailbox:
                                deliver(letter)
            time.sleep(_RESPITE)

    def _register(self) -> None:
        with self._reporting():
            mailbox = self._client.lease(_LEASE_SECONDS).id
        entry = _wire.encode({"mailbox": mailbox, "topology": self._digest}).decode()
        # Letters may come as soon as the entry is there.
        before, self.mailbox = self.mailbox, mailbox
        try:
            self._transact([], [self._put(f"parts/{self._part}", entry, lease=mailbox)])
        except StoreError:
            self.mailbox = before
            raise

    def _entries(self) -> dict[str, Message]:
        return {
            part: _wire.decode(text)
            for part, text in self._read_under("parts").items()
            if part != self._part
        }
