"""A fabric's keys in etcd, which are under /softub/NAME/, and errors that say what went wrong."""

import base64
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from softub._base import InvalidSetting
from softub._coord._store import FORMAT, StoreError, wrong_format
from softub._core import Key

try:
    from etcd3gw.client import Etcd3Client
    from etcd3gw.exceptions import Etcd3Exception
    from etcd3gw.lease import Lease as Lease
except ImportError as error:
    raise StoreError("a store in etcd needs etcd3gw; pip install 'softub[etcd]'") from error


class EtcdFolder:
    def __init__(
        self, url: str, fabric_name: str, *, key: Key | None = None, patience: float = 3.0
    ) -> None:
        """`patience` is the seconds that any one request waits for etcd."""
        if not re.fullmatch(r"[^/]+", fabric_name):
            raise InvalidSetting(f"a fabric's name must be text with no /, not {fabric_name!r}")
        self._client = connect(url, patience)
        self._url = url
        self._fabric_key = key or Key()
        self._name = f"fabric {fabric_name} in etcd at {url}"
        self._root = f"/softub/{fabric_name}/"

    def leader(self) -> str | None:
        found = self._read(self._range("leader"))
        return self._unsealed("leader", text_of(found[0])) if found else None

    def _sealed(self, key: str, value: str) -> str:
        return self._fabric_key.seal(self._root + key, value)

    def _unsealed(self, key: str, value: str) -> str:
        return self._fabric_key.unseal(self._root + key, value, f"{key!r:.60} of {self._name}")

    def _read_under(self, folder: str) -> dict[str, str]:
        start = len(f"{self._root}{folder}/")
        found = self._read(self._under(folder))
        return {text_of(item, "key")[start:]: text_of(item) for item in found}

    def _read(self, keys: dict[str, str]) -> list[dict[str, str]]:
        """What the range holds, if the store has our format."""
        reply = self._transact([], [{"request_range": r} for r in (self._range("version"), keys)])
        with self._reporting():
            version, found = (each["response_range"].get("kvs", []) for each in reply["responses"])
        if version and text_of(version[0]) != str(FORMAT):
            raise wrong_format(self._name, text_of(version[0]))
        return list(found)

    def _transact(self, conditions: list[Any], operations: list[Any]) -> dict[str, Any]:
        with self._reporting():
            return dict(self._client.transaction({"compare": conditions, "success": operations}))

    def _key(self, key: str) -> str:
        return _encoded(self._root + key)

    def _range(self, key: str) -> dict[str, str]:
        return {"key": self._key(key)}

    def _under(self, folder: str) -> dict[str, str]:
        # "0" follows "/", so it ends the range.
        return self._range(f"{folder}/") | {"range_end": self._key(f"{folder}0")}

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
        except FAILURES as error:
            raise StoreError(f"cannot use {self._name}: {_explain(error)}") from error


# The errors of requests are OSErrors. The last two come of replies that are not etcd's.
FAILURES = (Etcd3Exception, OSError, KeyError, ValueError)


def _explain(error: Exception) -> str:
    detail = " ".join(str(getattr(error, "detail_text", None) or repr(error)).split())
    if "too large" in detail or "larger than max" in detail:
        return "the change is too large for one request; raise etcd's --max-request-bytes"
    for cause in ("Connection refused", "timed out", "No route to host", "Network is unreachable"):
        if cause in detail:
            detail = cause.lower()
    return f"{detail:.300}; check that etcd 3.4 or later serves clients at that URL"


def connect(url: str, patience: float) -> Etcd3Client:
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


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def text_of(item: dict[str, str], field: str = "value") -> str:
    # etcd leaves an empty value out.
    return base64.b64decode(item.get(field, "")).decode(errors="replace")
