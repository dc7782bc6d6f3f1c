"""Regions: borrowed memory, as one range of bytes."""

import operator
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Literal

from softub._base import AccessDenied, Error, Resource, Unsupported, public
from softub._core import (
    HOST,
    AcceleratorBuffer,
    AddressRanges,
    Atomic,
    Buffer,
    Data,
    PageCounts,
    Pieces,
    Plan,
    RemoteSegment,
    SharedWindow,
    Window,
    encode_atomic,
    opcodes,
    plan_of,
)
from softub.memory._pool._borrower import _atomics, _batch
from softub.memory._pool._borrower._client import RegionClient
from softub.memory._pool._borrower._mapping import Mappings, RegionWindow
from softub.memory._pool._borrower._ordering import LocalOrder, Order
from softub.memory._pool._borrower._pause import Pause
from softub.memory._pool._borrower._replicated_window import ReplicatedWindow
from softub.memory._pool._borrower._shared_order import SharedOrder
from softub.memory._pool._borrower._views import Views
from softub.memory._pool._peers import _access_counts
from softub.memory._pool._peers._calls import MAX_SILENCE
from softub.memory._pool._records._state import PAGE

_ACTIONS = {opcodes.READ: "read", opcodes.WRITE: "write"}


@public("softub.memory")
class Region(Resource):
    """Memory of a pool. Get one from `Pool.alloc` or `Pool.open`.

    Each call returns when it has taken effect on every copy. It waits while its bytes are moving.
    """

    def __init__(self, client: RegionClient, on_close: Callable[["Region"], None]) -> None:
        self._client = client
        self._device = client.rpc.device
        self._on_close = on_close
        self._size = client.record.size
        self._kind = client.record.kind
        self._starts = [stripe.offset for stripe in client.stripes]
        self._stripes = AddressRanges([(stripe.offset, stripe.nbytes) for stripe in client.stripes])
        self._lock = threading.Lock()
        self._reporting = threading.Lock()
        self._touches = PageCounts(PAGE)
        self._closed = False
        self._pauses: dict[int, Pause] = {}
        self._order: Order | None = None
        if client.record.copies > 1:
            self._order = SharedOrder(client) if self.name else LocalOrder(client)
        self._mappings = Mappings(client, self._touches)
        self._views = Views(client)
        self._writers = self._mappings.writers

    @property
    def id(self) -> str:
        """What `Pool.describe` and `Pool.delete` know it by, whether or not it has a name."""
        return self._client.record.id

    @property
    def name(self) -> str | None:
        return self._client.record.name

    @property
    def size(self) -> int:
        return self._size

    @property
    def copies(self) -> int:
        """How many copies the pool keeps of each byte."""
        return self._client.record.copies

    @property
    def created(self) -> bool:
        """Whether the call that gave this handle made the region, which then was all zeros."""
        return not self._client.record.ready

    @property
    def access(self) -> str:
        return self._client.access

    @property
    def device(self) -> str:
        """The kind of its memory: "cpu" or "cuda"."""
        return self._kind

    @property
    def on_accelerator(self) -> bool:
        return self._kind != HOST

    def write(self, data: Data, offset: int = 0) -> None:
        """Copy `data` into the region."""
        self._run(plan_of(opcodes.WRITE, [(offset, data)]), by_stripe=True)

    def read(self, nbytes: int, offset: int = 0) -> bytes:
        """Return `nbytes` of the region."""
        self._check("read", "r", offset, nbytes)
        result, out = Buffer.blank_bytes(nbytes)
        self.read_into(out, offset)
        return result

    def read_into(self, out: Data, offset: int = 0) -> None:
        """Fill `out` from the region."""
        self._run(plan_of(opcodes.READ, [(offset, out)]), by_stripe=True)

    def write_many(self, pieces: Pieces) -> None:
        """`write` each `(offset, data)`, all in flight together. In an overlap, the later wins."""
        self._run(plan_of(opcodes.WRITE, pieces))

    def read_many(self, pieces: Pieces) -> None:
        """`read_into` each `(offset, out)`, all in flight together."""
        self._run(plan_of(opcodes.READ, pieces))

    def fetch_add(self, offset: int, value: int) -> int:
        """Add to the 8 bytes at `offset`, atomically, and return their old value."""
        return self.atomic("add", offset, value)

    def compare_swap(self, offset: int, expected: int, desired: int) -> int:
        """Store `desired` at `offset` if its 8 bytes hold `expected`; return their old value."""
        return self.atomic("compare_swap", offset, desired, expected=expected)

    def atomic(
        self, op: Atomic, offset: int, value: int, *, expected: int | None = None, width: int = 8
    ) -> int:
        """As `RemoteSegment.atomic`."""
        self._refuse_on_gpu("atomic")
        offset = self._check("atomic", "a", offset, width)
        index = bisect_right(self._starts, offset) - 1
        start = offset - self._starts[index]
        self._touches.add(offset // PAGE, 1)
        apply = partial(_atomics.on_copy, self._client, op, start, value, expected, width)
        if self._order is None:
            return self._client.run(index, apply)
        encode_atomic(op, 0, offset, value, expected, width)  # a mistake must not cost a resync
        work = partial(_atomics.run, self._client, index, start, width, apply)
        with self._client.using([index]):
            return self._order.write([index], offset, offset + width, work, atomic=True)

    def heal(self, offset: int = 0, nbytes: int | None = None) -> None:
        """Accept what the lenders have for bytes that were poisoned when a window was lost."""
        nbytes = self._size - offset if nbytes is None else nbytes
        offset = self._check("heal", "w", offset, nbytes)
        # No other region has coherent windows.
        if self._order is None and self._kind == HOST:
            for index, start, length in self._parts(offset, nbytes):
                self._client.run(index, partial(RemoteSegment.heal, offset=start, nbytes=length))

    def map(
        self,
        offset: int = 0,
        nbytes: int | None = None,
        *,
        max_resident: int | None = None,
        kind: Literal["shared", "paged", "explicit"] | None = None,
        strict: bool = False,
        coherent: bool = True,
    ) -> Window:
        """As `RemoteSegment.map`. The window stays open until it or the region is closed."""
        options = {"max_resident": max_resident, "kind": kind, "strict": strict}
        return self._map(offset, nbytes, "always" if coherent else "never", **options)

    def _map(self, offset: int, nbytes: int | None, coherence: str, **options: Any) -> Window:
        self._refuse_on_gpu("map")
        options["coherence"] = coherence
        nbytes = self._size - offset if nbytes is None else nbytes
        offset = self._check("map", "r", offset, nbytes)
        make = partial(ReplicatedWindow, self._order) if self._order else RegionWindow
        return self._mappings.open(make, list(self._parts(offset, nbytes)), offset, options)

    def share(
        self,
        *,
        lease: float | None = None,
        max_resident: int | None = None,
        kind: Literal["shared", "paged", "explicit"] | None = None,
        strict: bool = False,
    ) -> SharedWindow:
        """As `RemoteSegment.share`."""
        return SharedWindow(self, lease=lease, max_resident=max_resident, kind=kind, strict=strict)

    def view(self, offset: int = 0, nbytes: int | None = None) -> AcceleratorBuffer:
        """The GPU memory itself, for kernels to use. Its lender must be on this host.

        It lasts until it and every tensor made from it are dropped, even past `close`. Meanwhile
        the bytes do not move, and are not freed.
        """
        nbytes = self._size - offset if nbytes is None else nbytes
        offset = self._check("view", "rw", offset, nbytes)
        if not (parts := list(self._parts(offset, nbytes))):
            raise ValueError("a view has 1 byte or more")
        if not self.on_accelerator:
            problem = "it is in host memory; use map(), or allocate with device='cuda'"
        elif self._client.record.copies > 1:
            problem = "stores would reach only one of its two copies; allocate with copies=1"
        elif len(parts) > 1:
            problem = (
                f"the range spans lenders, which change at offset {self._starts[parts[1][0]]:,}; "
                "take a view of each side"
            )
        else:
            return self._views.open(*parts[0])
        raise Unsupported(f"view of region {self._client.record.label!r}: {problem}")

    def tensor(self, dtype: Any = None, shape: int | Sequence[int] | None = None) -> Any:
        """A `view` of all of it, as a torch CUDA tensor: by default, a row of uint8."""
        return self.view().tensor(dtype, shape)

    def hot_pages(self, count: int = 10) -> list[tuple[int, int]]:
        """The offsets of the 1 MiB pages that borrowers have used most, each with its count."""
        self._check("hot_pages", "", 0, 0)
        client, state = self._client, self._client.directory.read()
        return _access_counts.hottest(client.rpc, state, client.listed(state), count)

    def close(self) -> None:
        """Close its windows, and let go of it. A region with no name goes back to the pool."""
        with self._lock:
            closed, self._closed = self._closed, True
        if closed or self._device._native.inherited:
            return
        with ExitStack() as stack:
            stack.callback(self._on_close, self)
            stack.callback(self._keep_arrays)
            stack.callback(self._report if self.name else lambda: None)
            stack.callback(self._views.close)
            self._mappings.close()

    def _keep_arrays(self) -> None:
        with self._impatient(MAX_SILENCE):
            self._mappings.heirs.keep(self.read_into)

    def _check(self, action: str, right: str, offset: int, nbytes: int) -> int:
        self._device._native.check_open()
        self._client.check()
        offset = operator.index(offset)
        if operator.index(nbytes) < 0 <= offset <= self._size:
            raise ValueError(f"nbytes must be 0 or more, got {nbytes}")
        if right not in self._client.access:
            problem = f"it was opened with access={self.access!r}"
        elif not 0 <= offset <= offset + nbytes <= self._size:
            problem = f"that is outside its {self._size:,} bytes"
        else:
            return offset
        raise AccessDenied(
            f"{action} of {nbytes:,} bytes at offset {offset:,} in region "
            f"{self._client.record.label!r}: {problem}"
        )

    def _refuse_on_gpu(self, action: str) -> None:
        if self._kind != HOST:
            raise Unsupported(
                f"{action} in region {self._client.record.label!r}: GPU memory has no windows or "
                "atomics; use read, write or view, or a region in host memory"
            )

    def _parts(self, offset: int, nbytes: int) -> Iterator[tuple[int, int, int]]:
        """Each stripe that a range crosses, the offset within it, and the bytes there."""
        index = bisect_right(self._starts, offset) - 1
        while nbytes:
            start = offset - self._starts[index]
            length = min(nbytes, self._client.stripes[index].nbytes - start)
            yield index, start, length
            index, offset, nbytes = index + 1, offset + length, nbytes - length

    @contextmanager
    def _copies(self, offset: int, nbytes: int | None) -> Iterator[list[tuple[int, RemoteSegment]]]:
        """Every import that has some of a range, and where it starts. None moves meanwhile."""
        indexes = [index for index, _, _ in self._parts(offset, nbytes or self._size - offset)]
        with self._client.using(indexes):
            self._client.check()
            stripes = [self._client.stripes[index] for index in indexes]
            yield [(stripe.offset, copy) for stripe in stripes for copy in stripe.copies.values()]

    @contextmanager
    def _impatient(self, seconds: float) -> Iterator[None]:
        """Have this thread's calls raise Timeout where they would wait longer for a lender."""
        patience = self._client.patience
        before, patience.seconds = patience.seconds, seconds
        try:
            yield
        finally:
            patience.seconds = before

    def _run(self, plan: Plan, *, by_stripe: bool = False) -> None:
        """Check every piece, and only then count and run them.

        by_stripe: uses one stripe at a time, so that the last byte lands last, and a long call
            keeps no other stripe from moving.
        """
        action = _ACTIONS.get(plan.opcode, "atomic")
        self._check(action, action[0], *plan.piece_to_check(self._size))
        self._touches.add_plan(plan)
        placed = plan.place(self._stripes)
        groups = [indexes := placed.targets()]
        if by_stripe and len(indexes) > 1:
            _batch.check_overlap(self._client, placed, indexes)
            groups = [[index] for index in indexes]
        for group in groups:
            if self._order is None:
                _batch.run(self._client, placed, group)
            elif group:
                self._order.run(placed, group, *plan.span())

    def _report(self, sample: bool = False) -> None:
        """Send the access counts to the lenders. Those for a lost lender are dropped."""
        # Whoever asks must not be told that all is sent while another thread is sending it.
        with self._reporting:
            self._mappings.collect_counts(sample)
            self._send_counts()

    def _send_counts(self) -> None:
        touches = self._touches.take()
        if not touches or self._client.ended:
            return
        by_lender = defaultdict(list)
        for page, count in touches.items():
            stripe = self._client.stripes[bisect_right(self._starts, page * PAGE) - 1]
            replica = next(iter(stripe.copies))
            by_lender[replica.lender].append((replica.id, page, count))
        client = self._client
        with suppress(Error):
            lenders = client.directory.read(MAX_SILENCE).lenders
            for key in by_lender.keys() & lenders.keys():
                counts = by_lender[key]
                _access_counts.report(client.health, lenders[key], counts, client.max_silence)

    def _pause(self, index: int, target: str) -> None:
        self._pauses[index] = Pause(self._client, index, target, self._mappings, self._order)

    def _refresh(self) -> None:
        """Stop using the copies that other handles have dropped."""
        self._client.follow_drops()
        self._mappings.leave_dropped()

    def _resume(self, index: int) -> None:
        if pause := self._pauses.pop(index, None):
            pause.finish()

    def __repr__(self) -> str:
        return f"<Region {self._client.record.label!r} of {self._size:,} bytes>"
