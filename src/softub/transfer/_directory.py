"""From an engine's name to where it listens. Tickets never go to a metadata server."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

from softub._base import InvalidSetting
from softub.transfer import _handshake
from softub.transfer._errors import DirectoryFailed, Gone
from softub.transfer._handshake import Location

if TYPE_CHECKING:
    from etcd3gw.client import Etcd3Client

P2P = "P2PHANDSHAKE"
_PATIENCE = 3.0

_T = TypeVar("_T")


def locate_directly(name: str) -> Location:
    match = re.fullmatch(r"([\w.-]{1,253}):([0-9]{1,5})", name, re.ASCII)
    if match is None or not 0 < int(match[2]) < 1 << 16:
        raise Gone(f"with {P2P}, a peer's name is HOST:PORT, where PORT is its get_rpc_port()")
    return match[1], int(match[2])


class _Etcd:
    def __init__(self, members: str) -> None:
        from softub._coord import FAILURES, connect

        self.failures: tuple[type[Exception], ...] = FAILURES
        self._members = [connect(member, _PATIENCE) for member in re.split("[,;]", members)]

    def get(self, key: str) -> bytes | None:
        # The client would take text for Latin-1.
        found: list[Any] = self._ask(lambda member: member.get(key.encode()))
        return bytes(found[0]) if found else None

    def swap(self, key: str, old: bytes | None, new: bytes | None) -> bool:
        from softub._coord import _encoded

        where = {"key": _encoded(key)}
        if old is None:
            unchanged = where | {"target": "CREATE", "create_revision": "0"}
        else:
            unchanged = where | {"target": "VALUE", "value": _encoded(old.decode())}
        if new is None:
            change = {"request_delete_range": where}
        else:
            change = {"request_put": where | {"value": _encoded(new.decode())}}
        request: Any = {"compare": [unchanged | {"result": "EQUAL"}], "success": [change]}
        return bool(self._ask(lambda member: member.transaction(request)).get("succeeded"))

    def close(self) -> None:
        for member in self._members:
            member.session.close()

    def _ask(self, request: Callable[["Etcd3Client"], _T]) -> _T:
        *others, last = self._members
        for member in others:
            try:
                return request(member)
            except self.failures:
                self._members = [*(m for m in self._members if m is not member), member]
        return request(last)


class _Redis:
    def __init__(self, server: str) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ImportError:
            raise DirectoryFailed("redis:// needs redis; pip install 'softub[redis]'") from None

        self.failures: tuple[type[Exception], ...] = (redis.RedisError, OSError)
        self._raced = redis.WatchError
        try:
            parts = urlsplit(f"//{server}")
            if not parts.hostname or "@" in server or parts.path.strip("/"):
                raise ValueError
            self._client: Any = redis.Redis(
                parts.hostname,
                parts.port or 6379,
                db=int(os.environ.get("MC_REDIS_DB_INDEX") or 0),
                username=os.environ.get("MC_REDIS_USERNAME") or None,
                password=os.environ.get("MC_REDIS_PASSWORD") or None,
                socket_timeout=_PATIENCE,
                socket_connect_timeout=_PATIENCE,
                retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
            )
        except ValueError:
            raise InvalidSetting(
                "give Redis as redis://HOST:PORT, with any user, password and database number in "
                "MC_REDIS_USERNAME, MC_REDIS_PASSWORD and MC_REDIS_DB_INDEX"
            ) from None

    def get(self, key: str) -> bytes | None:
        found: bytes | None = self._client.get(key)
        return found

    def swap(self, key: str, old: bytes | None, new: bytes | None) -> bool:
        with self._client.pipeline() as transaction:
            transaction.watch(key)
            if transaction.get(key) != old:
                return False
            transaction.multi()
            if new is None:
                transaction.delete(key)
            else:
                transaction.set(key, new)
            try:
                transaction.execute()
            except self._raced:
                return False
        return True

    def close(self) -> None:
        self._client.close()


class Directory:
    """The names in etcd or Redis."""

    def __init__(self, url: str) -> None:
        scheme, _, server = url.partition("://")
        if scheme not in ("etcd", "redis"):
            raise InvalidSetting(
                f"the metadata server must be {P2P}, etcd://HOST:PORT or redis://HOST:PORT, "
                f"not {scheme + '://'!r:.40}"
            )
        self._store = _Etcd(server) if scheme == "etcd" else _Redis(server)
        self._url = url
        self._root = f"softub-transfer/{os.environ.get('MC_METADATA_CLUSTER_ID', '')}/"
        self._claim: tuple[str, bytes] | None = None

    def locate(self, name: str) -> Location:
        with self._reporting():
            entry = self._store.get(self._root + name)
        if entry is None:
            raise Gone(
                f"{self._url} lists no engine by that name; check that the peer runs, and that "
                "this is the local_hostname that it was initialized with"
            )
        return self._location(name, entry)

    def claim(
        self, name: str, location: Location, instance: str, alive: Callable[[Location], bool]
    ) -> None:
        """Take `name`, unless an engine that is alive has it."""
        entry = _handshake.encode({"at": "{}:{}".format(*location), "instance": instance})
        with self._reporting():
            old = self._store.get(self._root + name)
        taken = old is not None and alive(self._location(name, old))
        with self._reporting():
            if taken or not self._store.swap(self._root + name, old, entry):
                raise InvalidSetting(
                    f"a running engine is called {name!r} at {self._url}; give each a name of its "
                    "own, as in HOST:1 and HOST:2"
                )
        self._claim = self._root + name, entry

    def close(self) -> None:
        try:
            if self._claim is not None:
                self._store.swap(*self._claim, None)
        except self._store.failures:
            pass  # The entry is left as a crash would leave it, for the next engine to replace.
        finally:
            self._store.close()

    def _location(self, name: str, entry: bytes) -> Location:
        fields = _handshake.decode(entry, f"the entry for {name!r} at {self._url}")
        return locate_directly(str(fields.get("at")))

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except InvalidSetting:
            raise
        except self._store.failures as error:
            detail = " ".join(str(getattr(error, "detail_text", None) or error).split())
            raise DirectoryFailed(
                f"cannot use {self._url} ({detail:.300}); check that it serves clients there"
            ) from None
