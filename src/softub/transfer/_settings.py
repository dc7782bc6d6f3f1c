"""What an engine takes from the environment, and the addresses that it listens on."""

import fcntl
import math
import os
import re
import socket
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from typing import Any, Self

from softub._base import InvalidSetting, LimitReached, checked_size, is_loopback, split_address
from softub._core import Ports, is_trusted, resolve_host

MAX_DEVICES = 16
WILDCARDS = "0.0.0.0", "::"
_SIOCGIFADDR = 0x8915
# Mooncake's default for each end of its range of ports, and the variables that it reads.
_PORT_VARIABLES = {
    15_000: ("MC_MIN_RPC_PORT", "MC_MIN_PRC_PORT"),
    17_000: ("MC_MAX_RPC_PORT", "MC_MAX_PRC_PORT"),
}


@dataclass(frozen=True)
class Settings:
    # None unless the user has chosen one.
    timeout: float | None
    slice_size: int
    retries: int
    ports: Ports | None

    @classmethod
    def from_environment(cls) -> Self:
        timeout = _number("MC_TRANSFER_TIMEOUT", -math.inf, 1_000_000)
        retries = _number("MC_RETRY_CNT", 0, 128)
        return cls(
            # As in Mooncake, anything shorter than 5 s means 5 s.
            timeout=None if timeout is None else max(5, timeout),
            slice_size=_slice_size(),
            retries=9 if retries is None else int(retries),
            ports=_ports(),
        )


def _ports() -> Ports | None:
    low, high = (
        _number(name, 1, 65_535) or _number(misspelt, 1, 65_535)
        for name, misspelt in _PORT_VARIABLES.values()
    )
    if low is None and high is None:
        return None
    low, high = (end or default for end, default in zip((low, high), _PORT_VARIABLES, strict=True))
    if low > high or low % 1 or high % 1:
        raise InvalidSetting(
            f"MC_MIN_RPC_PORT and MC_MAX_RPC_PORT give the ports from {low:g} to {high:g}; set "
            "both, to whole numbers with the lesser first"
        )
    return int(low), int(high)


def _slice_size() -> int:
    text = os.environ.get("MC_SLICE_SIZE", "").strip() or "1MiB"
    try:
        return checked_size("MC_SLICE_SIZE", text, high=1 << 40)
    except ValueError as error:
        raise InvalidSetting(str(error)) from None


def _number(name: str, minimum: float, maximum: int) -> float | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    with suppress(ValueError):
        if minimum <= (value := float(text)) <= maximum:
            return value
    bounds = f"from {minimum} to" if math.isfinite(minimum) else "up to"
    raise InvalidSetting(f"{name} must be a number {bounds} {maximum:,}, not {text!r:.40}")


def given(options: Mapping[str, Any], name: str) -> str:
    """An argument of `softub.open` or else its variable, as text. It is empty if neither is set."""
    value = options.get(name)
    return str(os.environ.get(f"SOFTUB_{name.upper()}", "") if value is None else value).strip()


def resolve(host: str) -> str:
    """Whatever follows its colon is no part of the host: SGLang may append a port and a device."""
    try:
        return resolve_host(split_address(host)[0])
    except (OSError, ValueError):
        raise InvalidSetting(
            f"{host!r} does not name an address; give one of this host's, such as 127.0.0.1 or "
            "[::1]"
        ) from None


def ports_in(address: str) -> Ports | None:
    """Those of HOST:LOW-HIGH."""
    match = re.fullmatch(r"([0-9]+)-([0-9]+)", split_address(address)[1])
    if match and not 0 < int(match[1]) <= int(match[2]) < 1 << 16:
        raise InvalidSetting(f"the ports of {address!r} must be LOW-HIGH, from 1 to 65,535")
    return (int(match[1]), int(match[2])) if match else None


def default_host(options: Mapping[str, Any]) -> str:
    return given(options, "address") or (WILDCARDS[0] if _may_leave_host(options) else "127.0.0.1")


def _may_leave_host(options: Mapping[str, Any]) -> bool:
    return is_trusted(options.get("trusted")) or bool(given(options, "key"))


def check_trust(address: str, options: Mapping[str, Any]) -> None:
    if not (_may_leave_host(options) or is_loopback(address)):
        raise InvalidSetting(
            f"{address} is beyond loopback, where anyone on the network could read and write the "
            "registered memory. Make a key with `softub keygen FILE` and set SOFTUB_KEY, or if you "
            "trust them all, set SOFTUB_TRUSTED=1. To stay on one host, "
            "use 127.0.0.1 (vLLM: VLLM_HOST_IP=127.0.0.1, SGLang: SGLANG_HOST_IP=127.0.0.1)"
        )


def device_names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    if len(names) > MAX_DEVICES:
        raise LimitReached(f"an engine has at most {MAX_DEVICES} devices, not {len(names)}")
    return names or ["udma0"]


def address_of_device(name: str, default: str) -> str:
    """`name` is an address, a network interface, or a mere label such as mlx5_0."""
    with suppress(ValueError):
        return str(ip_address(name.strip("[]")))
    if name not in (interface for _, interface in socket.if_nameindex()):
        return default
    finders = (_ipv6_of, _ipv4_of) if ":" in default else (_ipv4_of, _ipv6_of)
    if address := finders[0](name) or finders[1](name):
        return address
    raise InvalidSetting(f"interface {name} has no address; give it one, or name another device")


def _ipv4_of(interface: str) -> str | None:
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        answer = fcntl.ioctl(control, _SIOCGIFADDR, struct.pack("40s", interface.encode()))
        return socket.inet_ntoa(answer[20:24])
    return None


def _ipv6_of(interface: str) -> str | None:
    with suppress(OSError):
        for line in Path("/proc/thread-self/net/if_inet6").read_text().splitlines():
            digits, *_, name = line.split()
            if name == interface and not (address := IPv6Address(int(digits, 16))).is_link_local:
                return str(address)
    return None
