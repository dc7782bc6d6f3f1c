"""From an engine's name to where it listens. Tickets never go to a metadata server."""

import logging
import os
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from softub._base import Error, InvalidSetting
from softub._coord import Gone, Location, Message, StoreError, Url, in_background
from softub.transfer._calls import Route
from softub.transfer._handshake import TRANSFER

P2P = "P2PHANDSHAKE"
# An entry may outlast its engine, so it has a version apart from the handshake's.
_ENTRY = TRANSFER._replace(version=1)
# The seconds between two checks that the store still lists this engine.
_CHECK_INTERVAL = 2.0

_log = logging.getLogger("softub.transfer")


def locate_directly(name: str) -> Route:
    return Route(parse_location(name.partition("/")[0]))


def pin(location: str, instance: str) -> str:
    """A name for one run of an engine, which no successor at that location answers to."""
    return f"{location}/{instance}"


def answers_to(name: str, answer: Message) -> bool:
    """For a name that no directory lists."""
    _, is_pinned, instance = name.partition("/")
    return not is_pinned or instance == answer.get("instance")


def parse_location(name: str) -> Location:
    match = re.fullmatch(r"([\w.-]{1,253}|\[[\w.:]+]|[\da-fA-F.:]+):([0-9]{1,5})", name, re.ASCII)
    if match is None or not 0 < int(match[2]) < 1 << 16:
        raise Gone(f"with {P2P}, a peer's name is HOST:PORT, where PORT is its get_rpc_port()")
    return match[1].strip("[]"), int(match[2])


def other_locations(fields: Message) -> list[Location]:
    """Those on its rails, from an engine's entry or its description of itself."""
    listed = fields.get("also")
    return [parse_location(str(each)) for each in listed] if isinstance(listed, list) else []


class _Store:
    """A full store, with the calls of an `HttpStore`."""

    def __init__(self, url: Url, root: str) -> None:
        self._metadata = url.open(root, durable=False)
        self.get, self.close = self._metadata.get, self._metadata.close

    def replace(self, key: str, old: str | None, new: str | None) -> bool:
        return self._metadata.transact({key: old}, {key: new})


class Directory:
    """The engines' names. It lists this engine's again whenever the store has lost it."""

    def __init__(self, url: Url) -> None:
        root = f"softub-transfer/{os.environ.get('MC_METADATA_CLUSTER_ID', '')}/"
        if url.kind == "HTTP":
            from softub._coord import HttpStore  # which loads TLS

            self._store: HttpStore | _Store = HttpStore(url, root)
        else:
            self._store = _Store(url, root)
        self._where = url.shown
        # Its name and its entry.
        self._claimed: tuple[str, str] | None = None
        # Held for each use of its own entry, so that none follows `close`.
        self._using = threading.Lock()
        self._closed = threading.Event()

    def locate(self, name: str) -> Route:
        if (entry := self._store.get(name)) is None:
            raise Gone(
                f"{self._where} lists no engine by that name; check that the peer runs, and that "
                "this is the local_hostname that it was initialized with"
            )
        return self._route(name, entry)

    def claim(
        self, name: str, locations: Sequence[str], instance: str, alive: Callable[[Route], bool]
    ) -> None:
        """Take `name`, unless an engine that is alive has it, and keep it until `close`."""
        entry = _ENTRY.encode({"at": locations[0], "also": locations[1:], "instance": instance})
        if not self._list(name, entry, alive):
            raise InvalidSetting(
                f"a running engine is called {name!r} at {self._where}; give each a name of its "
                "own, as in HOST:1 and HOST:2"
            )
        self._claimed = name, entry
        in_background(self._stay_listed, name, entry, alive)

    def close(self) -> None:
        self._closed.set()
        # A failure leaves the entry as a crash would, for the next engine to replace.
        with self._using, suppress(StoreError):
            if self._claimed:
                self._store.replace(*self._claimed, None)
        if isinstance(self._store, _Store):
            self._store.close()

    def _list(self, name: str, entry: str, alive: Callable[[Route], bool]) -> bool:
        """False if another engine has the name."""
        with self._using:
            if self._closed.is_set() or (old := self._store.get(name)) == entry:
                return True
        if old is not None and alive(self._route(name, old)):
            return False
        with self._using:
            return self._closed.is_set() or self._store.replace(name, old, entry)

    def _stay_listed(self, name: str, entry: str, alive: Callable[[Route], bool]) -> None:
        is_listed = True
        while not self._closed.wait(_CHECK_INTERVAL):
            with suppress(Error):  # the store may be restarting
                was_listed, is_listed = is_listed, self._list(name, entry, alive)
                if was_listed and not is_listed:
                    _log.warning(
                        "softub: another engine has taken the name %r at %s, so new peers reach "
                        "that one; give each a name of its own",
                        name,
                        self._where,
                    )

    def _route(self, name: str, entry: str) -> Route:
        fields = _ENTRY.decode(entry, f"the entry for {name!r} at {self._where}")
        return Route(parse_location(str(fields.get("at"))), other_locations(fields))
