"""A host's hold on a model: registers, DMA mappings and interrupts."""

import operator
import secrets
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Literal

from softub._base import (
    AccessDenied,
    Closed,
    Error,
    LimitReached,
    Opcode,
    RequestFailed,
    Resource,
    Timeout,
    public,
)
from softub._core import Data, Wait, _native, deadline_after, rights_of, seconds_of, take_error
from softub.hostdev import _layout as at
from softub.hostdev import _wire
from softub.hostdev._layout import Kind
from softub.hostdev._register import Register

if TYPE_CHECKING:
    from softub.hostdev._function import Function


MAX_MAPPINGS = 65_536


@public("softub.hostdev")
class Mapping(Resource):
    """Memory of the host that a model may reach by DMA. Get one from `Claim.map`."""

    def __init__(self, claim: "Claim", memory: _native.Buffer, access: str) -> None:
        self._claim = claim
        self._address, self._size, self._access = memory.address, memory.size, access
        self._key = object()
        host = claim._target.host
        host._native.charge(memory.size)
        # The device keeps it alive for as long as its UMMU may point there.
        host._lent[self._key] = memory
        try:
            claim._mailbox.map(memory, rights_of(access))
        except BaseException:
            self._release()
            raise
        claim._mappings.add(self)

    @property
    def address(self) -> int:
        """What the model knows its first byte by."""
        return self._address

    @property
    def size(self) -> int:
        return self._size

    def close(self) -> None:
        """Unmap it. Once this returns, the model neither reads nor changes it."""
        with suppress(KeyError):
            self._claim._mappings.remove(self)
            self._claim._mailbox.unmap(self._claim._target.host._lent[self._key])
            self._release()

    def _release(self) -> None:
        host = self._claim._target.host
        with suppress(Closed):
            host._native.refund(self._size)
            host._lent.pop(self._key, None)

    def __repr__(self) -> str:
        return f"<Mapping of {self._size:,} bytes, {self._access!r}>"


@public("softub.hostdev")
class Claim(Resource):
    """The use of a model, by one host. Get one from `Function.claim`. Any thread may use it."""

    _closed: bool
    _mailbox: _native.Mailbox

    def __init__(self, function: "Function") -> None:
        self._function = function
        self._target = target = function._target
        host = target.host
        for other in list(host._close_first):
            if isinstance(other, Claim) and other._target.eid == target.eid and not other._closed:
                raise AccessDenied(f"claim on {target.name}: this host has it already; close that")
        self._mappings: set[Mapping] = set()
        # The vectors that have come since they were last waited for, oldest first.
        self._raised: dict[int, None] = {}
        self._raised_lock = threading.Lock()
        self._masked = 0
        self._mask_lock = threading.Lock()
        self._closed = self._silent = False

        token = at.TOKEN.unpack(target.ask("claim", Kind.TOKEN_CHECK, target.claim_pdu(True)))
        self._space = _wire.Space(host, target.eid, *token)
        token_value = secrets.randbits(32)
        self._mailbox = _native.Mailbox(host._native, False, token_value)
        host._close_first.add(self)
        try:
            for address, value in (
                (at.HOST_TOKEN_VALUE, token_value),
                (at.DMA_TOKEN_ID, self._mailbox.id),
                (at.INTERRUPT_TOKEN_ID, self._mailbox.id),
                (at.INTERRUPT_ID, self._mailbox.id),
                (at.RESOURCE_ACCESS, 1),
                (at.BUS_ACCESS, 1),
                (at.INTERRUPTS_ON, 1),
            ):
                target.write("claim", address, value)
        except BaseException:
            self._silent = True
            self.close()
            raise

    @property
    def function(self) -> "Function":
        return self._function

    def read(self, register: Register | int, *, size: int | None = None) -> int:
        """Load a register, given as a `Register`, or as an offset and a size (4)."""
        register = _as_register(register, size)
        out = bytearray(register.size)
        self._access(Opcode.READ, register, out)
        return int.from_bytes(out, "little")

    def write(self, register: Register | int, value: int, *, size: int | None = None) -> None:
        """Store to a register, and return when the model has taken the value."""
        register = _as_register(register, size)
        data = register._checked(value).to_bytes(register.size, "little")
        self._access(Opcode.WRITE, register, data)

    def map(self, buffer: Data, access: Literal["r", "w", "rw"] = "rw") -> Mapping:
        """Let the model read `buffer` ("r"), write it ("w") or both, until that is closed."""
        self._check_open()
        if access not in ("r", "w", "rw"):
            raise ValueError(f"access must be 'r', 'w' or 'rw', got {access!r}")
        if len(self._mappings) >= MAX_MAPPINGS:
            raise LimitReached(
                f"map for {self._target.name}: a claim has at most {MAX_MAPPINGS:,} mappings; "
                "close one, or map larger buffers"
            )
        memory = _native.Buffer.borrow(buffer, access != "r", lasting=True)
        if memory.size == 0 or memory.is_cached:
            raise ValueError("cannot map an empty buffer, or a cached window")
        try:
            return Mapping(self, memory, access)
        except ValueError:
            raise ValueError(
                f"cannot map {memory.size:,} bytes for {self._target.name}: some are mapped for it "
                "already; use that mapping, or close it first"
            ) from None

    def wait(self, *vectors: int, timeout: Wait = ...) -> int:
        """Wait for an interrupt on one of `vectors`, or on any, and return its vector.

        Those that a vector had since it was last returned count as one.
        """
        self._bits(vectors)
        host = self._target.host
        timeout = seconds_of(timeout, host.timeout)
        deadline = deadline_after(timeout, host._clock.now())
        what = f"wait for vector {' or '.join(map(str, vectors))}"
        what = what if vectors else "wait for an interrupt"
        present, quiet = True, False
        while True:
            self._check_open()
            arrivals = self._mailbox.arrivals
            vector = self._take_interrupt(vectors)
            if vector == at.BACKGROUND:
                raise self._target.failure(what, at.BACKGROUND)
            if vector is not None:
                return vector
            if not present:
                raise self._target.lost(what)
            left = deadline - host._clock.now()
            if quiet and not (present := self._target.is_present()):
                continue  # its last interrupt may have come meanwhile
            if left <= 0:
                masked = self._masked & (self._bits(vectors) or -1)
                advice = "unmask it" if masked else "wait longer, or check that it does not hang"
                raise Timeout(
                    f"{what} on {self._target.name}: none came in {timeout:g} s; {advice}"
                )
            pause = min(left, host.timeout / 16, _wire.LOOK_EVERY)
            self._mailbox.wait(arrivals, max(pause, host._clock.grain))
            quiet = self._mailbox.arrivals == arrivals

    def mask(self, *vectors: int) -> None:
        """Have the model hold these vectors back, or all of them."""
        self._set_mask("mask", vectors, True)

    def unmask(self, *vectors: int) -> None:
        """Let them through again, with one interrupt for each that is pending."""
        self._set_mask("unmask", vectors, False)

    @property
    def pending(self) -> list[int]:
        """The vectors that the model is holding back."""
        self._check_open()
        bits = self._target.read(at.PENDING)
        return [vector for vector in range(at.MAX_VECTORS) if bits >> vector & 1]

    def close(self) -> None:
        """Reset the model for its next host, and unmap everything."""
        host = self._target.host
        if self._closed or host._native.inherited:
            return
        self._closed = True
        try:
            # First, so that work which the model has begun can end without a fault.
            release = _wire.Request(
                self._target.eid, Kind.TOKEN_CHECK, self._target.claim_pdu(False)
            )
            with suppress(Error):
                _wire.ask(host, [release], 0 if self._silent else host.timeout)
        finally:
            self._mailbox.close()
            for mapping in list(self._mappings):
                mapping.close()

    def __repr__(self) -> str:
        return f"<Claim on {self._target.name}{', closed' if self._closed else ''}>"

    def _check_open(self) -> None:
        if self._closed:
            raise Closed(f"the claim on {self._target.name} is closed; claim it again")

    def _access(self, opcode: int, register: Register, data: Data) -> None:
        self._check_open()
        completion = self._space.call(opcode, data, register.offset)
        self._silent = completion.status == "ack_timeout"
        if completion.ok:
            return
        verb = "read" if opcode == Opcode.READ else "write"
        what = f"{verb} of {register}"
        if self._silent:
            raise self._target.lost(what)
        if completion.status == "rem_access_abort":
            raise self._target.failure(what, register.offset)
        if completion.status == "rem_unsupported_req":
            raise RequestFailed(
                f"{what} on {self._target.name}: it has no register of {register.size} bytes there "
                f"that a host may {verb}; check the offset, the size and the register's access"
            )
        raise take_error(completion)

    def _take_interrupt(self, vectors: tuple[int, ...]) -> int | None:
        with self._raised_lock:
            while mail := self._mailbox.take():
                if mail.opcode == Opcode.WRITE:
                    vector: int = at.INTERRUPT.unpack(mail.payload)[1]
                    if vector < self._function.vectors or vector == at.BACKGROUND:
                        self._raised[vector] = None
            for vector in self._raised:
                if not vectors or vector in vectors or vector == at.BACKGROUND:
                    del self._raised[vector]
                    return vector
        return None

    def _bits(self, vectors: tuple[int, ...]) -> int:
        for vector in vectors:
            if not 0 <= operator.index(vector) < self._function.vectors:
                raise ValueError(
                    f"there is no vector {vector}: {self._target.name} has {self._function.vectors}"
                )
        return sum(1 << vector for vector in set(vectors))

    def _set_mask(self, what: str, vectors: tuple[int, ...], masked: bool) -> None:
        self._check_open()
        bits = self._bits(vectors) or (1 << self._function.vectors) - 1
        with self._mask_lock:
            mask = self._masked | bits if masked else self._masked & ~bits
            self._target.write(what, at.MASK, mask)
            self._masked = mask


def _as_register(register: Register | int, size: int | None) -> Register:
    if not isinstance(register, Register):
        return Register(register, 4 if size is None else size)
    if size not in (None, register.size):
        raise ValueError(f"{register} has {register.size} bytes, not {size}; leave the size out")
    return register
