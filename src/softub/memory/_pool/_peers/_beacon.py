"""Each lender's latest `Claim`, as the name of an abstract Unix socket that takes no connections.

The kernel lists it for as long as the lender lives, even while that is stopped. So a process on the
same host learns that the directory lacks something, although it has never seen the lender.
"""

import hashlib
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

from softub.memory._pool._directory._history import Claim
from softub.memory._pool._peers._site import Site


class Beacon:
    def __init__(self, site: Site) -> None:
        self._prefix = _prefix(site)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._claim: Claim | None = None

    def show(self, claim: Claim) -> None:
        if claim == self._claim:
            return
        name = f"\0{self._prefix}/{os.getpid()}/{claim.lender}/{claim.number}/{claim.region or ''}"
        # With no descriptor to spare, the earlier claim stands.
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as bound:
            bound.bind(name)
            bound.shutdown(socket.SHUT_RD)
            os.dup2(bound.fileno(), self._socket.fileno(), inheritable=False)
            self._claim = claim

    def close(self) -> None:
        self._socket.close()


def beacons(site: Site) -> dict[Claim, int]:
    """Those of this network namespace's lenders, with their pids."""
    try:
        listing = Path("/proc/thread-self/net/unix").read_text("ascii", "replace")
    except OSError:
        return {}
    found = re.findall(rf" @{_prefix(site)}/(\d+)/([\w:-]+)/(\d+)/(\w*)$", listing, re.MULTILINE)
    return {Claim(key, int(stamp), region or None): int(pid) for pid, key, stamp, region in found}


def _prefix(site: Site) -> str:
    url = site.url
    store = os.path.realpath(url.text) if url.kind == "SQLite" else (url.members, url.database)
    whole = os.geteuid(), store, site.fabric.partition("@")[0], site.partition, site.pool
    return f"softub-lender-{hashlib.sha256(repr(whole).encode()).hexdigest()[:16]}"
