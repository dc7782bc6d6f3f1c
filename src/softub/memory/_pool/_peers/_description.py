"""A pool as JSON, whose keys docs/guides/pool.md lists, and as a lender's log tells of it."""

import logging
from collections import Counter
from collections.abc import Collection
from typing import Any

from softub._core import eid_address, locate
from softub.memory._pool._peers._site import Site
from softub.memory._pool._records._state import PAGE, LenderRecord, RegionRecord, State

_log = logging.getLogger("softub.pool")


def describe(
    site: Site, state: State, moving: Collection[str] = (), silent: Collection[str] = ()
) -> dict[str, Any]:
    used, charged = state.used(), state.charged()
    lenders = sorted(state.lenders.values(), key=lambda each: (each.name, each.lost))
    regions = sorted(state.regions.values(), key=lambda each: (not each.name, each.label))
    return {
        "name": site.pool,
        "store": site.url.shown,
        "lenders": [_lender(each, used[each.peer.id], each.peer.id in silent) for each in lenders],
        "regions": [_region(state, each, each.id in moving) for each in regions],
        "tenants": [
            {"name": name, "used": charged[name], "quota": state.quotas.get(name)}
            for name in sorted({*charged, *state.quotas})
        ],
    }


def log_changes(before: dict[str, LenderRecord] | None, state: State) -> dict[str, LenderRecord]:
    """Log what has become of the lenders, and return them for the next call."""
    after = dict(state.lenders)
    if before is None or before == after:
        return after
    for key in before.keys() | after.keys():
        old, new = before.get(key), after.get(key)
        who = f"{(new or before[key]).name!r} ({(new or before[key]).peer.label})"
        if new is None:
            _log.info("the lender %s has left the pool", who)
        elif new.lost:
            if not (old and old.lost):
                _log.warning("the lender %s is lost", who)
        elif new.draining:
            if not old or old.lost or not old.draining:
                _log.info("the lender %s is draining", who)
        elif not old or old.lost or old.draining or old.pages != new.pages:
            _log.info("the lender %s lends %d MiB", who, new.pages)
    return after


def _lender(lender: LenderRecord, used: int, silent: bool) -> dict[str, Any]:
    peer = lender.peer
    role = "draining" if lender.draining else "lending"
    return {
        "name": lender.name,
        "state": "lost" if lender.lost else "silent" if silent else role,
        "problem": lender.problem or None,
        "device": lender.device,
        "size": lender.pages * PAGE,
        "used": used * PAGE,
        "host": peer.hostname,
        "node": peer.node or None,
        "address": eid_address(locate(peer.eid)),
        "pid": peer.pid,
    }


def _region(state: State, region: RegionRecord, moving: bool) -> dict[str, Any]:
    lenders: Counter[str] = Counter()
    for stripe in region.stripes:
        for replica in stripe.copies:
            lenders[state.lenders[replica.lender].name] += stripe.nbytes
    fewest = min(len(state.live_copies(stripe)) for stripe in region.stripes)
    health = "lost" if not fewest else "degraded" if fewest < region.copies else "ready"
    if moving and health == "ready":
        health = "moving"
    owner = region.owner
    return {
        "id": region.id,
        "name": region.name,
        "state": health if region.ready else "making",
        "device": region.kind,
        "size": region.size,
        "copies": region.copies,
        "tenant": region.tenant,
        "owner": owner and {"host": owner.hostname, "pid": owner.pid},
        "lenders": dict(sorted(lenders.items())),
    }
