"""Asking a lender to leave, and waiting until it has. It does the work, so this process may die."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from softub._base import Error, InvalidSetting, PeerLost, Timeout
from softub._core import HOST, deadline_after
from softub.memory._pool._directory import _history
from softub.memory._pool._peers import _placement
from softub.memory._pool._peers._health import HealthCheck
from softub.memory._pool._records._errors import PoolExhausted
from softub.memory._pool._records._state import LenderRecord, State, remembers

_FIRST_INTERVAL, _MAX_INTERVAL = 0.01, 0.1
# The seconds after which a drain that is held up says why.
_WARN_AFTER = 2.0
# The seconds for which a forced drain waits for the lender, which is often silent.
_BRIEF_WAIT = 0.2

_log = logging.getLogger("softub.pool")


def drain(
    health: HealthCheck, read: Callable[[], State], name: str, force: bool, timeout: float | None
) -> None:
    deadline = deadline_after(timeout, time.monotonic())
    lenders = read().lenders
    keys = [key for key, each in lenders.items() if each.name == name]
    if not keys:
        known = ", ".join(sorted(each.name for each in lenders.values()))
        raise InvalidSetting(
            f"drain: the pool {health.site.pool!r} has no lender {name!r}; it has {known or 'none'}"
        )
    # A lender that died may share its name with its successor, and is then drained first.
    keys = [key for key in keys if lenders[key].lost] or keys
    begun: set[str] = set()
    interval, warn_at = _FIRST_INTERVAL, time.monotonic() + _WARN_AFTER
    while keys := [key for key in keys if not _step(health, read, key, force, begun)]:
        if time.monotonic() > deadline:
            lenders = read().lenders
            problem = "".join(_problem(health, lenders[key]) for key in lenders.keys() & keys)
            raise Timeout(
                f"drain of {name!r}: it still holds data after {timeout:g} s"
                f"{problem and f' ({problem})'}; it goes on draining until it is lent again"
            )
        if time.monotonic() > warn_at:
            for key, lender in read().lenders.items():
                if key in keys and lender.problem:
                    _log.warning("drain of %r waits, since %s", name, lender.problem)
                    warn_at = math.inf
        time.sleep(interval)
        interval = min(2 * interval, _MAX_INTERVAL)


def _problem(health: HealthCheck, lender: LenderRecord) -> str:
    if lender.peer.id in health.silent:
        return f"it is silent: resume or reconnect {lender.peer.label}, or force the drain"
    return lender.problem


def _step(
    health: HealthCheck, read: Callable[[], State], key: str, force: bool, begun: set[str]
) -> bool:
    """Return whether the lender has left. `begun` has those that have been told to."""
    if (lender := read().lenders.get(key)) is None:
        return True
    if not force:
        health.check(lender)
        if read().is_lost(key):
            # It may only be stopped, so its copies are dropped only if the others answer.
            health.check_all()
            if not _partners(read(), key).isdisjoint(health.silent.copy()):
                return False
    left = health.directory.change(partial(_edit, health.site.distance, key, force, key in begun))
    if not (key in begun or force or read().is_lost(key)):
        health.notify(lender, "tidy")
        if key in health.silent:
            _log.warning("drain of %r waits, since %s", lender.name, _problem(health, lender))
    if left:
        if force and remembers(key):
            health.notify(lender, "leave", _BRIEF_WAIT)
        health.announce()
    begun.add(key)
    return left


def _partners(state: State, key: str) -> set[str]:
    """The lenders that have the other copies of its stripes, and are not lost."""
    return {
        other.lender
        for _, _, stripe in state.stripes()
        if any(replica.lender == key for replica in stripe.copies)
        for other in state.live_copies(stripe)
    }


def _edit(distance: _placement.Distance, key: str, force: bool, begun: bool, state: State) -> bool:
    if (lender := state.lenders.get(key)) is None:
        return True
    action = f"drain of {lender.name!r}"
    if force:
        _history.dismiss(state, key)
        return True
    if lender.lost and not state.depends_on(key):
        state.remove_lender(key)
        return True
    if lender.lost:
        regions = ", ".join(region.label for region in state.depends_on(key)[:8])
        raise PeerLost(
            f"{action}: it does not answer, and has the only copy within reach of bytes in "
            f"{regions}; bring it back, or force the drain to give those up"
        )
    if begun and not lender.draining:
        raise Error(f"{action}: it has been lent again, which stops the drain; drain it again")
    state.lenders[key] = replace(lender, draining=True)
    if left := _placement.stranded(state, key, distance):
        other = "other lender" if lender.kind == HOST else "other GPU's lender"
        raise PoolExhausted(
            f"{action}: no {other} has room for {sum(left):,} of its bytes, which move in "
            f"whole stripes of up to {max(left):,}, and never to the lender of their other copy; "
            "lend more, or force the drain to give them up"
        )
    return False
