"""Which lenders may hold regions that the directory does not list, as a borrower can tell.

A rebuilt directory says which have yet to report. Before a rebuild, the borrower has the lenders
that it saw before the loss, and the beacons of those on its host.
"""

import random
import threading
import time
from collections.abc import Collection, Container, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from softub._base import Error, PeerLost, Stopwatch, Timeout, is_loopback, split_address
from softub._coord import Gone, StoreError, in_background
from softub.memory._pool._directory import _history
from softub.memory._pool._directory._directory import Directory
from softub.memory._pool._directory._history import Claim
from softub.memory._pool._peers._beacon import beacons
from softub.memory._pool._peers._calls import MAX_SILENCE, RpcEndpoint
from softub.memory._pool._peers._site import Site
from softub.memory._pool._records._errors import Forgotten, Silent
from softub.memory._pool._records._state import Peer, RegionRecord, State, remembers

# The seconds in which every lender that is running has read the directory.
_ROUND = 1.2
_POLL_INTERVAL = 0.05


class Unreported(NamedTuple):
    # The lender's, or else its process's.
    name: str
    # None for one that is known only by its beacon.
    peer: Peer | None = None
    lost: bool = False


class Reports:
    def __init__(
        self, site: Site, directory: Directory, rpc: RpcEndpoint, silent: Container[str]
    ) -> None:
        """silent: the ids of the lenders that are known not to answer."""
        self._silent = silent
        self._site, self._directory, self._rpc = site, directory, rpc
        self._started_at = time.monotonic()
        # The pids of the lenders whose beacons are ahead of the directory.
        self._ahead: dict[str, int] = {}
        self._scanned_at: float | None = None
        self._pending_since: float | None = None
        self._asking: set[str] = set()
        self._dead: set[str] = set()
        # Those that did not answer when they were last asked.
        self._quiet: set[str] = set()

    def pending(self, state: State) -> dict[str, Unreported]:
        """By id, with no wait. A lost one counts only if it may hold much that is not listed."""
        identity, found = state.identity, {}
        for key, pid in self._ahead.items():
            found[key] = Unreported(f"process {pid}")
        for key, each in self._directory.losses.missed.items():
            found[key] = Unreported(each.name, each.peer)
        for key in identity.awaited:
            if (record := state.lenders.get(key)) and not (record.lost and identity.is_recent):
                found[key] = Unreported(record.name, record.peer, record.lost)
        self._ask_stragglers(found.values())
        return found

    def look(self, max_silence: float | None = None) -> None:
        """Call this before reading a state for `pending`. It costs nothing if called again soon."""
        if self._scanned_at is None:
            self._prompt(max_silence or MAX_SILENCE)
        if self._scanned_at is None or time.monotonic() - self._scanned_at > _ROUND:
            self._scan(max_silence)

    def wait(self, action: str, max_silence: float | None = None) -> None:
        """Return once a name that is not listed is held by no lender that lives.

        It raises `Silent` at `max_silence`, and PeerLost for a lender that has been given up.
        """
        self._prompt(max_silence or MAX_SILENCE)
        waited = Stopwatch()
        while True:
            pending = self.pending(self._scan(max_silence)).values()
            if not (awaited := [each for each in pending if not each.lost]):
                break
            if max_silence is not None and self._pending_for() > max_silence:
                over = threading.Event()
                in_background(_set_later, over)
                raise Silent(f"the lender {awaited[0].name!r}", over)
            if waited.read() > self._site.timeout + _ROUND + MAX_SILENCE:
                raise _unreported(action, awaited[0])
            time.sleep(_POLL_INTERVAL)
        for each in pending:
            limit = max_silence or MAX_SILENCE
            if not (each.peer and self.is_dead(each.peer, limit)):
                raise _unreported(action, each)

    def settle(self) -> None:
        """`wait` briefly, and go on without the lenders that have not reported by then."""
        with suppress(Silent, PeerLost):
            self.wait("", MAX_SILENCE)

    def names(self) -> list[str]:
        """Of those that are pending."""
        return sorted(each.name for each in self.pending(self._directory.read()).values())

    def check_ended(self, state: State, region: RegionRecord, lenders: Mapping[str, Peer]) -> None:
        """Of a region that `state` does not list. It raises `Forgotten` unless that has ended.

        lenders: those that have had some of it.
        """
        keys = [key for key in {*region.lenders, *lenders} if remembers(key)]
        if any(_history.mark_of(state, key, region.id) == _history.ENDED for key in keys):
            return
        known = {**self._directory.losses.missed, **state.lenders}
        peers = {key: known[key].peer for key in keys if key in known} | dict(lenders)
        # One that answers has restored the region, unless it has seen it end.
        asked = [peers[k] for k in keys if k in peers and not _history.is_dismissed(state, k)]
        is_settled = any(map(self._tidy, asked)) or all(each.id in self._dead for each in asked)
        if region.id in self._directory.read().regions or not is_settled:
            raise _forgotten(region)

    def check_complete(self, state: State, region: RegionRecord) -> None:
        """Raise `Forgotten` if a lender may hold one of its name. It does not wait."""
        if not self.pending(state).keys() <= self._dead:
            raise _forgotten(region)

    def check_reported(self, state: State, region: RegionRecord, lenders: Collection[str]) -> None:
        """Raise `Forgotten` if one of these lenders may know more of the region than `state`."""
        if any(key in lenders and not each.lost for key, each in self.pending(state).items()):
            raise _forgotten(region)

    def is_dead(self, peer: Peer, max_silence: float = MAX_SILENCE) -> bool:
        """For certain, unlike one that is silent, given up or out of reach."""
        if self._site.url.kind == "SQLite" and self._site.is_of_another_boot(peer):
            self._dead.add(peer.id)
        is_near = self._site.distance(self._rpc.me, peer) is not None
        if peer.id not in self._dead and is_near and self._rpc.has_ended(peer, max_silence):
            self._dead.add(peer.id)
        return peer.id in self._dead

    def _scan(self, max_silence: float | None) -> State:
        found, state = beacons(self._site), self._directory.read(max_silence)
        self._ahead = {each.lender: found[each] for each in found if _is_ahead(each, state)}
        self._scanned_at = time.monotonic()
        return state

    def _prompt(self, max_silence: float) -> None:
        """A store that has only just been emptied or restored looks whole, except to a lender."""
        url, address = self._site.url, self._site.address
        is_file = url.kind == "SQLite"
        # The lenders of a file have beacons here, unless they are in another network namespace.
        if is_file and (not address or is_loopback(split_address(address)[0])):
            return
        if self._directory.losses.was_blank:
            time.sleep(min(max(0, self._started_at + _ROUND - time.monotonic()), max_silence))
            if is_file and not Path(url.text).parent.is_dir():
                raise StoreError(
                    f"cannot use the pool's store {url.shown}: its folder is missing, so no "
                    "lender can say what it holds; mount or make the folder"
                )
        peers = [
            each.peer
            for key, each in self._directory.read().lenders.items()
            if remembers(key) and not (each.lost or key in self._quiet or key in self._silent)
            if self._site.distance(self._rpc.me, each.peer) is not None
        ]
        random.SystemRandom().shuffle(peers)
        for peer in peers:
            # A dead one costs no wait, so the next is asked in its place.
            if self._tidy(peer, max_silence) or peer.id not in self._dead:
                return

    def _tidy(self, lender: Peer, max_silence: float | None = MAX_SILENCE) -> bool:
        """Return whether it has answered, which it does after it has reported."""
        try:
            self._rpc.call(lender, "tidy", max_silence=max_silence)
        except Gone:
            self._dead.add(lender.id)
        except (PeerLost, Timeout):
            pass
        else:
            self._quiet.discard(lender.id)
            return True
        self._quiet.add(lender.id)
        return False

    def _pending_for(self) -> float:
        since = self._pending_since
        return 0 if since is None else time.monotonic() - since

    def _ask_stragglers(self, pending: Collection[Unreported]) -> None:
        """Only after a round, or every borrower would ask every lender."""
        awaited = [each for each in pending if not each.lost]
        self._pending_since = (self._pending_since or time.monotonic()) if awaited else None
        if self._pending_for() > _ROUND:
            for peer in (each.peer for each in awaited if each.peer):
                if peer.id not in self._asking:
                    self._asking.add(peer.id)
                    in_background(self._ask, peer)

    def _ask(self, lender: Peer) -> None:
        with suppress(Error):
            is_near = self._site.distance(self._rpc.me, lender) is not None
            if is_near and not (self._tidy(lender, None) or self._rpc.closed):
                self._directory.mark_lost(lender.id)
            self._directory.losses.forget(lender.id)
        time.sleep(_ROUND)
        self._asking.discard(lender.id)


def _is_ahead(claim: Claim, state: State) -> bool:
    return not (claim.is_known_to(state) or _history.is_dismissed(state, claim.lender))


def _set_later(event: threading.Event) -> None:
    time.sleep(_ROUND)
    event.set()


def _forgotten(region: RegionRecord) -> Forgotten:
    return Forgotten(
        f"region {region.label!r}: the pool's directory has lost entries, and is being rebuilt; "
        "try again when the region's lenders answer"
    )


def _unreported(action: str, lender: Unreported) -> PeerLost:
    remedy = "force its drain" if lender.peer else "end it"
    return PeerLost(
        f"{action}: the pool's directory has lost entries, and the lender {lender.name!r} has not "
        f"said what it holds; bring it back, or {remedy} to give that up"
    )
