"""Tickets: what a Home gives to a user, and their form as text."""

import base64
import binascii
import struct
from dataclasses import dataclass, field
from ipaddress import IPv6Address
from typing import Any, Literal

from softub._base import InvalidTicket, eid_text, headers, public
from softub._core._network import eid_host, is_ipv6, locate

_PREFIX = "softub"
# Kind, rights, EID, TokenID or Jetty id, TokenValue, UBA, size.
_BODY = struct.Struct(">BB16sIIQQ")
# The bytes of each version. Version 2 adds its Home's IPv6 host, and both end in a CRC-32.
_SIZES = {"1": _BODY.size + 4, "2": _BODY.size + 16 + 4}
_KINDS: tuple[Literal["segment"], Literal["jetty"]] = ("segment", "jetty")
# The MAPT's permission bits.
_RIGHTS = headers.rights()
_INVALID_FIELDS = "the ticket's fields make no sense; ask its Home for a new one"


def rights_of(access: str) -> int:
    if not isinstance(access, str) or not access or not set(access) <= _RIGHTS.keys():
        raise ValueError(
            f"access must be made of r (read), w (write) and a (atomics), got {access!r}"
        )
    return sum(_RIGHTS[letter] for letter in set(access))


def access_of(rights: int) -> str:
    return "".join(letter for letter, bit in _RIGHTS.items() if rights & bit)


@public("softub")
@dataclass(frozen=True, slots=True, kw_only=True)
class Ticket:
    """The right to use a segment, or to send to a Jetty.

    `str(ticket)` is one line of ASCII that holds the secret. `repr(ticket)` leaves it out.
    """

    kind: Literal["segment", "jetty"]
    eid: str
    id: int
    token_value: int = field(repr=False)
    address: int = field(default=0, repr=False)
    size: int = 0
    access: str = ""

    def __str__(self) -> str:
        try:
            eid = locate(self.eid)
            body = _BODY.pack(
                _KINDS.index(self.kind),
                rights_of(self.access) if self.access else 0,
                eid.to_bytes(16),
                self.id,
                self.token_value,
                self.address,
                self.size,
            )
        except (struct.error, ValueError):
            raise InvalidTicket(_INVALID_FIELDS) from None
        version = 1
        if is_ipv6(eid) and (host := eid_host(eid)):
            version, body = 2, body + IPv6Address(host).packed
        checked = body + binascii.crc32(body).to_bytes(4)
        return f"{_PREFIX}-{version}-{checked.hex()}"

    def __reduce__(self) -> tuple[Any, ...]:
        return Ticket.parse, (str(self),)

    # cloudpickle would copy the code of a classmethod, and what that refers to.
    @staticmethod
    @public("softub")
    def parse(text: str | bytes) -> "Ticket":
        """Read `str(ticket)`. White space and quotes around it, or line breaks in it, are fine."""
        if isinstance(text, bytes | bytearray):
            text = text.decode("utf-8", "replace")
        if not isinstance(text, str):
            raise TypeError(f"expected a Ticket or its string, got {type(text).__name__}")
        body = _checked_body("".join(text.split()).strip("\ufeff'\"").lower())
        kind, rights, eid, number, token_value, address, size = _BODY.unpack_from(body)
        is_segment = kind == 0 and size > 0 and address + size < 1 << 64
        if not (is_segment or (kind == 1 and size == 0)) or number >= 1 << 20:
            raise InvalidTicket(_INVALID_FIELDS)
        if host := body[_BODY.size :]:
            locate(f"{IPv6Address(eid)}%{IPv6Address(host)}")
        return Ticket(
            kind=_KINDS[kind],
            eid=eid_text(int.from_bytes(eid)),
            id=number,
            token_value=token_value,
            address=address,
            size=size,
            access=access_of(rights),
        )


def _checked_body(text: str) -> bytes:
    # No message repeats the text, most of which may still be a valid secret.
    prefix, _, rest = text.partition("-")
    version, _, digits = rest.partition("-")
    if text.startswith("ticket("):
        raise InvalidTicket("this is a ticket's repr, which lacks its secret; use str(ticket)")
    if prefix != _PREFIX or not (version.isdecimal() and len(version) < 6):
        what = "this text" if text else "an empty string"
        raise InvalidTicket(f"{what} is not a ticket, which starts with '{_PREFIX}-'")
    if version not in _SIZES:
        raise InvalidTicket(
            f"the ticket has format version {version}, and this softub reads 1 and 2; "
            "upgrade softub here"
        )
    if len(digits) != (length := 2 * _SIZES[version]):
        problem = "cut short" if len(digits) < length else "too long"
        raise InvalidTicket(
            f"the ticket is {problem}: it has {len(digits)} digits where {length} belong; "
            "copy it again"
        )
    try:
        checked = base64.b16decode(digits, casefold=True)
    except ValueError:
        checked = b""
    if checked[-4:] != binascii.crc32(checked[:-4]).to_bytes(4):
        raise InvalidTicket("the ticket is damaged: its checksum does not match; copy it again")
    return checked[:-4]
