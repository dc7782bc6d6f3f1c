"""A node's management agent: it answers the UBFM, and tells it of events. It has no clock."""

from dataclasses import dataclass

from softub._management import (
    SHORT_EID,
    UBFM_UPI,
    Command,
    Config,
    Kind,
    Pdu,
    Refusal,
    Scan,
    Status,
    Vendor,
    tlvs,
)
from softub._management import messages as msg
from softub._management import registers as reg
from softub.fabric._node._config_space import ConfigSpace

REPORT_TRIES = 8


@dataclass
class _Report:
    pdu: Pdu
    msn: int
    tries: int = 0
    due: int = 0


class Agent:
    """`timeout` is the first wait for the answer to a report. It doubles with each try."""

    def __init__(self, space: ConfigSpace, *, is_switch: bool, timeout: int) -> None:
        self.space = space
        self._class_code = tlvs.SWITCH_CLASS if is_switch else 0
        self._timeout = timeout
        # Only the latest about each port, slot and Entity, which bounds the table.
        self._reports: dict[tuple[str, int], _Report] = {}
        self._msn = 0

    @property
    def deadline(self) -> int | None:
        if not self._reports or not self.space.read(reg.UBFM_CNA):
            return None
        return min((r.due for r in self._reports.values() if r.tries < REPORT_TRIES), default=None)

    def link_changed(self, port: int, up: bool) -> None:
        body = msg.LINK_EVENT.pack(self.space.read(reg.CNA), port)
        self._report(("port", port), Pdu(Kind.LINK_UP if up else Kind.LINK_DOWN, body))

    def presence_changed(self, port: int) -> None:
        """Each port is a slot of its own."""
        self._report(("slot", port), Pdu(Kind.PRESENCE, msg.PRESENCE.pack(port)))

    def release(self, entity: int) -> None:
        self.space.entities.release(entity)
        self._report(("entity", entity), msg.vendor(Vendor.ENTITY_GONE, entity))

    def reports(self, now: int) -> list[Config]:
        """Those that are due."""
        read = self.space.read
        if not read(reg.UBFM_CNA):
            return []
        addresses = read(reg.CNA), read(reg.UBFM_CNA)
        eids = read(reg.EID + 3) & SHORT_EID, read(reg.UBFM_EID + 3) & SHORT_EID
        out = []
        for report in self._reports.values():
            if report.tries < REPORT_TRIES and report.due <= now:
                report.due = now + (self._timeout << report.tries)
                report.tries += 1
                out.append(Config(*report.pdu, *addresses, *eids, msn=report.msn, management=False))
        return out

    def receive(self, message: Scan | Config) -> Scan | Config | None:
        """Return the response, if there is to be one."""
        if message.is_response:
            if msg.is_report(message) and _is_from_the_ubfm(message):
                self._reports = {k: r for k, r in self._reports.items() if r.msn != message.msn}
            return None
        if isinstance(message, Scan) and message.back is None:
            return None
        try:
            if isinstance(message, Scan):
                return message.answer(Status.SUCCESS, self._scan(message))._replace(
                    guid=self.space.guid
                )
            if not (_is_from_the_ubfm(message) or self._may_read(message)):
                raise Refusal(Status.NOT_AUTHORISED)
            return message.answer(Status.SUCCESS, self._configure(message.kind, message.body))
        except Refusal as refusal:
            return message.answer(refusal.status)

    def _report(self, subject: tuple[str, int], pdu: Pdu) -> None:
        self._msn = (self._msn + 1) & 0xFFFF
        self._reports[subject] = _Report(pdu, self._msn)

    def _may_read(self, request: Config) -> bool:
        if request.kind != Kind.READ or len(request.body) != msg.ACCESS.size or request.upi == 0:
            return False
        entity = msg.ACCESS.unpack(request.body)[0]
        return request.upi == self.space.read(reg.UPI, entity)

    def _scan(self, request: Scan) -> bytes:
        if not _is_from_the_ubfm(request):
            raise Refusal(Status.NOT_AUTHORISED)
        # The UBFM has to ask its own node who it is.
        anyone = request.guid == 0 and request.command == Command.TOPOLOGY
        if request.guid != self.space.guid and not anyone:
            raise Refusal(Status.NO_SUCH_TARGET)
        match request.command, request.opcode:
            case Command.TOPOLOGY, msg.QUERY:
                return self._slice(request.x)
            case Command.SET_CNA, msg.PRIMARY | msg.PRIMARY_AND_PORTS:
                self.space.write(reg.CNA, msg.unpack(msg.SET_CNA, request.body)[1])
                return b""
            case Command.GET_CNA, msg.PRIMARY:
                msg.unpack(msg.GET_CNA, request.body)
                return msg.WORD.pack(self.space.read(reg.CNA))
            case Command.SET_CNA | Command.GET_CNA, msg.PORT:
                raise Refusal(Status.NO_SUCH_OBJECT)
            case Command.CARRY, msg.QUERY:
                return self._configure(request.x, request.body)
        raise Refusal(Status.BAD_CODE)

    def _slice(self, number: int) -> bytes:
        space = self.space
        total = tlvs.slices_for(space.port_count)
        if number >= total:
            raise Refusal(Status.BAD_PARAMETER)
        numbers = range(space.port_count)[number * tlvs.PORTS_PER_SLICE :][: tlvs.PORTS_PER_SLICE]
        if number == 0:
            # This slice and the next ones tell the UBFM all that the reports would.
            self._reports.clear()
        about = space.port_count, self._class_code, space.mtu, space.summary()
        return tlvs.encode(tlvs.Slice(total, number, *about, [space.port(n) for n in numbers]))

    def _configure(self, kind: int, body: bytes) -> bytes:
        match kind:
            case Kind.READ | Kind.WRITE:
                return self._access(kind, *msg.unpack(msg.ACCESS, body))
            case Kind.REGISTER:
                upi, entity, eid, _, _ = msg.unpack(msg.REGISTER, body)
                self.space.entities.register(entity, int.from_bytes(eid), upi & UBFM_UPI)
                return b""
            case Kind.DEREGISTER:
                self.space.entities.deregister(int.from_bytes(msg.unpack(msg.DEREGISTER, body)[0]))
                return b""
            case Kind.VENDOR:
                header, data = body[: msg.VENDOR.size], body[msg.VENDOR.size :]
                operation, entity, argument = msg.unpack(msg.VENDOR, header)
                return header + self._vendor(operation, entity, argument, data)
        raise Refusal(Status.BAD_CODE)

    def _access(self, *fields: int) -> bytes:
        kind, entity, enables, address, data = fields
        mask = sum(0xFF << 8 * byte for byte in range(4) if enables >> 4 + byte & 1)
        before = self.space.read(address, entity)
        if kind == Kind.READ:
            return msg.ACCESS_RESPONSE.pack(before & mask)
        if entity == 0 and mask:
            self.space.write(address, before & ~mask | data & mask)
            # Reports that went unanswered may now have a way to go, or another UBFM to go to.
            for report in self._reports.values():
                report.tries = report.due = 0
        return msg.ACCESS_RESPONSE.pack(0)

    def _vendor(self, operation: int, entity: int, argument: int, data: bytes) -> bytes:
        match operation:
            case Vendor.WRITE_WORDS:
                self.space.write_words(argument, data)
            case Vendor.HOLD_TICKET:
                if len(data) % 4:
                    raise Refusal(Status.BAD_LENGTH)
                self.space.entities.hold_ticket(entity, argument, data)
            case Vendor.FETCH_TICKET:
                return self.space.entities.ticket(entity, argument)
            case _:
                raise Refusal(Status.BAD_CODE)
        return b""


def _is_from_the_ubfm(message: Scan | Config) -> bool:
    return message.management and message.upi == UBFM_UPI
