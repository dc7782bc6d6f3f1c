"""A store in etcd 3.4 or later, for a fabric across hosts.

Under /softub/NAME/ are `version`, `leader`, which lives as long as its lease, and `state/KEY`.
With a fabric key, the values of the last two are sealed.
"""

import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from softub._coord._etcd_folder import FAILURES, EtcdFolder, Lease, connect
from softub._coord._store import FORMAT, StoreError, keep_trying, not_leader
from softub._core import Key

# The shortest lease that etcd grants with its default election timeout.
_LEASE_SECONDS = 2
_RENEW_EVERY = 0.4
# etcd allows 128 operations in a transaction, but counts only along each line of nested ones.
_FAN_OUT = 32


class _Term(NamedTuple):
    holder: str
    lease: Lease
    # That at which the leader key was made. No other leader's key can have it.
    revision: int
    ended: threading.Event


class EtcdStore(EtcdFolder):
    def __init__(
        self, url: str, fabric_name: str, *, key: Key | None = None, patience: float = 3.0
    ) -> None:
        super().__init__(url, fabric_name, key=key, patience=patience)
        self._term: _Term | None = None

    def lead(self, holder: str, timeout: float) -> bool:
        return keep_trying(lambda: self._try_to_lead(holder), timeout, 0.1)

    def load(self) -> dict[str, str]:
        stored = self._read_under("state")
        return {key: self._unsealed(f"state/{key}", value) for key, value in stored.items()}

    def put(self, changes: Mapping[str, str | None]) -> None:
        if (term := self._term) is None:
            raise not_leader(self._name)
        operations = [
            {"request_delete_range": self._range(f"state/{key}")}
            if value is None
            else self._put(f"state/{key}", self._sealed(f"state/{key}", value))
            for key, value in changes.items()
        ]
        while len(operations) > _FAN_OUT:
            operations = [
                {"request_txn": {"success": operations[start : start + _FAN_OUT]}}
                for start in range(0, len(operations), _FAN_OUT)
            ]
        if not self._transact([self._made_at("leader", term.revision)], operations).get(
            "succeeded"
        ):
            raise not_leader(self._name)

    def close(self) -> None:
        self._resign()
        self._client.session.close()

    def _resign(self) -> None:
        term, self._term = self._term, None
        if term is not None:
            term.ended.set()
            # If etcd does not hear this, the lease runs out by itself.
            with suppress(StoreError), self._reporting():
                term.lease.revoke()

    def _try_to_lead(self, holder: str) -> bool:
        if found := self._read(self._range("leader")):
            term = self._term
            if term is None or term.revision != int(found[0]["create_revision"]):
                return False
            if term.holder == holder:
                return True
        self._resign()

        with self._reporting():
            lease = self._client.lease(_LEASE_SECONDS)
        stamp = {
            "compare": [self._made_at("version", 0)],
            "success": [self._put("version", str(FORMAT))],
        }
        reply = self._transact(
            [self._made_at("leader", 0)],
            [
                self._put("leader", self._sealed("leader", holder), lease=lease.id),
                {"request_txn": stamp},
            ],
        )
        if not reply.get("succeeded"):
            return False
        self._term = _Term(holder, lease, int(reply["header"]["revision"]), threading.Event())
        threading.Thread(
            target=_renew, args=(self._url, self._term), name="softub-etcd-lease", daemon=True
        ).start()
        return True


def _renew(url: str, term: _Term) -> None:
    # Its own connection and a short wait, so that neither a write nor a lost reply costs the lease.
    client = connect(url, 2 * _RENEW_EVERY)
    with client.session:
        while not term.ended.wait(_RENEW_EVERY):
            with suppress(*FAILURES):
                if Lease(term.lease.id, client).refresh() <= 0:
                    return
