"""Asking a keeper to start a lender, or to change its size."""

import logging
import time
from collections.abc import Iterator
from dataclasses import asdict

from softub._base import InvalidSetting, PeerLost, Stopwatch, Timeout, checked_name, checked_size
from softub._coord import Gone, Message, keepers
from softub._core import HOST
from softub.memory._pool._calls import MAX_SILENCE
from softub.memory._pool._devices import kind_of, on_host
from softub.memory._pool._errors import Later
from softub.memory._pool._health import HealthCheck
from softub.memory._pool._state import PAGE, LenderRecord, Peer, granule

_SERVICE = "softub.memory._pool._service:Lending"
_MAX_NAME = 48
# Longer than an empty keeper needs to see that it has no client.
_RETRY_INTERVAL = 0.3

_log = logging.getLogger("softub.pool")


def lend(health: HealthCheck, size: int | str, name: str | None, device: str) -> str:
    site, me = health.site, health.rpc.me
    unit, memory = granule(kind_of(device)), on_host(device)
    if (pages := checked_size("size", size, low=0) // PAGE // unit * unit) < 1:
        raise ValueError(f"a lender needs at least {unit}MiB, got {size!r}")
    if name is None:
        suffix = "" if device == HOST else f"-{memory.replace(':', '')}"
        name = (me.node or me.hostname.partition(".")[0])[: _MAX_NAME - len(suffix)] + suffix
    checked_name("a lender's name", name)

    fields = asdict(site)
    # Beside the site, in which a lender of softub 0.1 takes no further field.
    request: Message = {"op": "lend", "trusted": fields.pop("trusted"), "name": name}
    # A keeper of softub 0.1 would take "pages" for host memory, and fails without them.
    request |= {"pages": pages} if device == HOST else {"gpu": [memory, pages]}
    waited = Stopwatch()
    while True:
        address = site.keeper_of(name, _running(health, name, memory))
        try:
            with keepers.connect(address, _SERVICE, device=device) as keeper:
                keeper.call(request | {"site": fields})
            return name
        except Later as error:
            if waited.read() > health.rpc.timeout:
                raise Timeout(f"lend as {name!r}: {error}; choose another name") from None
        time.sleep(_RETRY_INTERVAL)


def lends_other_memory(name: str, device: str) -> InvalidSetting:
    memory = "host memory" if device == HOST else device
    return InvalidSetting(
        f"lend as {name!r}: a lender of {memory} has that name; choose another, or drain it first"
    )


def _running(health: HealthCheck, name: str, device: str) -> Iterator[Peer]:
    """The lender of that name on this host, unless it has ended: its pid may be reused."""
    for each in health.directory.read().lenders.values():
        if each.name == name and each.peer.host == health.rpc.me.host and _runs(health, each):
            if each.device != device:
                raise lends_other_memory(name, each.device)
            yield each.peer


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
