"""The IP prefixes and NPIs of NICs, as the UBFM checks them."""

from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import NamedTuple

from softub._base import InvalidSetting, LimitReached, headers

MAX_PREFIXES = 32
# An NPI is this bit, and a partition's ID below it.
LOW_PRIVILEGE = headers.LOW_PRIVILEGE

Prefix = IPv4Network | IPv6Network

_MAPPED = IPv6Network("::ffff:0:0/96")


class IpRoute(NamedTuple):
    """IPv4 prefixes are mapped into IPv6's 128 bits."""

    prefix: int
    length: int
    cna: int
    npi: int


def route_to(text: str, cna: int, npi: int) -> IpRoute:
    prefix = ip_network(text)
    if prefix.version == 6:
        return IpRoute(int(prefix.network_address), prefix.prefixlen, cna, npi)
    first = int(_MAPPED.network_address) | int(prefix.network_address)
    return IpRoute(first, _MAPPED.prefixlen + prefix.prefixlen, cna, npi)


def shown(text: str) -> str:
    """One address is shown with no length."""
    prefix = ip_network(text)
    return str(prefix.network_address if prefix.num_addresses == 1 else prefix)


def checked_prefixes(texts: object) -> list[str]:
    """Each once, and in one spelling."""
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise InvalidSetting(f"nic: expected a list of IP prefixes, got {texts!r:.60}")
    if len(texts) > MAX_PREFIXES:
        raise LimitReached(
            f"nic: a NIC has at most {MAX_PREFIXES} addresses and prefixes, got {len(texts):,}; "
            "use a shorter prefix, or a second NIC"
        )
    return list(dict.fromkeys(str(_checked_prefix(text)) for text in texts))


def checked_npi(text: object) -> int:
    is_number = isinstance(text, str) and text.isdecimal() and len(text) < 10
    npi = int(str(text)) if is_number else 0
    if npi % LOW_PRIVILEGE == 0 or npi >= 2 * LOW_PRIVILEGE:
        raise InvalidSetting(f"nic: an NPI has 25 bits and an ID that is not 0, got {text!r:.40}")
    return npi


def _checked_prefix(text: str) -> Prefix:
    try:
        prefix = ip_network(text.strip())
    except ValueError as cause:
        raise InvalidSetting(
            f"nic: {cause!s:.120}; write a prefix as in 192.168.7.0/24 or fd00:7::/64"
        ) from None
    first = prefix.network_address
    is_mapped = isinstance(prefix, IPv6Network) and prefix.subnet_of(_MAPPED)
    is_unspecified = first.is_unspecified and prefix.num_addresses == 1
    if prefix.is_multicast or prefix.is_loopback or is_mapped or is_unspecified or "%" in text:
        raise InvalidSetting(
            f"nic: {text.strip():.60} cannot be routed on a fabric; give a unicast address that is "
            "not loopback, mapped or scoped"
        )
    return prefix
