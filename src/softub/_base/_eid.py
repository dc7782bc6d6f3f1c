"""EIDs as text. On the flat fabric, the low 48 bits of one are an IPv4 address and a UDP port."""

from ipaddress import IPv4Address, IPv6Address

from softub._base._headers import FLAT_PREFIX


def eid_text(eid: int) -> str:
    return eid.to_bytes(16).hex(":", 2)


def is_flat(eid: int) -> bool:
    return eid >> 112 == FLAT_PREFIX


def eid_host(eid: int) -> IPv4Address:
    return IPv4Address(eid >> 16 & 0xFFFF_FFFF)


def eid_address(eid: int) -> str:
    """The device's name in error messages."""
    return f"{eid_host(eid)}:{eid & 0xFFFF}" if is_flat(eid) else IPv6Address(eid).compressed
