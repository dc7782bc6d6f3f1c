"""What an engine takes from the environment, and the addresses that it listens on."""

import fcntl
import math
import os
import socket
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address
from typing import Any, Self

from softub._base import InvalidSetting, LimitReached, checked_size
from softub._core import is_trusted

MAX_DEVICES = 16
_SIOCGIFADDR = 0x8915


@dataclass(frozen=True)
class Settings:
    # None unless the user has chosen one.
    timeout: float | None
    slice_size: int
    retries: int

    @classmethod
    def from_environment(cls) -> Self:
        timeout = _number("MC_TRANSFER_TIMEOUT", -math.inf, 1_000_000)
        retries = _number("MC_RETRY_CNT", 0, 128)
        return cls(
            # As in Mooncake, anything shorter than 5 s means 5 s.
            timeout=None if timeout is None else max(5, timeout),
            slice_size=_slice_size(),
            retries=9 if retries is None else int(retries),
        )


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
    """Whatever follows a colon is no part of the host: SGLang may append a port and a device."""
    try:
        address = socket.gethostbyname(host.partition(":")[0])
    except (OSError, ValueError, TypeError):
        address = "0.0.0.0"
    if address == "0.0.0.0":
        raise InvalidSetting(
            f"{host!r} does not name one IPv4 address; give one of this host's, such as 127.0.0.1"
        )
    return address


def check_trust(address: str, options: Mapping[str, Any]) -> None:
    trusted = is_trusted(options.get("trusted"))
    if not (trusted or given(options, "key") or IPv4Address(address).is_loopback):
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
        return str(IPv4Address(name))
    if name not in (interface for _, interface in socket.if_nameindex()):
        return default
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        try:
            answer = fcntl.ioctl(control, _SIOCGIFADDR, struct.pack("40s", name.encode()))
        except OSError:
            raise InvalidSetting(
                f"interface {name} has no IPv4 address; give it one, or name another device"
            ) from None
    return socket.inet_ntoa(answer[20:24])
