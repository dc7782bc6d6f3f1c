"""Where a UBFM keeps its state, and how one UBFM comes to lead.

Under /softub/NAME/ are `version`, `leader`, which lives as long as its lease, and `state/KEY`.
With a fabric key, the values of the last two are sealed.
"""

import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from softub._base import Error
from softub._coord import IN_MEMORY, LOCAL_FABRIC, StoreError, Url, keep_trying, wrong_format
from softub._core import Key

_FORMAT = 1
# Seconds. It is the shortest lease that etcd grants with its default election timeout.
_TTL = 2
_RENEW_INTERVAL = 0.4


class NotLeader(Error):
    """This fabric manager does not lead its fabric, so it may not change the stored state."""


class _Term(NamedTuple):
    holder: str
    lease: int
    # The value of `leader`. It names the lease, so no other term has it.
    stored: str


class Store:
    def __init__(
        self,
        url: Url = IN_MEMORY,
        fabric: str = LOCAL_FABRIC,
        key: Key | None = None,
        *,
        durable: bool = True,
    ) -> None:
        self.name = f"fabric {fabric} in {url.kind} at {url.shown}"
        self._root = f"/softub/{fabric}/"
        self.metadata = url.open(self._root, durable=durable)
        self._expires = url.kind != "SQLite"
        self._key = key or Key()
        self._term: _Term | None = None

    def lead(self, holder: str, timeout: float) -> bool:
        """Try for `timeout` seconds to become the one leader, known to others as `holder`."""
        return keep_trying(lambda: self._try_to_lead(holder), timeout, 0.02)

    def leader(self) -> str | None:
        stored = self.metadata.get("leader")
        return stored and self.unseal("leader", stored).rpartition(" ")[0]

    def load(self) -> dict[str, str]:
        self.check_format()
        stored = self.metadata.list("state/")
        return {key: self.unseal(f"state/{key}", text) for key, text in stored.items()}

    def put(self, changes: Mapping[str, str | None]) -> None:
        """Make all the changes or none; None deletes."""
        sealed = {f"state/{k}": v and self.seal(f"state/{k}", v) for k, v in changes.items()}
        if not (self._term and self.metadata.transact({"leader": self._term.stored}, sealed)):
            raise NotLeader(
                f"write to {self.name}: this UBFM does not lead the fabric, so nothing was "
                "written; stop it, or have it lead and load the state again"
            )

    def close(self) -> None:
        """Stop leading. The state stays, and `lead` may be called again."""
        self._resign()
        self.metadata.close()

    def check_format(self) -> bool:
        """Refuse a store of another format. False if it has none yet."""
        if (found := self.metadata.get("version")) not in (None, str(_FORMAT)):
            raise wrong_format(self.name, found, _FORMAT)
        return found is not None

    def seal(self, key: str, text: str) -> str:
        return self._key.seal(self._root + key, text)

    def unseal(self, key: str, text: str) -> str:
        return self._key.unseal(self._root + key, text, f"{key!r:.60} of {self.name}")

    def _try_to_lead(self, holder: str) -> bool:
        if (found := self.metadata.get("leader")) is not None:
            if self._term is None or self._term.stored != found:
                return False
            if self._term.holder == holder:
                return True
        self._resign()
        if not self.check_format():
            self.metadata.transact({"version": None}, {"version": str(_FORMAT)})
        lease = self.metadata.lease(_TTL)
        self._term = _Term(holder, lease, self.seal("leader", f"{holder} {lease:x}"))
        if self._expires:
            threading.Thread(target=self._renew, args=(self._term,), daemon=True).start()
        won = False
        try:
            won = self.metadata.transact({"leader": None}, {"leader": self._term.stored}, lease)
        finally:
            if not won:
                self._resign()
        return won

    def _renew(self, term: _Term) -> None:
        while self._term is term:
            time.sleep(_RENEW_INTERVAL)
            with suppress(StoreError):
                if self._term is term and not self.metadata.renew(term.lease):
                    return

    def _resign(self) -> None:
        term, self._term = self._term, None
        if term is not None:
            # If the store is unreachable, the lease expires by itself.
            with suppress(StoreError):
                self.metadata.revoke(term.lease)
