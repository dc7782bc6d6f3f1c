"""Metadata in etcd 3.4 or later."""

import base64
import json
import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import Any

from urllib3.exceptions import HTTPError

from softub._coord._metadata._etcd_client import Client
from softub._coord._metadata._interface import (
    RECEIPT_TTL,
    REVISION,
    Changes,
    Expected,
    StartsWith,
    StoreError,
    StoreSilent,
    Values,
    new_id,
)
from softub._coord._metadata._url import Url

# etcd allows 128 operations in a transaction, but counts only along each line of nested ones.
_FAN_OUT = 32
# Seconds. A watch that has been quiet this long is made again, in case its member hangs.
_WATCH_IDLE_TIMEOUT = 2.0
# The keys in one reply.
_PAGE = 8192
# The revisions between two compactions, and those that a compaction keeps.
_HISTORY = 10_000
# The ranges of keys that are not softub's. The last has no end.
_FOREIGN = ("\0", "/softub/"), ("/softub0", "softub-transfer/"), ("softub-transfer0", "\0")


class Etcd:
    """Reads are range requests, since a full etcd refuses even a transaction that only reads."""

    def __init__(self, url: Url, root: str, *, resident: bool) -> None:
        """If `resident`, the watch behind `changes` stays open between calls."""
        self._client = Client(url)
        self._resident = resident
        # That watch, and what it last gave.
        self._feed: tuple[Generator[Any, None, None], Changes] | None = None
        self._root = root
        # The lease of the receipts, and until when new ones may use it.
        self._receipts = 0, 0.0

    def get(self, key: str) -> str | None:
        return self._get(key)[0]

    def list(self, prefix: str = "") -> dict[str, str]:
        return {key[len(prefix) :]: text for key, text in self._list(prefix)[0].items()}

    def changes(self, since: Changes | None, beside: str) -> Changes:
        revision, position = self._get(REVISION)
        if since and revision == since.revision:
            return Changes(revision, {}, False, since.position)
        if since and position > since.position:
            # A watch that was left open may have broken, and a new one then takes its place.
            for _ in range(2 if self._feed else 1):
                if changes := self._follow(since, beside, revision, position):
                    return changes
        self._end_feed()
        texts, position = self._list("", beside)
        return Changes(texts.get(REVISION), texts, True, position)

    def transact(self, expected: Expected, changes: Values, lease: int = 0) -> bool:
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
        (is_first,) = _compares(receipt, None)
        compares = (each for k, text in expected.items() for each in _compares(self._key(k), text))
        refuse = {"compare": [is_first], "success": [_write(receipt, "refused", receipts)]}
        request = {
            "compare": [is_first, *compares],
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
                # As after etcd has lost its data. The outcome is unknown, and a new try will work.
                self._receipts = 0, 0.0
                raise StoreSilent(*error.args) from None
            raise
        if (revision := int(reply["header"]["revision"])) % _HISTORY == 0:
            self._compact(revision - _HISTORY)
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
        self._end_feed()
        self._client.close()

    def _get(self, key: str, at: int = 0) -> tuple[str | None, int]:
        """Its text, and the revision that wrote it. `at` is a past revision."""
        found = self._client.call("kv/range", self._key(key) | {"revision": at}).get("kvs")
        return (_text(found[0], "value"), int(found[0]["mod_revision"])) if found else (None, 0)

    def _list(self, *prefixes: str) -> tuple[dict[str, str], int]:
        """The keys under all of them at one revision, and that revision."""
        texts, at = {}, 0
        for prefix in prefixes:
            request: dict[str, Any] = self._range(prefix) | {"limit": _PAGE}
            while True:
                try:
                    reply = self._client.call("kv/range", request | {"revision": at})
                except StoreError as error:
                    if "has been compacted" not in str(error):
                        raise
                    return self._list(*prefixes)
                at = at or int(reply["header"]["revision"])
                for kv in reply.get("kvs", []):
                    texts[prefix + _text(kv, "key")[len(self._path(prefix)) :]] = _text(kv, "value")
                if not reply.get("more"):
                    break
                request["key"] = _encoded(_text(reply["kvs"][-1], "key") + "\0")
        return texts, at

    def _follow(
        self, since: Changes, beside: str, revision: str | None, position: int
    ) -> Changes | None:
        """The changes up to `position` or a little later, if a watch can give them."""
        if self._feed and self._feed[1].position != since.position:
            self._end_feed()
        batches = self._feed[0] if self._feed else self._batches(since, beside)
        self._feed, texts, has_arrived = None, dict[str, str | None](), False
        try:
            for events in batches:
                for event in events:
                    path, reached = _text(event["kv"], "key"), int(event["kv"]["mod_revision"])
                    text = None if event.get("type") == "DELETE" else _text(event["kv"], "value")
                    if path.startswith(self._root):
                        texts[path.removeprefix(self._root)] = text
                    elif path.startswith(self._path(beside)):
                        texts[path.removeprefix(self._root[:-1])] = text
                    # An etcd that was restored or made anew uses the same numbers again.
                    has_arrived |= (reached, texts.get(REVISION)) == (position, revision)
                if reached >= position:
                    break
            if not has_arrived:
                return None
            changes = Changes(texts[REVISION], texts, False, reached)
            self._feed = (batches, changes) if self._resident else None
            return changes
        finally:
            if self._feed is None:
                batches.close()

    def _batches(self, since: Changes, beside: str) -> Generator[Any, None, None]:
        """Lists of events, each with whole transactions. It ends if any would be missed."""
        try:
            if self._get(REVISION, since.position)[0] != since.revision:
                return
        except StoreSilent:
            raise
        except StoreError:  # compacted
            return
        # One range, since two would not be in order with each other.
        watched = self._range("") | self._key(beside) | {"start_revision": since.position + 1}
        stream = self._client.call("watch", {"create_request": watched}, _WATCH_IDLE_TIMEOUT)
        with closing(stream), suppress(HTTPError, ValueError):
            for line in stream:
                if not (result := json.loads(line).get("result")) or result.get("canceled"):
                    return
                if events := result.get("events"):
                    yield events

    def _end_feed(self) -> None:
        feed, self._feed = self._feed, None
        if feed:
            feed[0].close()

    def _compact(self, revision: int) -> None:
        """It drops the history of every key, so an etcd that others use is left to its owner."""
        with suppress(StoreError):
            for start, end in _FOREIGN:
                keys = {"key": _encoded(start), "range_end": _encoded(end), "count_only": True}
                if int(self._client.call("kv/range", keys).get("count", 0)):
                    return
            self._client.call("kv/compaction", {"revision": revision})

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
        return self._key(prefix) | {"range_end": _encoded(_after(self._path(prefix)))}


def _after(prefix: str) -> str:
    """The first text that comes after all that start with `prefix`."""
    return prefix[:-1] + chr(ord(prefix[-1]) + 1)


def _compares(key: dict[str, str], text: str | StartsWith | None) -> list[dict[str, Any]]:
    if text is None:
        return [{**key, "result": "EQUAL", "target": "CREATE", "create_revision": 0}]
    if isinstance(text, StartsWith):
        bounds = {"GREATER": text.start, "LESS": _after(text.start)}
    else:
        bounds = {"EQUAL": text}
    return [
        {**key, "result": result, "target": "VALUE", "value": _encoded(bound)}
        for result, bound in bounds.items()
    ]


def _write(key: dict[str, str], text: str | None, lease: int) -> dict[str, Any]:
    if text is None:
        return {"request_delete_range": key}
    return {"request_put": {**key, "value": _encoded(text), "lease": lease}}


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode(errors="surrogatepass")).decode()


def _text(item: dict[str, str], field: str) -> str:
    # etcd leaves an empty value out.
    return base64.b64decode(item.get(field, "")).decode(errors="replace")
