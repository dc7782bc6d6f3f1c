"""From Mooncake's settings to a pool, its directory, and this host's address in it.

Nothing is ever sent to the master's address. It is the deployment's name.
"""

import hashlib
import logging
import os
import re
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import Self

from softub import InvalidSetting

# Mooncake's, so that a firewall that lets its store through lets this one through.
_PORTS = "12300-14300"
_LOOPBACK = "127.0.0.1"
_MAX_NAME = 48
# A URL's first server. The last @ ends a password.
_SERVER = re.compile(r"(?:\w+://)*(?:.*@)?(\[[^]]*]|[^:/,;?]*)(?::(\d+))?", re.DOTALL)

_log = logging.getLogger("softub.store")


@dataclass(frozen=True)
class Deployment:
    pool: str
    # None is this host's default file. It may hold a password.
    directory: str | None = field(repr=False)
    # This host's, or None where the environment places the device.
    address: str | None

    @classmethod
    def of(cls, local_hostname: str, metadata_server: str, master: str, tenant: str) -> Self:
        if master and ":" not in master:
            master += ":50051"
        directory = _directory(metadata_server, master)
        # The hosts that the settings name, by the setting's name.
        named = {"master_server_address": _Host.of(master)}
        named["metadata_server"] = _Host.of(metadata_server)
        named["SOFTUB_POOL_STORE"] = _Host.of(os.environ.get("SOFTUB_POOL_STORE", ""))
        hosts = {setting: host for setting, host in named.items() if host}

        if _is_set("SOFTUB_FABRIC", "SOFTUB_NODE"):
            return cls(_pool(master, tenant, None), directory, None)
        address = _address(local_hostname, directory, hosts)
        pool = _pool(master, tenant, address if directory else _LOOPBACK)
        if _is_set("SOFTUB_ADDRESS"):
            return cls(pool, directory, None)
        if not _is_set("SOFTUB_PORTS"):
            address = f"[{address}]:{_PORTS}" if ":" in address else f"{address}:{_PORTS}"
        return cls(pool, directory, address)


@dataclass(frozen=True)
class _Host:
    name: str
    port: str
    # None if the name does not resolve.
    address: str | None

    @classmethod
    def of(cls, text: str) -> Self | None:
        """None for a file, and for Mooncake's words for no server."""
        is_server = "://" in text or re.search(r":\d", text)
        match = _SERVER.match(text.strip())
        if not (is_server and match and match[1]):
            return None
        name = match[1].strip("[]").lower()
        return cls(name, match[2] or "", _resolve(name))

    @property
    def is_loopback(self) -> bool:
        return self.address is not None and is_loopback(self.address)

    @property
    def is_elsewhere(self) -> bool:
        with suppress(OSError):
            if self.address is not None:
                return not self.is_loopback and _source_for(self.address) != self.address
        return True


def is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback


def host_of(name: str) -> str:
    """That of HOST, HOST:PORT or [HOST]:PORT."""
    with suppress(ValueError):
        return str(ip_address(name))
    match = _SERVER.match(name)
    return match[1].strip("[]") if match else ""


def _directory(metadata_server: str, master: str) -> str | None:
    if chosen := os.environ.get("SOFTUB_POOL_STORE"):
        return chosen
    if _Host.of(metadata_server) and not metadata_server.startswith(("http://", "https://")):
        return metadata_server
    # Masters with high availability are found through such a server.
    return master if master.startswith(("etcd://", "redis://")) else None


def _address(local_hostname: str, directory: str | None, hosts: dict[str, _Host]) -> str:
    """It is loopback unless there is a directory to share, and a key to share it with."""
    elsewhere = [setting for setting, host in hosts.items() if host.is_elsewhere]
    is_trusted = os.environ.get("SOFTUB_TRUSTED", "").lower() in ("1", "true", "yes", "on")
    is_keyed = is_trusted or _is_set("SOFTUB_KEY")
    is_file = directory is not None and _Host.of(directory) is None
    needs = [] if directory else ["set SOFTUB_POOL_STORE or metadata_server to one etcd or Redis"]
    needs += [] if is_keyed else ["set SOFTUB_KEY to one key from `softub keygen`"]
    if needs and elsewhere and not is_file:
        raise InvalidSetting(
            f"{elsewhere[0]} names another host, so the store is for several; on each, "
            f"{', and '.join(needs)}. For this host alone, set SOFTUB_POOL_STORE to a file's path"
        )
    given = host_of(os.environ.get("SOFTUB_ADDRESS", ""))
    if needs and not given:
        if any(not host.is_loopback for host in hosts.values()) and not is_file:
            _log.warning("only this host shares the store; for more, %s", ", and ".join(needs))
        return _LOOPBACK
    if (address := _resolve(name := given or host_of(local_hostname))) is None:
        raise InvalidSetting(f"local_hostname {name!r} does not resolve; give this host's address")
    # SGLang's default is "localhost", and LMCache's lookup client knows no other.
    for host in hosts.values() if is_loopback(address) else ():
        if host.address and not host.is_loopback:
            with suppress(OSError):
                return _source_for(host.address)
    return address


def _pool(master: str, tenant: str, me: str | None) -> str:
    """One master has many spellings. `me` is loopback if only this host shares the store."""
    words = ["mooncake"]
    if "://" in master or not (host := _Host.of(master)):
        members = re.split("[,;]", master.rpartition("@")[2].partition("?")[0].lower())
        words += sorted(each.rpartition("://")[2].strip() for each in members)
        words.append(os.environ.get("MC_STORE_CLUSTER_ID", "") if "://" in master else "")
    elif me and is_loopback(me) and not host.is_elsewhere:
        words += ["localhost", host.port]
    elif me and host.is_loopback:
        _log.warning(
            "master_server_address is on loopback, so other hosts share this store only if theirs "
            "is %s, with port %s",
            *(me, host.port),
        )
        words += [me, host.port]
    else:
        if host.address is None:
            _log.warning("the master's name %r does not resolve, so give all hosts that", host.name)
        words += [host.address or host.name, host.port]
    words.append("" if tenant == "default" else tenant)
    name = "-".join(filter(None, words))
    if len(name) > _MAX_NAME or not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        return f"mooncake-{hashlib.sha256(name.encode()).hexdigest()[:24]}"
    return name


def _resolve(name: str) -> str | None:
    """The same on every host, if the name has several addresses. A wildcard means loopback."""
    try:
        found = [ip_address(each[4][0]) for each in socket.getaddrinfo(name, None)]
    except (OSError, UnicodeError):
        return None
    first = min(found, key=lambda each: (each.version, each))
    return _LOOPBACK if first.is_unspecified else str(first)


def _source_for(address: str) -> str:
    """This host's address on the route to that one. No packet is sent."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])


def _is_set(*variables: str) -> bool:
    return any(os.environ.get(each) for each in variables)
