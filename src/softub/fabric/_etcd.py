"""A store in etcd 3.4 or later, for a fabric across hosts.

Under /softub/NAME/ are `version`, `leader`, which lives as long as its lease, and `state/KEY`.
"""

import base64
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from softub._errors import InvalidSetting
from softub.fabric._store import FORMAT, StoreError, keep_trying, not_leader, wrong_format

try:
    from etcd3gw.client import Etcd3Client
    from etcd3gw.exceptions import Etcd3Exception
    from etcd3gw.lease import Lease
except ImportError as error:
    raise StoreError("a store in etcd needs etcd3gw; pip install 'softub[etcd]'") from error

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


class EtcdStore:
    def __init__(self, url: str, fabric_name: str, *, patience: float = 3.0) -> None:
        """`patience` is the seconds that any one request waits for etcd."""
        if not re.fullmatch(r"[^/]+", fabric_name):
            raise InvalidSetting(f"a fabric's name must be text with no /, not {fabric_name!r}")
        self._client = _connect(url, patience)
        self._url = url
        self._name = f"fabric {fabric_name} in etcd at {url}"
        self._root = f"/softub/{fabric_name}/"
        self._term: _Term | None = None

    def lead(self, holder: str, timeout: float) -> bool:
        return keep_trying(lambda: self._try_to_lead(holder), timeout, 0.1)

    def leader(self) -> str | None:
        found = self._read(self._range("leader"))
        return _text(found[0]) if found else None

    def load(self) -> dict[str, str]:
        # "0" follows "/", so it ends the range.
        found = self._read(self._range("state/") | {"range_end": self._key("state0")})
        start = len(f"{self._root}state/")
        return {_text(item, "key")[start:]: _text(item) for item in found}

    def put(self, changes: Mapping[str, str | None]) -> None:
        if (term := self._term) is None:
            raise not_leader(self._name)
        operations = [
            {"request_delete_range": self._range(f"state/{key}")}
            if value is None
            else self._put(f"state/{key}", value)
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
            [self._put("leader", holder, lease=lease.id), {"request_txn": stamp}],
        )
        if not reply.get("succeeded"):
            return False
        self._term = _Term(holder, lease, int(reply["header"]["revision"]), threading.Event())
        threading.Thread(
            target=_renew, args=(self._url, self._term), name="softub-etcd-lease", daemon=True
        ).start()
        return True

    def _read(self, keys: dict[str, str]) -> list[dict[str, str]]:
        """What the range holds, if the store has our format."""
        reply = self._transact([], [{"request_range": r} for r in (self._range("version"), keys)])
        with self._reporting():
            version, found = (each["response_range"].get("kvs", []) for each in reply["responses"])
        if version and _text(version[0]) != str(FORMAT):
            raise wrong_format(self._name, _text(version[0]))
        return list(found)

    def _transact(self, conditions: list[Any], operations: list[Any]) -> dict[str, Any]:
        with self._reporting():
            return dict(self._client.transaction({"compare": conditions, "success": operations}))

    def _key(self, key: str) -> str:
        return _encoded(self._root + key)

    def _range(self, key: str) -> dict[str, str]:
        return {"key": self._key(key)}

    def _put(self, key: str, value: str, lease: int = 0) -> dict[str, Any]:
        return {"request_put": {"key": self._key(key), "value": _encoded(value), "lease": lease}}

    def _made_at(self, key: str, revision: int) -> dict[str, Any]:
        """A condition. Revision 0 means that there is no such key."""
        return self._range(key) | {
            "target": "CREATE",
            "result": "EQUAL",
            "create_revision": revision,
        }

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise StoreError(f"cannot use {self._name}: {_explain(error)}") from error


# The errors of requests are OSErrors. The last two come of replies that are not etcd's.
_FAILURES = (Etcd3Exception, OSError, KeyError, ValueError)


def _explain(error: Exception) -> str:
    detail = " ".join(str(getattr(error, "detail_text", None) or repr(error)).split())
    if "too large" in detail or "larger than max" in detail:
        return "the change is too large for one request; raise etcd's --max-request-bytes"
    for cause in ("Connection refused", "timed out", "No route to host", "Network is unreachable"):
        if cause in detail:
            detail = cause.lower()
    return f"{detail:.300}; check that etcd 3.4 or later serves clients at that URL"


def _connect(url: str, patience: float) -> Etcd3Client:
    try:
        parts = urlsplit(url if "//" in url else f"http://{url}")
        host, port = parts.hostname, parts.port
        plain = parts.scheme in ("http", "https") and not parts.path.strip("/") and "@" not in url
    except ValueError:
        host, plain = None, False
    if not (host and plain):
        raise InvalidSetting(
            "etcd's URL must be http://HOST:PORT or https://HOST:PORT, for one member and with "
            f"no user name, not {url.rpartition('@')[2]!r}"
        )
    return Etcd3Client(host, port or 2379, parts.scheme, timeout=patience, api_path="/v3/")


def _renew(url: str, term: _Term) -> None:
    # Its own connection and a short wait, so that neither a write nor a lost reply costs the lease.
    client = _connect(url, 2 * _RENEW_EVERY)
    with client.session:
        while not term.ended.wait(_RENEW_EVERY):
            with suppress(*_FAILURES):
                if Lease(term.lease.id, client).refresh() <= 0:
                    return


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _text(item: dict[str, str], field: str = "value") -> str:
    # etcd leaves an empty value out.
    return base64.b64decode(item.get(field, "")).decode(errors="replace")
