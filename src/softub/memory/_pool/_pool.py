"""The handle on a pool."""

import atexit
import operator
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from softub._base import (
    Closed,
    Error,
    LimitReached,
    PeerLost,
    Resource,
    Stopwatch,
    Timeout,
    checked_name,
    checked_size,
    public,
)
from softub._coord import in_background
from softub._core import HOST, Device, KeyFile, access_of, rights_of
from softub._core import open as open_device
from softub.memory._pool import _drain, _lending
from softub.memory._pool._borrower._client import RegionClient
from softub.memory._pool._borrower._placed import Listing, list_family
from softub.memory._pool._borrower._region import Region
from softub.memory._pool._borrower._reservation import reserve
from softub.memory._pool._borrower._survey import Survey, drop_notes
from softub.memory._pool._directory import _conflicts, _history
from softub.memory._pool._peers import _access_counts
from softub.memory._pool._peers._calls import MAX_SILENCE, RpcEndpoint, ending
from softub.memory._pool._peers._description import describe
from softub.memory._pool._peers._health import HealthCheck
from softub.memory._pool._peers._site import Site
from softub.memory._pool._records._devices import GPU, checked_device, kind_of, on_host
from softub.memory._pool._records._errors import (
    Forgotten,
    LeaseExpired,
    RegionExists,
    RegionNotFound,
    Silent,
    Unusable,
)
from softub.memory._pool._records._state import (
    MAX_QUOTAS,
    RegionRecord,
    Replica,
    State,
    Stripe,
    new_id,
)

_MIN_LEASE, _MAX_LEASE = 0.5, 86_400.0
_FOLLOW_INTERVAL, _REPORT_INTERVAL = 1.0, 5.0
_POLL_INTERVAL = 0.05


@public("softub.memory")
class Pool(Resource):
    """Memory that nodes lend to each other. Any thread may use it.

    device: what it borrows through. The default is a device of its own, from `open_device()`.
    name: which pool. The default is SOFTUB_POOL, or "default".
    store: where the directory is: the URL of etcd or Redis, or an SQLite file. The default is
        SOFTUB_POOL_STORE, or the fabric's store, or a file of this user's on this host.
    tenant: whose quota its regions count against. The default is SOFTUB_TENANT, or "default".
    lease: the seconds for which this process may be stopped or cut off and keep its regions. The
        default is the device's timeout.
    key: the fabric key of a device of its own. The default is SOFTUB_KEY.
    """

    def __init__(
        self,
        device: Device | None = None,
        name: str | None = None,
        *,
        store: str | os.PathLike[str] | None = None,
        tenant: str | None = None,
        lease: float | None = None,
        key: KeyFile | None = None,
    ) -> None:
        if not isinstance(device, Device | None):
            raise TypeError(f"expected a Device, got {type(device).__name__}; use name=")
        if device is not None and key is not None:
            raise ValueError("a pool has its device's key; give key= to open_device instead")
        name = checked_name("a pool's name", _setting(name, "SOFTUB_POOL"))
        self._tenant = checked_name("a tenant", _setting(tenant, "SOFTUB_TENANT"))
        if lease is not None and not _MIN_LEASE <= lease <= _MAX_LEASE:
            raise ValueError(f"lease must be from 0.5 to 86,400 seconds, got {lease}")
        self._regions: dict[str, Region] = {}
        # Regions to take out of the directory once it can be reached, with their lenders.
        self._abandoned: deque[tuple[str, Collection[str]]] = deque()
        self._closing = threading.Lock()
        self._closed = threading.Event()
        with ExitStack() as stack:
            self._device = device or stack.enter_context(open_device(key=key))
            self._lease = float(lease or min(max(self._device.timeout, _MIN_LEASE), _MAX_LEASE))
            self._site = Site.of(self._device, name, os.fspath(store or ""))
            self._directory = self._site.directory(self._device._key)
            stack.callback(self._directory.close)
            self._directory.read()
            self._me = self._site.peer(self._device)
            handlers = {
                "pause": partial(self._dispatch, Region._pause),
                "resume": partial(self._dispatch, Region._resume),
                "refresh": partial(self._dispatch, Region._refresh),
                "report": partial(self._dispatch, Region._report, sample=True),
            }
            self._rpc = RpcEndpoint(self._device, self._me, handlers)
            stack.callback(self._rpc.close)
            self._resources = stack.pop_all()
        self._health = HealthCheck(self._site, self._directory, self._rpc)
        in_background(self._housekeeping)
        atexit.register(self._close_at_exit)

    @property
    def name(self) -> str:
        return self._site.pool

    @property
    def device(self) -> Device:
        return self._device

    def lend(
        self,
        size: int | str,
        name: str | None = None,
        *,
        device: object = HOST,
        port: int | None = None,
        until_exit: bool = False,
    ) -> str:
        """Start a lender of `size` bytes where this pool's device is, and return its name.

        It outlives this process, and takes memory only as that is borrowed. To lend under the same
        name again changes the size, and stops a drain. The default name is the node's or host's.

        device: the GPU whose memory to lend, as in "cuda:0". The default name ends in "-cuda0".
        port: the UDP port for it to listen on. The default is a free one.
        until_exit: it ends when this process does, and so do the regions that have bytes only on
            it. The default name is then this process's own.
        """
        self._check_open()
        order = _lending.order(self._health, size, name, checked_device(device), port, until_exit)
        order.place(self._health)
        return order.name

    def alloc(
        self,
        size: int | str,
        name: str | None = None,
        *,
        copies: int = 1,
        exist_ok: bool = False,
        device: object = HOST,
    ) -> Region:
        """Borrow zeroed memory from the nearest lenders that have room.

        name: others may `open` it, and it stays until `delete`. Otherwise closing it frees it.
        copies: 2 keeps each byte on two lenders.
        exist_ok: if there is a region of that name, size, copies and kind of memory, open it.
            One whose lenders have all died is replaced. See `Region.created`.
        device: "cuda" borrows the memory of any GPUs, and "cuda:0" only that of this process's GPU.
        """
        self._check_open()
        nbytes = checked_size("size", size)
        if operator.index(copies) not in (1, 2):
            raise ValueError(f"copies must be 1 or 2, got {copies}")
        if name is not None:
            checked_name("a region's name", name)
        where = GPU if str(device) == GPU else on_host(checked_device(device))
        return self._alloc(nbytes, name, int(copies), exist_ok, None, where)

    def open(self, name: str, access: str = "rwa") -> Region:
        """Return a handle on a named region, by its name or id."""
        access = access_of(rights_of(access))
        return self._open(checked_name("a region's name", name), access, None)

    def delete(self, region: str) -> None:
        """Give a region's memory back, by its name or id. Whoever has it open is locked out."""
        self._check_open()

        def edit(state: State) -> RegionRecord:
            _conflicts.settle(region, state)
            record = state.regions.pop(self._find("delete", state, region).id)
            drop_notes(state, record)
            return record

        # In a backup that has just been restored, the name may still be an earlier region's.
        if self._state().named(region):
            self._health.reports.settle()
        try:
            record = self._directory.change(edit)
        except RegionNotFound:
            self._health.reports.wait(f"delete of {region!r}")
            record = self._directory.change(edit)
        lenders = self._directory.recent().lenders
        for key in record.lenders & lenders.keys():
            self._health.notify(lenders[key], "tidy", **ending(key, record.id))

    def drain(self, lender: str, *, force: bool = False, timeout: float | None = 600.0) -> None:
        """Move a lender's data to the others, and end it. Borrowers go on meanwhile.

        With `force` nothing is moved, and the regions that have bytes nowhere else are deleted.
        """
        _drain.drain(self._health, self._state, lender, force, timeout)

    def set_quota(self, tenant: str, size: int | str | None) -> None:
        """Limit what a tenant may hold, second copies included. None lifts the limit."""
        self._check_open()
        checked_name("a tenant", tenant)
        nbytes = None if size is None else checked_size("size", size, low=0)

        def edit(state: State) -> None:
            state.quotas.pop(tenant, None)
            if nbytes is not None:
                if len(state.quotas) >= MAX_QUOTAS:
                    raise LimitReached(f"a pool has at most {MAX_QUOTAS:,} quotas; lift one")
                state.quotas[tenant] = nbytes

        self._directory.change(edit)
        self._health.announce()

    def describe(self) -> dict[str, Any]:
        """Its lenders, regions and tenants, ready for `json.dumps`."""
        self._check_open()
        self._health.check_all()
        # A lender that answers this has reported.
        moving = self._health.moving()
        self._health.reports.settle()
        unreported = self._health.reports.names()
        found = describe(self._site, state := self._snapshot(), moving, self._health.silent)
        return found | {"unreported": unreported, "conflicts": _conflicts.describe(state)}

    def close(self) -> None:
        """Close its regions, and its device if it opened that. Lenders and named regions stay."""
        if self._device._native.inherited:
            return
        with self._closing, ExitStack() as stack:
            atexit.unregister(self._close_at_exit)
            stack.enter_context(self._resources)
            self._closed.set()
            for region in list(self._regions.values()):
                stack.callback(region.close)

    def _close_at_exit(self) -> None:
        with suppress(Error):
            self.close()

    def _check_open(self) -> None:
        self._device._native.check_open()
        if self._closed.is_set():
            raise Closed(f"the pool {self.name!r} is closed; make another Pool")

    def _state(self) -> State:
        self._check_open()
        return self._directory.read()

    def _snapshot(self) -> State:
        self._check_open()
        return self._directory.snapshot()

    def _list_family(self, prefix: str) -> Listing:
        return list_family(self._health, self._snapshot(), prefix, self._tenant)

    def _has_died(self, lender: str, max_silence: float) -> bool:
        """For certain, unlike one that this process has only given up."""
        record = self._state().lenders.get(lender)
        return record is None or self._health.reports.is_dead(record.peer, max_silence)

    def _alloc_on(self, lender: str, nbytes: int, name: str, max_silence: float) -> Region:
        """A region of one stripe on that lender. `max_silence` is as for `_alloc`."""
        stripe = Stripe(0, nbytes, (Replica(new_id(), lender),))
        wanted = RegionRecord(
            new_id(), name, self._tenant, nbytes, 1, self._me, self._lease, (stripe,)
        )
        self._health.reports.look(max_silence)
        return self._make(wanted, HOST, {}, set(), max_silence)

    def _survey(self, prefix: str) -> Survey:
        return Survey(self._health, self._state, prefix, self._tenant)

    def _alloc(
        self,
        nbytes: int,
        name: str | None,
        copies: int,
        exist_ok: bool,
        max_silence: float | None,
        device: str = HOST,
    ) -> Region:
        """With `max_silence`, this and the region's calls raise `Silent` and do not wait longer."""
        # The lenders that have failed it, and how.
        avoid: dict[str, str] = {}
        silent = set(self._health.silent.copy())
        if name:
            self._health.reports.look(max_silence)
        identity = self._directory.losses.identity.id
        while True:
            wanted = RegionRecord(
                new_id(), name, self._tenant, nbytes, copies, self._me, self._lease, ()
            )
            try:
                return self._make(wanted, device, avoid, silent, max_silence)
            except RegionExists:
                # Its creator may still die, and leave the name free.
                if (found := self._await(wanted.label, max_silence)) is None:
                    continue
                if not exist_ok:
                    raise
                if max_silence is None and self._delete_if_dead(found):
                    continue
                if (found.size, found.copies, found.kind) != (nbytes, copies, kind_of(device)):
                    raise RegionExists(
                        f"alloc of {name!r}: it exists with {found.size:,} bytes and "
                        f"copies={found.copies}, on {found.kind!r}; ask for the same, or delete "
                        "it first"
                    ) from None
                if region := self._attach_unless_ended(found, "rwa", max_silence):
                    return region
            except LeaseExpired:
                # A directory that is lost meanwhile takes the reservation with it.
                if self._state().identity.id == identity:
                    raise
                identity = self._state().identity.id
            except Forgotten:
                self._health.reports.wait(f"alloc of {wanted.label!r}", max_silence)
            except Unusable as error:
                avoid[error.lender] = str(error)
            except Silent as error:
                if error.peer in silent:
                    raise
                silent.add(error.peer)

    def _open(self, name: str, access: str, max_silence: float | None) -> Region:
        """`max_silence` is as for `_alloc`."""
        while True:
            if (record := self._await(name, max_silence)) is None:
                self._health.reports.wait(f"open of {name!r}", max_silence)
                record = self._await(name, max_silence) or self._state().regions.get(name)
                if record is None or record.owner:
                    raise self._no_region("open", name)
            if region := self._attach_unless_ended(record, access, max_silence):
                return region

    def _attach_unless_ended(
        self, record: RegionRecord, access: str, max_silence: float | None
    ) -> Region | None:
        """A backup lists regions that have ended, and whose names others may have."""
        try:
            return self._attach(record, access, max_silence)
        except LeaseExpired:
            if record.id in self._state().regions:
                raise
        except PeerLost:
            if max_silence is not None:
                raise
            # A dead lender cannot say that the region has ended or moved, but the others can.
            self._health.reports.settle()
            if (now := self._state().regions.get(record.id)) and now.stripes == record.stripes:
                raise
        return None

    def _delete_if_dead(self, region: RegionRecord) -> bool:
        """Only if none of its bytes can come back."""
        reports, lenders = self._health.reports, self._state().lenders
        if not all(key in lenders and reports.is_dead(lenders[key].peer) for key in region.lenders):
            return False
        # It may have moved to one that has yet to say so.
        reports.wait(f"alloc of {region.label!r}")

        def edit(state: State) -> None:
            if state.regions.get(region.id) == region:
                del state.regions[region.id]

        self._directory.change(edit)
        return True

    def _make(
        self,
        wanted: RegionRecord,
        device: str,
        avoid: dict[str, str],
        silent: set[str],
        max_silence: float | None,
    ) -> Region:
        def start(state: State) -> RegionRecord:
            for abandoned in self._abandoned.copy():
                _history.end_region(state, *abandoned)
            if wanted.name and not state.named(wanted.name):
                if max_silence is None and _conflicts.displaced(state, wanted.name):
                    raise RegionExists(f"alloc of {wanted.name!r}: a region has that name")
                self._health.reports.check_complete(state, wanted)
            return reserve(self._site, wanted, device, avoid, silent, state)

        def finish(state: State) -> None:
            state.regions[wanted.id] = replace(region._client.listed(state), ready=True)

        with ExitStack() as on_failure:
            lenders: set[str] = set()
            on_failure.callback(self._abandon, wanted.id, lenders)
            record = self._directory.change(start)
            lenders |= record.lenders
            # Silent lenders come last, so a region that has one cannot do without it.
            has_choice = all(p.lender not in silent for s in record.stripes for p in s.copies)
            region = self._attach(record, "rwa", max_silence, has_choice=has_choice)
            on_failure.callback(region.close)
            self._directory.change(finish)
            on_failure.pop_all()
        return region

    def _attach(
        self,
        record: RegionRecord,
        access: str,
        max_silence: float | None,
        *,
        has_choice: bool = False,
    ) -> Region:
        """has_choice: other lenders could take the place of a silent one, so do not wait for it."""
        client = RegionClient(self._health, record, self._lease, access, max_silence)
        region = self._regions[client.holder.id] = Region(client, self._release)
        try:
            limit = max_silence or (MAX_SILENCE if has_choice else None)
            if record.ready and record.copies > 1 and not limit:
                client.open()
            else:
                client.attach(range(len(record.stripes)), limit)
        except BaseException:
            if not record.ready:
                self._abandon(record.id)  # first, so that the lenders free it on detach
            region.close()
            raise
        client.ready = True
        return region

    def _release(self, region: Region) -> None:
        self._regions.pop(region._client.holder.id, None)
        if region.name is None:
            self._abandon(region.id, list(region._client.lenders))
        region._client.release()

    def _abandon(self, region: str, lenders: Collection[str] = ()) -> None:
        limit = _POLL_INTERVAL if self._abandoned else MAX_SILENCE
        try:
            self._directory.change(lambda state: _history.end_region(state, region, lenders), limit)
        except Error:
            self._abandoned.append((region, lenders))

    def _await(self, name: str, max_silence: float | None) -> RegionRecord | None:
        """The region of that name, once it is made."""
        waited, state = Stopwatch(), self._state()
        # A cache, which is what gives `max_silence`, can use either region.
        if max_silence is None and _conflicts.displaced(state, name):
            # A lender may have yet to say that one of them was deleted.
            self._health.reports.settle()
            self._directory.change(partial(_conflicts.settle, name))
            state = self._state()
        while (record := state.named(name)) and not record.ready:
            if max_silence is not None:
                # It is its lenders that free the name if its creator has died.
                lenders = [state.lenders[key].peer for key in state.live_lenders(record)]
                for peer in record.creator, *lenders:
                    self._health.probe(peer, max_silence)
            if waited.read() > self._rpc.timeout:
                raise Timeout(
                    f"region {name!r}: {record.creator.label} has been making it for "
                    f"{self._rpc.timeout:g} s; resume or end that, or delete it"
                )
            time.sleep(_POLL_INTERVAL)
            state = self._state()
        return record

    def _find(self, action: str, state: State, region: str) -> RegionRecord:
        checked_name("a region's name", region)
        if (record := state.named(region) or state.regions.get(region)) is None:
            raise self._no_region(action, region)
        return record

    def _no_region(self, action: str, name: str) -> RegionNotFound:
        return RegionNotFound(
            f"{action}: the pool {self.name!r} has no region {name!r}; see `softub pool list`"
        )

    def _counters(self) -> dict[str, dict[str, int]]:
        """Those of each lender that answers, by its name. One of softub 0.1 has none."""
        statuses, lenders = self._health.statuses(), self._state().lenders
        known = statuses.keys() & lenders.keys()
        return {lenders[key].name: statuses[key].get("counters", {}) for key in known}

    def _hot_pages(self, region: str, count: int) -> list[tuple[int, int]]:
        state = self._state()
        return _access_counts.hottest(self._rpc, state, self._find("hot", state, region), count)

    def _dispatch(self, method: Callable[..., None], holder: str, **fields: Any) -> None:
        """Run a lender's request on the handle that it names."""
        if (region := self._regions.get(holder)) is None or region._client.ended:
            raise LeaseExpired("that handle is closed")
        method(region, **fields)

    def _housekeeping(self) -> None:
        report_at = time.monotonic() + _REPORT_INTERVAL
        while not self._closed.wait(_FOLLOW_INTERVAL):
            regions = list(self._regions.values())
            # These never wait out the grace, so they would not learn that a lender is given up.
            if clients := [r._client for r in regions if r._client.max_silence is not None]:
                with suppress(Error):
                    state = self._directory.read(MAX_SILENCE)
                    for client in clients:
                        client.follow(state)
            if time.monotonic() < report_at:
                continue
            report_at = time.monotonic() + _REPORT_INTERVAL
            for _ in range(len(self._abandoned)):
                # It stays meanwhile, so that an `alloc` can have its room.
                self._abandon(*self._abandoned[0])
                self._abandoned.popleft()
            for region in regions:
                with suppress(Error):
                    region._report()

    def __repr__(self) -> str:
        return f"<Pool {self.name!r}{', closed' if self._closed.is_set() else ''}>"


def _setting(given: str | None, variable: str) -> str:
    return os.environ.get(variable) or "default" if given is None else given
