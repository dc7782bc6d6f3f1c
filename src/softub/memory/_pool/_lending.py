"""Asking a keeper to start a lender, or to change its size."""

import logging
import math
import operator
import socket
import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import TypeVar

from softub._base import (
    InvalidSetting,
    PeerLost,
    Stopwatch,
    Timeout,
    checked_name,
    checked_size,
    join_address,
    split_address,
)
from softub._coord import MAX_CLIENTS, Disconnected, Gone, Message, keepers, listen
from softub._core import HOST
from softub.memory._pool._peers._calls import MAX_SILENCE
from softub.memory._pool._peers._health import HealthCheck
from softub.memory._pool._records._devices import kind_of, on_host
from softub.memory._pool._records._errors import Later
from softub.memory._pool._records._state import PAGE, LenderRecord, granule

_SERVICE = "softub.memory._pool._service:Lending"
_MAX_NAME = 48
# Longer than an empty keeper needs to see that it has no client.
_RETRY_INTERVAL = 0.3

_T = TypeVar("_T")
_log = logging.getLogger("softub.pool")


@dataclass(frozen=True)
class Order:
    """What to lend, once it has been checked."""

    name: str
    device: str
    request: Message = field(repr=False)

    def place(self, health: HealthCheck) -> None:
        """Have a keeper in the background carry it out."""

        def ask(keeper_name: str) -> None:
            with keepers.connect(keeper_name, _SERVICE, device=self.device) as keeper:
                keeper.call(self.request)

        try:
            self._once_free(health, ask)
        except Disconnected:
            # A keeper that has had a signal exits whatever its clients are asking.
            self._once_free(health, ask)

    def claim_keeper(self, health: HealthCheck) -> socket.socket:
        """Make this process the lender's keeper. It waits for a predecessor that is leaving."""

        def claim(keeper_name: str) -> socket.socket:
            if listener := listen(keepers.address_of(keeper_name), MAX_CLIENTS):
                return listener
            for other in _running(health, self.name, on_host(self.device)):
                if not other.draining:
                    raise InvalidSetting(
                        f"lend as {self.name!r}: {other.peer.label} lends under that name; choose "
                        "another, or end that first"
                    )
            raise Later("a lender of that name is still ending")

        return self._once_free(health, claim)

    def _once_free(self, health: HealthCheck, attempt: Callable[[str], _T]) -> _T:
        waited, warn_after = Stopwatch(), MAX_SILENCE
        while True:
            running = (each.peer for each in _running(health, self.name, on_host(self.device)))
            try:
                return attempt(health.site.keeper_of(self.name, running))
            except Later as error:
                if waited.read() > health.rpc.timeout:
                    raise Timeout(f"lend as {self.name!r}: {error}; choose another name") from None
                if waited.read() > warn_after:
                    _log.warning("lend as %r waits, since %s", self.name, error)
                    warn_after = math.inf
            time.sleep(_RETRY_INTERVAL)


def order(
    health: HealthCheck,
    size: int | str,
    name: str | None,
    device: str,
    port: int | None,
    until_exit: bool = False,
) -> Order:
    site, me = health.site, health.rpc.me
    unit, memory = granule(kind_of(device)), on_host(device)
    if (pages := checked_size("size", size, low=0) // PAGE // unit * unit) < 1:
        raise ValueError(f"a lender needs at least {unit}MiB, got {size!r}")
    if name is None:
        suffix = "" if device == HOST else f"-{memory.replace(':', '')}"
        if until_exit:
            # Containers may have the same host name and pid.
            suffix = f"-{me.pid}-{zlib.crc32(me.host.encode()):08x}{suffix}"
        name = (me.node or me.hostname.partition(".")[0])[: _MAX_NAME - len(suffix)] + suffix
    checked_name("a lender's name", name)
    if port:
        if not 0 < operator.index(port) < 1 << 16:
            raise ValueError(f"port must be from 0 to 65,535, got {port}")
        if site.fabric:
            raise InvalidSetting(f"lend on port {port}: a managed fabric has no UDP ports")
        site = replace(site, address=join_address(split_address(site.address)[0], port))

    fields = asdict(site)
    # Beside the site, in which a lender of softub 0.1 takes no further field.
    request: Message = {"op": "lend", "trusted": fields.pop("trusted"), "name": name}
    # A keeper of softub 0.1 would take "pages" for host memory, and fails without them.
    request |= {"pages": pages} if device == HOST else {"gpu": [memory, pages]}
    return Order(name, device, request | {"site": fields, "until_exit": until_exit})


def lends_other_memory(name: str, device: str) -> InvalidSetting:
    memory = "host memory" if device == HOST else device
    return InvalidSetting(
        f"lend as {name!r}: a lender of {memory} has that name; choose another, or drain it first"
    )


def _running(health: HealthCheck, name: str, device: str) -> Iterator[LenderRecord]:
    """The lender of that name on this host, unless it has ended: its pid may be reused."""
    for each in health.directory.read().lenders.values():
        if each.name != name:
            continue
        if each.peer.host != health.rpc.me.host:
            # It may have died unnoticed, in a container that has been replaced or before a reboot.
            health.check(each)
        elif _runs(health, each):
            if each.device != device:
                raise lends_other_memory(name, each.device)
            yield each


def _runs(health: HealthCheck, lender: LenderRecord) -> bool:
    try:
        health.rpc.find(lender.peer, MAX_SILENCE)
    except Gone:
        return False
    except (Timeout, PeerLost):
        _log.warning(
            "lend as %r: that lender is silent, so this waits for it; resume or end %s",
            lender.name,
            lender.peer.label,
        )
    return True
