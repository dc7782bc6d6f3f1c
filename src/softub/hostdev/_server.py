"""What runs a model: it answers the host's packets in order, and makes the model's own requests."""

import functools
import heapq
import itertools
import logging
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from softub._base import (
    AccessDenied,
    Closed,
    Error,
    LimitReached,
    Opcode,
    PeerLost,
    Resource,
    headers,
)
from softub._core import Data, Device, VirtualClock, _native, eid_address, take_error
from softub._management import SHORT_EID, Refusal, Status
from softub._management import messages as msg
from softub.hostdev import _layout as at
from softub.hostdev._config import ConfigSpace, User
from softub.hostdev._layout import Kind
from softub.hostdev._register import RegisterFile
from softub.hostdev._turns import ModelThread
from softub.hostdev._wire import Space

if TYPE_CHECKING:
    from softub.hostdev._model import Model

_log = logging.getLogger("softub.hostdev")

_STANDALONE_CONTROLLER = 1
_MAX_JOBS = 65_536
_LONGEST_WAIT = 3600.0
# CTP resends nothing, and a live node drops what a stopped device's ring of 1 MiB cannot hold.
_DMA_PIECE = 256 << 10


class Server(Resource):
    MAX_DMA = 256 << 20

    def __init__(self, model: "Model", registers: RegisterFile, device: Device) -> None:
        self._model = model
        self._name = type(model).__name__
        self._device = device
        self._registers = registers
        self._mailbox = _native.Mailbox(device._native, True, 0)
        kind = model.revision << 4 | _STANDALONE_CONTROLLER
        self._config = ConfigSpace(
            guid=model.vendor_id << 112 | model.device_id << 96 | kind << 88 | model.serial,
            eid=device._native.eid,
            cna=device._native.cna,
            upi=self._mailbox.upi,
            class_code=model.class_code,
            vectors=model.vectors,
        )
        # The host's, by its EID, TokenID and TokenValue. It has one for DMA and one for interrupts
        # at a time, but may rewrite them without end.
        self._space = functools.lru_cache(8)(functools.partial(Space, device))
        # Why the last access to each register failed, and the last work in the background.
        self._reasons: dict[int, str] = {}
        self._jobs: list[tuple[float, int, Callable[[], object]]] = []
        self._jobs_lock = threading.Lock()
        self._serials = itertools.count()
        self._thread = ModelThread(
            self._name,
            device,
            self._mailbox,
            work=self._run,
            cut_off=self._cut_off,
            max_turn=model.max_turn,
        )
        self._stopping = self.closed = False

    def start(self) -> None:
        self._device._close_first.add(self)
        self._thread.start()

    def close(self) -> None:
        if self.closed or self._device._native.inherited:
            return
        self._stopping = True
        if threading.current_thread() is not self._thread:
            with suppress(Closed):
                self._mailbox.stir()
            self._thread.finish()

    def later(self, work: Callable[[], object], delay: float) -> None:
        with self._jobs_lock:
            if len(self._jobs) >= _MAX_JOBS:
                raise LimitReached(
                    f"later: {self._name} already has {_MAX_JOBS:,} calls waiting; do more in each"
                )
            due = self._device._clock.now() + delay
            heapq.heappush(self._jobs, (due, next(self._serials), work))
        self._mailbox.stir()

    def sleep(self, seconds: float) -> None:
        self._mailbox.wait(None, seconds)

    def dma(self, opcode: int, address: int, data: Data, nbytes: int) -> None:
        verb = "read" if opcode == Opcode.READ else "write"
        what = f"DMA {verb} of {nbytes:,} bytes at {address:#x}"
        user = self._config.user
        if user is None or not self._config[at.BUS_ACCESS]:
            raise AccessDenied(f"{what}: no host has claimed {self._name} and allowed bus access")
        refusal = f"its driver has not mapped all of that with access {verb[0]!r}"
        pieces = [data]
        if nbytes > _DMA_PIECE and not isinstance(self._device._clock, VirtualClock):
            view = _native.Buffer.borrow(data, opcode == Opcode.READ).view()
            pieces = [view[start : start + _DMA_PIECE] for start in range(0, nbytes, _DMA_PIECE)]
        for n, piece in enumerate(pieces):
            self._request(
                what, refusal, user, at.DMA_TOKEN_ID, opcode, address + n * _DMA_PIECE, piece
            )

    def interrupt(self, raised: int = 0) -> None:
        for vector in self._config.take_due(raised):
            self._signal(vector)

    def _signal(self, vector: int) -> None:
        config = self._config
        if user := config.user:
            address = config[at.INTERRUPT_ADDRESS] << 32 | config[at.INTERRUPT_ADDRESS + 1]
            message = at.INTERRUPT.pack(config[at.INTERRUPT_ID], vector)
            what, refusal = f"interrupt {vector}", "its driver has closed the claim"
            self._request(
                what, refusal, user, at.INTERRUPT_TOKEN_ID, Opcode.WRITE, address, message
            )

    def _request(
        self, what: str, refusal: str, user: User, token: int, opcode: int, address: int, data: Data
    ) -> None:
        key = user.eid, self._config[token], self._config[at.HOST_TOKEN_VALUE]
        completion = self._space(*key).call(opcode, data, address)
        what += f" on the host {eid_address(user.eid)}"
        if completion.status == "rem_access_abort":
            raise AccessDenied(f"{what}: {refusal}")
        if completion.status == "ack_timeout":
            raise PeerLost(
                f"{what}: it has left the fabric or did not answer for {self._device.timeout:g} s; "
                "check that it is running, and that its access list admits this device"
            )
        if not completion.ok:
            raise take_error(completion)

    def _run(self) -> None:
        try:
            with suppress(Closed):
                while not self._stopping:
                    self._step()
        finally:
            if not self.closed:
                self._cut_off()
                self._alert()

    def _cut_off(self) -> None:
        self.closed = True
        self._mailbox.close()

    def _step(self) -> None:
        """One packet and one piece of work, so that neither starves the other."""
        arrivals = self._mailbox.arrivals
        if mail := self._mailbox.take():
            if mail.opcode == Opcode.MANAGEMENT:
                self._answer_message(mail)
            else:
                self._mailbox.answer(mail, *self._access(mail))

        clock = self._device._clock
        with self._jobs_lock:
            left = self._jobs[0][0] - clock.now() if self._jobs else _LONGEST_WAIT
            # Half a picosecond, which a float can lose and virtual time cannot wait for.
            work = heapq.heappop(self._jobs)[2] if left < 5e-13 else None
        if work is not None:
            self._in_background(work)
        elif mail is None and not self._stopping:
            self._mailbox.wait(arrivals, min(left, _LONGEST_WAIT))

    def _in_background(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception as error:
            self._fail(at.BACKGROUND, getattr(work, "__name__", "work given to later()"), error)
            self._alert()

    def _alert(self) -> None:
        """Have a host that waits for an interrupt ask what has happened."""
        if self._config[at.INTERRUPTS_ON] & self._config[at.BUS_ACCESS]:
            with suppress(Error):
                self._signal(at.BACKGROUND)

    def _fail(self, subject: int, source: str, error: Exception) -> None:
        # Being stopped in mid-work, as at the interpreter's exit, is no failure.
        self._device._native.check_open()
        if self.closed:
            raise Closed("the model is closed") from error
        _log.error("%s: %s failed", self._name, source, exc_info=error)
        self._reasons[subject] = f"{source} raised {type(error).__name__}: {error}"

    def _is_from_the_user(self, mail: _native.Mail) -> bool:
        user = self._config.user
        return user is not None and mail.source == (user.cna, user.eid & SHORT_EID)

    def _access(self, mail: _native.Mail) -> tuple[int, bytes]:
        """Return the error, or 0, and the data."""
        user = self._config.user
        allowed = user and mail.token_value == user.token_value and self._is_from_the_user(mail)
        if not (allowed and self._config[at.RESOURCE_ACCESS]):
            self._reasons.pop(mail.address, None)
            return headers.CompleterError.ABORTED, b""
        reading = mail.opcode == Opcode.READ
        writing = mail.opcode == Opcode.WRITE and len(mail.payload) == mail.length
        register = self._registers.find(mail.address, mail.length, "r" if reading else "w")
        if register is None or not (reading or writing):
            return headers.CompleterError.UNSUPPORTED, b""
        try:
            if reading:
                return 0, self._registers.read(register)
            self._registers.write(register, mail.payload)
        except Exception as error:
            self._fail(register.offset, f"the handler of {register}", error)
            return headers.CompleterError.ABORTED, b""
        return 0, b""

    def _answer_message(self, mail: _native.Mail) -> None:
        # Access lists let responses through, so one must never be carried out.
        if at.is_response(mail.management):
            return
        kind = at.kind_of(mail.management)
        try:
            status, pdu = Status.SUCCESS, self._configure(kind, mail)
        except Refusal as refusal:
            status, pdu = refusal.status, b""
        self._mailbox.send(mail.source, at.header(kind, status), mail.queue, mail.number, pdu)
        if kind == Kind.WRITE_CFG1:
            self._in_background(self.interrupt)  # it may have unmasked one that is pending

    def _configure(self, kind: int, mail: _native.Mail) -> bytes:
        match kind:
            case Kind.READ_CFG0 | Kind.READ_CFG1 | Kind.WRITE_CFG1:
                entity, enables, address, data = msg.unpack(msg.ACCESS, mail.payload)
                enabled = sum(0xFF << 8 * byte for byte in range(4) if enables >> 4 + byte & 1)
                if entity != 0:
                    raise Refusal(Status.NO_SUCH_TARGET)
                if (address >= at.CFG1) == (kind == Kind.READ_CFG0):
                    raise Refusal(Status.BAD_ADDRESS)
                if kind != Kind.WRITE_CFG1:
                    return msg.ACCESS_RESPONSE.pack(self._config.read(address) & enabled)
                self._check_user(mail)
                self._config.write(address, data, enabled)
                return msg.ACCESS_RESPONSE.pack(0)
            case Kind.WRITE_CFG0:
                raise Refusal(Status.NOT_AUTHORISED)
            case Kind.RESOURCE_SPACES:
                if msg.unpack(msg.WORD, mail.payload)[0] & 1:
                    raise Refusal(Status.PERMISSION_DENIED)
                return at.SPACES.pack(self._registers.size, 0)
            case Kind.TOKEN_CHECK:
                return self._claim(mail)
            case Kind.VENDOR:
                operation, _, subject = msg.unpack(msg.VENDOR, mail.payload)
                if operation == at.WHY:
                    self._check_user(mail)
                    return mail.payload + self._reason(subject)
        raise Refusal(Status.BAD_CODE)

    def _reason(self, subject: int) -> bytes:
        if subject not in self._reasons:
            raise Refusal(Status.NO_SUCH_OBJECT)
        return self._reasons[subject].encode(errors="backslashreplace")[: at.MAX_REASON]

    def _check_user(self, mail: _native.Mail) -> None:
        if not self._is_from_the_user(mail):
            raise Refusal(Status.PERMISSION_DENIED)

    def _claim(self, mail: _native.Mail) -> bytes:
        enable, version, eid_bytes = msg.unpack(at.CLAIM, mail.payload)
        eid = int.from_bytes(eid_bytes)
        if version != at.VERSION:
            raise Refusal(Status.BAD_PARAMETER)
        if not enable & 1:
            self._check_user(mail)
            self._reset(None)
            return b""
        if mail.source != (self._mailbox.locate(eid), eid & SHORT_EID):
            raise Refusal(Status.PERMISSION_DENIED)
        user = self._config.user
        if user and user.eid != eid and self._mailbox.locate(user.eid):
            raise Refusal(Status.BUSY)
        if not user or (user.eid, user.queue) != (eid, mail.queue):
            user = User(eid, mail.source[0], mail.queue, secrets.randbits(32))
            self._reset(user)
        return at.TOKEN.pack(self._mailbox.id, user.token_value)

    def _reset(self, user: User | None) -> None:
        self._config.reset(None)
        self._registers.reset()
        self._space.cache_clear()
        self._reasons.clear()
        with self._jobs_lock:
            self._jobs.clear()
        try:
            self._model.reset()
        except Exception as error:
            self._fail(at.BACKGROUND, "reset()", error)
            raise Refusal(Status.EXECUTION_FAILED) from None
        self._config.reset(user)
