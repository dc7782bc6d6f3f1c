"""Metadata in etcd 3.4 or later."""

import base64
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from urllib3.exceptions import HTTPError

from softub._coord._metadata._etcd_client import Client
from softub._coord._metadata._interface import RECEIPT_TTL, StoreError, Values, new_id
from softub._coord._metadata._url import Url

# etcd allows 128 operations in a transaction, but counts only along each line of nested ones.
_FAN_OUT = 32
# Seconds. A watch that has been quiet this long is made again, in case its member hangs.
_WATCH_IDLE_TIMEOUT = 2.0


class Etcd:
    """Reads are range requests, since a full etcd refuses even a transaction that only reads."""

    def __init__(self, url: Url, root: str) -> None:
        self._client = Client(url)
        self._root = root
        # The lease of the receipts, and until when new ones may use it.
        self._receipts = 0, 0.0

    def get(self, key: str) -> str | None:
        found = self._client.call("kv/range", self._key(key)).get("kvs")
        return _text(found[0], "value") if found else None

    def list(self, prefix: str = "") -> dict[str, str]:
        found = self._client.call("kv/range", self._range(prefix)).get("kvs", [])
        return {_text(kv, "key")[len(self._path(prefix)) :]: _text(kv, "value") for kv in found}

    def transact(self, expected: Values, changes: Values, lease: int = 0) -> bool:
        """The first try to arrive leaves a receipt with its outcome, which later ones only read.

        A try that outlives the receipt is refused, because the receipt's lease has ended.
        """
        if time.monotonic() >= self._receipts[1]:
            self._receipts = self.lease(RECEIPT_TTL), time.monotonic() + RECEIPT_TTL / 2
        receipts = self._receipts[0]
        receipt = self._key(f"#receipts/{new_id():x}")
        writes = [_write(self._key(key), text, lease) for key, text in changes.items()]
        while len(writes) > _FAN_OUT:
            groups = (writes[n : n + _FAN_OUT] for n in range(0, len(writes), _FAN_OUT))
            writes = [{"request_txn": {"success": group}} for group in groups]
        is_first = _equals(receipt, None)
        refuse = {"compare": [is_first], "success": [_write(receipt, "refused", receipts)]}
        request = {
            "compare": [is_first, *(_equals(self._key(k), text) for k, text in expected.items())],
            # Not nested, since etcd's quota sees only the outermost puts.
            "success": [*writes, _write(receipt, "applied", receipts)],
            "failure": [{"request_txn": refuse}, {"request_range": receipt}],
        }
        try:
            reply = self._client.call("kv/txn", request)
        except StoreError as error:
            if "lease not found" in str(error):
                if self.renew(receipts):
                    return False
                self._receipts = 0, 0.0
            raise
        if reply.get("succeeded"):
            return True
        return _text(reply["responses"][1]["response_range"]["kvs"][0], "value") == "applied"

    def lease(self, ttl: int) -> int:
        lease = new_id()
        self._repeatable("lease/grant", {"ID": lease, "TTL": ttl}, "lease already exists")
        return lease

    def renew(self, lease: int) -> bool:
        # A short timeout, so that a member that hangs does not cost the lease.
        return (
            int(self._client.call("lease/keepalive", {"ID": lease}, timeout=0.5).get("TTL", 0)) > 0
        )

    def revoke(self, lease: int) -> None:
        self._repeatable("kv/lease/revoke", {"ID": lease}, "lease not found")

    def watch(self, prefix: str) -> Iterator[None]:
        request = {"create_request": self._range(prefix) | {"filters": ["NODELETE"]}}
        while True:
            self.get(prefix)  # renews the token, since a watch does not say when that has expired
            events = self._client.call("watch", request, _WATCH_IDLE_TIMEOUT)
            with closing(events), suppress(HTTPError):
                yield from (None for _ in events.stream(None))

    def close(self) -> None:
        self._client.close()

    def _repeatable(self, path: str, request: dict[str, int], done_already: str) -> None:
        try:
            self._client.call(path, request)
        except StoreError as error:
            if done_already not in str(error):
                raise

    def _path(self, key: str) -> str:
        return self._root[:-1] + key if key.startswith("#") else self._root + key

    def _key(self, key: str) -> dict[str, str]:
        return {"key": _encoded(self._path(key))}

    def _range(self, prefix: str) -> dict[str, str]:
        start = self._path(prefix)
        return self._key(prefix) | {"range_end": _encoded(start[:-1] + chr(ord(start[-1]) + 1))}


def _equals(key: dict[str, str], text: str | None) -> dict[str, Any]:
    if text is None:
        return {**key, "result": "EQUAL", "target": "CREATE", "create_revision": 0}
    return {**key, "result": "EQUAL", "target": "VALUE", "value": _encoded(text)}


def _write(key: dict[str, str], text: str | None, lease: int) -> dict[str, Any]:
    if text is None:
        return {"request_delete_range": key}
    return {"request_put": {**key, "value": _encoded(text), "lease": lease}}


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode(errors="surrogatepass")).decode()


def _text(item: dict[str, str], field: str) -> str:
    # etcd leaves an empty value out.
    return base64.b64decode(item.get(field, "")).decode(errors="replace")
