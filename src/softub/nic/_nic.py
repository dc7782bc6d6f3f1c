"""A NIC: its settings, its interface and the native thread between that and the fabric."""

import os
import select
from collections.abc import Iterable
from ipaddress import ip_interface

from softub._base import (
    Closed,
    InvalidSetting,
    PeerLost,
    Resource,
    Timeout,
    fabric_name,
    headers,
    public,
)
from softub._core import KeyFile, _native, checked_timeout, path_text
from softub._management import LOW_PRIVILEGE, checked_prefixes
from softub.nic._tun import Address, Tun

_LEAST_IPV6_MTU = 1280


@public("softub.nic")
class Nic(Resource):
    """A network interface on a managed fabric. `softub.nic.open` makes one."""

    def __init__(self, native: _native.Nic, interface: str, addresses: list[Address]) -> None:
        self._native = native
        self._interface = interface
        self._addresses = tuple(map(str, addresses))
        self._mtu = native.mtu

    @property
    def interface(self) -> str:
        return self._interface

    @property
    def addresses(self) -> tuple[str, ...]:
        return self._addresses

    @property
    def mtu(self) -> int:
        return self._mtu

    def __repr__(self) -> str:
        return f"<Nic {self.interface} {' '.join(self.addresses)}>"

    def counters(self) -> dict[str, int]:
        """They can still be read when it has stopped."""
        return self._native.counters()

    def wait(self, timeout: float | None = None) -> None:
        """Return once it is closed. Raise if its fabric stops or its interface is deleted."""
        checked_timeout(timeout)
        stopped = select.poll()
        stopped.register(self._native.fileno(), select.POLLIN)
        stopped.poll(None if timeout is None else min(timeout * 1000, 2**31 - 1))
        match self._native.state:
            case "running":
                raise Timeout(f"wait for {self.interface}: it is still running after {timeout} s")
            case "fabric_gone":
                raise PeerLost(
                    f"nic: the fabric has stopped on this host, so {self.interface} is gone; "
                    "start the fabric and then the NIC again"
                )
            case "interface_gone":
                raise Closed(f"nic: the interface {self.interface} was deleted; start it again")

    def close(self) -> None:
        """Remove the interface, and give its addresses back. Closing again does nothing."""
        self._native.close()


@public("softub.nic")
def open(
    addresses: str | Iterable[str],
    *,
    node: str | None = None,
    fabric: str | None = None,
    name: str | None = None,
    interface: str | None = None,
    netns: str | os.PathLike[str] | None = None,
    npi: int = 1,
    low_privilege: bool = False,
    gateway_for: str | Iterable[str] = (),
    service_level: int = 0,
    key: KeyFile | None = None,
) -> Nic:
    """Make an interface with `addresses`, such as "10.0.0.1/24", on a host of a live fabric.

    It needs CAP_NET_ADMIN, and with `netns` CAP_SYS_ADMIN. The fabric is looked for in the caller's
    own network namespace, and the interface is made in `netns`.
    """
    own = list({address.ip: address for address in map(_address, _each(addresses))}.values())
    if not own:
        raise InvalidSetting("nic: give at least one address, as in 10.0.0.1/24")
    prefixes = checked_prefixes([*(str(address.ip) for address in own), *_each(gateway_for)])
    _check_range("an NPI", npi, 1, LOW_PRIVILEGE - 1)
    _check_range("a service level", service_level, 0, headers.VIRTUAL_LANES - 1)
    fabric = fabric_name(fabric or None)
    given = {"fabric": fabric, "node": node, "name": name}
    settings = {setting: text for setting, text in given.items() if text is not None}
    if key is not None:
        settings["key"] = path_text(key)
    # Empty text keeps a variable that was meant for devices from applying.
    settings |= {"path": "auto", "address": "", "faults": "", "partition": ""}

    with Tun(interface, netns) as tun:
        stamp = npi | (LOW_PRIVILEGE if low_privilege else 0)
        native = _native.Nic(tun.fd, settings, ",".join(prefixes), stamp, service_level)
        try:
            if native.mtu < _LEAST_IPV6_MTU and any(":" in prefix for prefix in prefixes):
                raise InvalidSetting(
                    f"nic: IPv6 needs an MTU of {_LEAST_IPV6_MTU}, and the fabric's is "
                    f"{native.mtu}; start it with mtu=4096, or give only IPv4 addresses"
                )
            tun.bring_up(own, native.mtu)
        except BaseException:
            native.close()
            raise
        return Nic(native, tun.name, own)


def _each(texts: str | Iterable[str]) -> list[str]:
    """Text may hold several, with commas between. The objects of `ipaddress` serve as text."""
    is_one = isinstance(texts, str) or hasattr(texts, "version")
    every = [texts] if is_one else texts
    return [part.strip() for text in every for part in str(text).split(",") if part.strip()]


def _address(text: str) -> Address:
    try:
        address = ip_interface(text)
    except ValueError:
        address = None
    if address is None or "%" in text:
        raise InvalidSetting(
            f"nic: {text!r:.60} is not an IP address; write one as in 10.0.0.1/24 or fd00::1/64"
        )
    if "/" not in text:
        raise InvalidSetting(
            f"nic: {text} has no prefix length, so no route would lead to its peers; "
            f"write it as in {text}/{24 if address.version == 4 else 64}"
        )
    subnet = address.network
    ends = subnet.network_address, subnet.broadcast_address
    if address.version == 4 and subnet.num_addresses > 2 and address.ip in ends:
        raise InvalidSetting(
            f"nic: {text} is its subnet's own or broadcast address; "
            f"give one from {subnet[1]} to {subnet[-2]}"
        )
    return address


def _check_range(what: str, value: object, low: int, high: int) -> None:
    if not isinstance(value, int) or not low <= value <= high:
        raise InvalidSetting(f"nic: {what} is from {low} to {high:,}, got {value!r:.40}")
