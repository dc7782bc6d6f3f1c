"""Imported segments and Jetties."""

import functools
import operator
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv6Address
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from softub._base import AccessDenied, Closed, PathUnavailable, Timeout, Unsupported, public
from softub._core import _native, _opcodes, _reductions, _waiting
from softub._core._accelerator import AcceleratorBuffer, is_tagged
from softub._core._buffers import Data
from softub._core._completion import Completion
from softub._core._executor import Pieces, execute_on, take_error
from softub._core._network import eid_address
from softub._core._opcodes import Atomic, as_offset, encode_atomic
from softub._core._reductions import Reduction
from softub._core._ticket import Ticket, rights_of

if TYPE_CHECKING:
    from softub._core._device import Device
    from softub._core._window._opening import Coherence
    from softub._core._window._ownership import SharedWindow
    from softub._core._window._uncached import Uncached
    from softub._core._window._window import Window


@functools.lru_cache(256)
def _numbers_of(eid: str, access: str) -> tuple[int, int]:
    return int(IPv6Address(eid)), rights_of(access) if access else 0


class _Import(_native.Remote):
    __slots__ = ("_connected", "_device", "_path", "_reason", "_ticket")
    _path: Literal["direct", "wire"]
    _reason: str

    def __init__(
        self, device: "Device", ticket: Ticket, timeout: float | None, *, connect: bool = True
    ) -> None:
        """Without `connect` it does not wait, and has no `path`. Its first request connects."""
        eid, rights = _numbers_of(ticket.eid, ticket.access)
        super().__init__(
            device._native, eid, ticket.id, ticket.token_value, ticket.address, ticket.size, rights
        )
        self._device = device
        self._ticket = ticket
        self._connected = not connect
        if connect:
            self._connect([self], timeout)

    @property
    def _peer(self) -> str:
        return eid_address(int(IPv6Address(self._ticket.eid)))

    @property
    def path(self) -> Literal["direct", "wire"]:
        return self._path

    @property
    def reason(self) -> str:
        """Why it took that path, and how bytes move on it."""
        with suppress(Closed):
            self._reason = self._settle()[1]
        return self._reason

    def close(self) -> None:
        """Stop using it. Requests already posted go on."""
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _beside(self, tickets: Sequence[Ticket], timeout: float) -> list[Self]:
        """Import more from the same Home. Only the direct path has anything to set up for each."""
        imports = [type(self)(self._device, ticket, None, connect=False) for ticket in tickets]
        if self._path == "direct":
            self._connect(imports, timeout)
        else:
            for each in imports:
                each._share_routes(self)
                each._path, each._reason = self._path, self._reason
        return imports

    def _connect(self, imports: Sequence[Self], timeout: float | None) -> None:
        done = self._probe(imports, timeout)
        if any(completion._channel_lost for completion in done):
            done = self._probe(imports, timeout)
        for each, completion in zip(imports, done, strict=True):
            if completion.error is not None:
                raise take_error(completion)
            each._connected = True
            each._path, each._reason = each._settle()

    def _probe(self, imports: Sequence[Self], timeout: float | None) -> list[Completion]:
        # A write of no bytes needs no token. It sets the path up and shows that the peer is there.
        # It is not one of the program's requests, so injection rules neither count nor fail it.
        jetty = self._device._private_jetty(injectable=False, depth=len(imports))
        try:
            for each in imports:
                jetty._post(each, _opcodes.WRITE, b"", 0, None, 0, False, True)
            done = jetty._collector._wait(len(imports), _waiting.checked_timeout(timeout))
        finally:
            jetty._close()
        if len(done) < len(imports):
            raise Timeout(
                f"import of a {self._ticket.kind} on {self._peer}: no answer came in {timeout:g} "
                "s; check that it is running and that packets reach it, or wait longer"
            )
        return done

    def _call(
        self, opcode: int, data: Data, offset: int, function: int = 0, bypass: bool = False
    ) -> Completion:
        device = self._device
        spares = device._spare_bypass_jetties if bypass else device._spare_jetties
        try:
            jetty = spares.pop()
        except IndexError:
            jetty = device._private_jetty("bypass" if bypass else "rtp")
        try:
            completion = jetty._call(self, opcode, data, offset, function)
        except BaseException:
            jetty._close()  # so that nothing touches `data` after an interrupt
            raise
        spares.append(jetty)
        if completion.error is not None:
            raise take_error(completion)
        return completion

    async def _call_async(
        self, opcode: int, data: Data, offset: int, function: int = 0
    ) -> Completion:
        jetty = self._device._private_jetty()
        try:
            jetty._post(self, opcode, data, offset, None, 0, False, True, function)
            (completion,) = await _waiting.completions(self._device._native, jetty._collector, 1)
        finally:
            jetty._close()
        if completion.error is not None:
            raise take_error(completion)
        return completion


@public("softub")
class RemoteJetty(_Import):
    """Another device's Jetty, to send to. Get one from `Device.import_jetty`."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<RemoteJetty {self._ticket.id} on {self._peer}>"


@public("softub")
class RemoteSegment(_Import):
    """Another device's memory. Get one from `Device.import_segment`.

    Each call returns when it has taken effect at the Home, and raises PeerLost if the Home is
    silent for the device's timeout. One that fails or is interrupted may have partly run, but
    does nothing more once it has raised, here or at the Home.
    """

    __slots__ = ()

    @property
    def size(self) -> int:
        return self._ticket.size

    @property
    def access(self) -> str:
        return self._ticket.access

    @property
    def on_accelerator(self) -> bool:
        """Whether it is a GPU's memory, which has no windows, atomics or reductions."""
        return is_tagged(self._ticket.address)

    def write(self, data: Data, offset: int = 0) -> None:
        """Copy `data` into the segment. Its last byte lands after all the others."""
        self._call(_opcodes.WRITE, data, as_offset(offset))

    def read(self, nbytes: int, offset: int = 0) -> bytes:
        """Return `nbytes` of the segment."""
        result, out = self._blank(nbytes, offset)
        self._call(_opcodes.READ, out, as_offset(offset))
        return result

    def read_into(self, out: Data, offset: int = 0) -> None:
        """Fill `out` from the segment."""
        self._call(_opcodes.READ, out, as_offset(offset))

    def write_many(self, pieces: Pieces) -> None:
        """`write` each `(offset, data)`, all in flight together. In an overlap, the later wins.

        All are checked before any starts. After any other error, any of them may have run.
        """
        execute_on(self, _opcodes.WRITE, pieces)

    def read_many(self, pieces: Pieces) -> None:
        """`read_into` each `(offset, out)`, all in flight together."""
        execute_on(self, _opcodes.READ, pieces)

    def write_reduce(
        self, data: Data, offset: int = 0, op: Reduction = "sum", *, dtype: str | None = None
    ) -> None:
        """Have the Home combine `data` with the elements in the segment, exactly once.

        `dtype` names their type, as in "bfloat16", if it is not that of `data`.
        """
        reduction = _reductions.for_request(op, data, dtype)
        self._call(_opcodes.WRITE, data, as_offset(offset), reduction)

    def read_reduce(
        self, out: Data, offset: int = 0, op: Reduction = "sum", *, dtype: str | None = None
    ) -> None:
        """Combine elements of the segment with those in `out`, exactly once."""
        self._call(_opcodes.READ, out, as_offset(offset), _reductions.for_request(op, out, dtype))

    def fetch_add(self, offset: int, value: int) -> int:
        """Add to the 8 bytes at `offset`, atomically, and return their old value."""
        return self.atomic("add", offset, value)

    def compare_swap(self, offset: int, expected: int, desired: int) -> int:
        """Store `desired` at `offset` if its 8 bytes hold `expected`; return their old value."""
        return self.atomic("compare_swap", offset, desired, expected=expected)

    def atomic(
        self, op: Atomic, offset: int, value: int, *, expected: int | None = None, width: int = 8
    ) -> int:
        """Apply any atomic to `width` bytes, low byte first; return their old value, unsigned."""
        request = encode_atomic(op, self._ticket.address, offset, value, expected, width)
        return cast("int", self._call(*request).value)

    def map(
        self,
        offset: int = 0,
        nbytes: int | None = None,
        *,
        max_resident: int | None = None,
        kind: Literal["shared", "paged", "explicit"] | None = None,
        strict: bool = False,
        coherent: bool = True,
    ) -> "Window":
        """Put the segment, or a part of it, at local addresses for loads and stores.

        max_resident: the most local memory that it takes if it is a cache.
        kind: insists on one kind of window. By default it is the first that can be had.
        strict: makes it a cache that is not coherent, and reports accesses outside `Window.own`.
        coherent: if false, it is a cache that others' stores reach only at `Window.invalidate`, and
            whose own reach them only at `Window.flush`.
        """
        options = {"max_resident": max_resident, "kind": kind, "strict": strict}
        return self._map(offset, nbytes, "always" if coherent else "never", **options)

    def _map(
        self, offset: int, nbytes: int | None, coherence: "Coherence", **options: Any
    ) -> "Window":
        from softub._core._window._opening import Extent
        from softub._core._window._window import Window

        extent = Extent((self,), offset, self.size - offset if nbytes is None else nbytes)
        return Window(self._device, [extent], coherence=coherence, **options)

    def heal(self, offset: int = 0, nbytes: int | None = None) -> None:
        """Accept what the Home has for bytes that were poisoned when a window was lost."""
        from softub._core._window._poison import heal

        offset = operator.index(offset)
        heal(self, offset, self.size - offset if nbytes is None else operator.index(nbytes))

    def view(self, offset: int = 0, nbytes: int | None = None) -> AcceleratorBuffer:
        """The Home's own GPU memory, from `alloc` on this host, for kernels to load and store.

        It cannot be taken back, so the Home's `revoke` and `close` wait until it is dropped, with
        every tensor that was made from it.
        """
        offset = operator.index(offset)
        nbytes = self.size - offset if nbytes is None else operator.index(nbytes)
        what = f"view of {nbytes:,} bytes at offset {offset:,} on {self._peer}"
        if not self.on_accelerator:
            raise Unsupported(f"{what}: a view is of GPU memory; use map() for host memory")
        if not 0 <= offset < offset + nbytes <= self.size:
            raise AccessDenied(f"{what}: a view has 1 or more of the ticket's {self.size:,} bytes")
        if not {"r", "w"} <= set(self.access):
            raise AccessDenied(
                f"{what}: the ticket allows only {self.access!r}, and nothing keeps a kernel from "
                "loading or storing; ask the Home for one with 'rw'"
            )
        view = _native.view_remote(self, offset, nbytes)
        if isinstance(view, _native.Buffer):
            return AcceleratorBuffer(view)
        self.read(1, offset)  # which raises if the Home is lost, or refuses the ticket
        raise PathUnavailable(
            f"{what} cannot be had, because {view or 'its lease has ended'}; use reads and writes"
        )

    @property
    def uncached(self) -> "Uncached":
        """The same reads, writes and atomics as a CPU's: by TP bypass, on a managed fabric."""
        from softub._core._window._uncached import UncachedSegment

        return UncachedSegment(self)

    def share(
        self,
        *,
        lease: float | None = None,
        max_resident: int | None = None,
        kind: Literal["shared", "paged", "explicit"] | None = None,
        strict: bool = False,
    ) -> "SharedWindow":
        """Map it for nodes to take turns in: each range has one writer or many readers."""
        from softub._core._window._ownership import SharedWindow

        return SharedWindow(self, lease=lease, max_resident=max_resident, kind=kind, strict=strict)

    async def write_async(self, data: Data, offset: int = 0) -> None:
        """As `write`, for asyncio."""
        await self._call_async(_opcodes.WRITE, data, as_offset(offset))

    async def read_async(self, nbytes: int, offset: int = 0) -> bytes:
        """As `read`, for asyncio."""
        result, out = self._blank(nbytes, offset)
        await self._call_async(_opcodes.READ, out, as_offset(offset))
        return result

    async def read_into_async(self, out: Data, offset: int = 0) -> None:
        """As `read_into`, for asyncio."""
        await self._call_async(_opcodes.READ, out, as_offset(offset))

    async def atomic_async(
        self, op: Atomic, offset: int, value: int, *, expected: int | None = None, width: int = 8
    ) -> int:
        """As `atomic`, for asyncio."""
        request = encode_atomic(op, self._ticket.address, offset, value, expected, width)
        return cast("int", (await self._call_async(*request)).value)

    def _blank(self, nbytes: int, offset: int) -> tuple[bytes, _native.Buffer]:
        if operator.index(nbytes) < 0:
            raise ValueError(f"nbytes must be 0 or more, got {nbytes}")
        # Refused here, before that much memory is set aside for it.
        if nbytes > self.size:
            self._device._native.check_open()
            raise AccessDenied(
                f"read of {nbytes:,} bytes at offset {offset:,} on {self._peer}: that is outside "
                f"the {self.size:,} bytes that the ticket covers"
            )
        return _native.Buffer.blank_bytes(nbytes)

    def __repr__(self) -> str:
        return f"<RemoteSegment of {self.size:,} bytes, {self.access!r}, on {self._peer}>"
