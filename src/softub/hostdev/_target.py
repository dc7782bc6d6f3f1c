"""Configuration messages from a host to one model, and the errors that they end in."""

from softub._base import AccessDenied, Error, PeerLost, RequestFailed, public
from softub._core import Device, eid_address
from softub._management import Status
from softub._management import messages as msg
from softub.hostdev import _layout as at
from softub.hostdev import _wire
from softub.hostdev._layout import Kind
from softub.hostdev._wire import Request


@public("softub.hostdev")
class DeviceFailed(Error):
    """A model raised an exception: in a handler, in `reset`, or in work given to `later`."""


_AGAIN = "scan and claim it again"
_REFUSALS: dict[int, tuple[type[Error], str]] = {
    Status.NO_SUCH_TARGET: (PeerLost, f"its model has been closed; once it is served, {_AGAIN}"),
    Status.PERMISSION_DENIED: (AccessDenied, f"this host does not hold its claim; {_AGAIN}"),
    Status.BUSY: (AccessDenied, "another host has claimed it; close that claim, or that host"),
    Status.NO_SUCH_OBJECT: (AccessDenied, f"it does not accept this claim's token; {_AGAIN}"),
    Status.BAD_PARAMETER: (RequestFailed, "it runs another version of softub; use one for both"),
    Status.EXECUTION_FAILED: (DeviceFailed, "its reset() raised an exception; see its log"),
}


def read_request(eid: int, address: int) -> Request:
    kind = Kind.READ_CFG0 if address < at.CFG1 else Kind.READ_CFG1
    return Request(eid, kind, msg.read(address).body)


class Target:
    def __init__(self, host: Device, eid: int, name: str | None) -> None:
        self.host = host
        self.eid = eid
        self.name = name or eid_address(eid)

    def ask(self, what: str, kind: Kind, pdu: bytes) -> bytes:
        (answer,) = _wire.ask(self.host, [Request(self.eid, kind, pdu)], self.host.timeout)
        if answer is None:
            raise self.lost(what)
        if answer.status != Status.SUCCESS:
            unknown = RequestFailed, f"it answered with status {answer.status:#04x}"
            error, cause = _REFUSALS.get(answer.status, unknown)
            raise error(f"{what} on {self.name}: {cause}")
        return answer.pdu

    def read(self, address: int) -> int:
        _, kind, pdu = read_request(self.eid, address)
        answer = self.ask(f"read of configuration word {address:#x}", kind, pdu)
        return int.from_bytes(answer[:4])

    def write(self, what: str, address: int, value: int) -> None:
        self.ask(what, Kind.WRITE_CFG1, msg.write(address, value).body)

    def claim_pdu(self, enable: bool) -> bytes:
        return at.CLAIM.pack(enable, at.VERSION, self.host._native.eid.to_bytes(16))

    def failure(self, what: str, subject: int) -> DeviceFailed:
        """Ask why an access, or work in the background, has failed."""
        answer = self.ask(what, Kind.VENDOR, msg.VENDOR.pack(at.WHY, 0, subject))
        reason = answer[msg.VENDOR.size :].decode(errors="replace")
        return DeviceFailed(f"{what} on {self.name}: {reason} (its log has the traceback)")

    def is_present(self) -> bool:
        return _wire.locate(self.host, self.eid) != 0

    def lost(self, what: str) -> PeerLost:
        if not self.is_present():
            cause = f"it has left the fabric, or the fabric has stopped; once it is back, {_AGAIN}"
        else:
            cause = (
                f"it did not answer for {self.host.timeout:g} s, and may yet carry this out; check "
                "that no handler hangs, that its process runs and a path to it is up, and that "
                "its access list admits this host"
            )
        return PeerLost(f"{what} on {self.name}: {cause}")
