"""From an engine's name to where it listens. Tickets never go to a metadata server."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import closing, suppress

from softub._base import InvalidSetting
from softub._coord import Gone, Location, Message, StoreError, Url
from softub.transfer._calls import Route
from softub.transfer._handshake import TRANSFER

P2P = "P2PHANDSHAKE"
# An entry may outlast its engine, so it has a version apart from the handshake's.
_ENTRY = TRANSFER._replace(version=1)


def locate_directly(name: str) -> Route:
    return Route(parse_location(name))


def parse_location(name: str) -> Location:
    match = re.fullmatch(r"([\w.-]{1,253}):([0-9]{1,5})", name, re.ASCII)
    if match is None or not 0 < int(match[2]) < 1 << 16:
        raise Gone(f"with {P2P}, a peer's name is HOST:PORT, where PORT is its get_rpc_port()")
    return match[1], int(match[2])


def other_locations(fields: Message) -> list[Location]:
    """Those on its rails, from an engine's entry or its description of itself."""
    listed = fields.get("also")
    return [parse_location(str(each)) for each in listed] if isinstance(listed, list) else []


class Directory:
    """The engines' names."""

    def __init__(self, text: str) -> None:
        url, cluster = Url.parse(text), os.environ.get("MC_METADATA_CLUSTER_ID", "")
        self._metadata = url.open(f"softub-transfer/{cluster}/", durable=False)
        self._where = url.shown
        self._claimed: dict[str, str] = {}

    def locate(self, name: str) -> Route:
        if (entry := self._metadata.get(name)) is None:
            raise Gone(
                f"{self._where} lists no engine by that name; check that the peer runs, and that "
                "this is the local_hostname that it was initialized with"
            )
        return self._route(name, entry)

    def claim(
        self, name: str, locations: Sequence[str], instance: str, alive: Callable[[Route], bool]
    ) -> None:
        """Take `name`, unless an engine that is alive has it."""
        entry = _ENTRY.encode({"at": locations[0], "also": locations[1:], "instance": instance})
        old = self._metadata.get(name)
        taken = old is not None and alive(self._route(name, old))
        if taken or not self._metadata.transact({name: old}, {name: entry}):
            raise InvalidSetting(
                f"a running engine is called {name!r} at {self._where}; give each a name of its "
                "own, as in HOST:1 and HOST:2"
            )
        self._claimed = {name: entry}

    def close(self) -> None:
        # A failure leaves the entry as a crash would, for the next engine to replace.
        with closing(self._metadata), suppress(StoreError):
            if self._claimed:
                self._metadata.transact(self._claimed, dict.fromkeys(self._claimed))

    def _route(self, name: str, entry: str) -> Route:
        fields = _ENTRY.decode(entry, f"the entry for {name!r} at {self._where}")
        return Route(parse_location(str(fields.get("at"))), other_locations(fields))
