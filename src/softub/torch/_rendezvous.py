"""How the ranks of a new group find each other, and which address each listens on."""

import json
import os
import secrets
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

import torch.distributed as dist

from softub._base import (
    TICK,
    Error,
    InvalidSetting,
    PeerLost,
    Stopwatch,
    Timeout,
    is_flat,
    is_loopback,
)
from softub._core import Device, eid_host, source_toward
from softub.torch import _devices

VERSION = 1
_POLL_INTERVAL = 0.01


@dataclass(frozen=True)
class _Host:
    # The same for two processes that share a loopback.
    identity: str
    name: str
    # Its own guess at an address that others can reach.
    address: str | None

    @classmethod
    def this(cls, store: dist.Store) -> Self:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        identity = f"{boot}/{os.stat('/proc/thread-self/ns/net').st_ino}"
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        address = _source_ip(store.host) if isinstance(store, dist.TCPStore) else None
        return cls(identity, socket.gethostname(), address)


@dataclass(frozen=True)
class _Session:
    """A part of the store that is new, where `get` waits for the group's timeout."""

    store: dist.Store
    timeout: float

    def set(self, key: str, value: bytes) -> None:
        self.store.set(key, value)

    def get(self, key: str) -> bytes:
        return _await(self.store, [key], "some rank", self.timeout)[0]


def join(
    stack: ExitStack, store: dist.Store, rank: int, size: int, timeout: float
) -> tuple[Device, _Session]:
    """Return a device that reaches the other ranks', and the store in which they meet."""
    me = _Host.this(store)
    session, hosts = (
        _lead(store, me, size, timeout) if rank == 0 else _follow(store, me, rank, timeout)
    )
    store = dist.PrefixStore(session, store)
    try:
        device = _open(stack, me, hosts)
    except Error as error:
        # The others would otherwise wait out the timeout, and not learn why.
        store.set(f"problem/{rank}", str(error))
        with suppress(Error, dist.DistError):
            _problems(store, rank, size, timeout)
        raise
    store.set(f"problem/{rank}", "")
    for other, problem in enumerate(_problems(store, rank, size, timeout)):
        if problem:
            raise InvalidSetting(f"on rank {other} ({hosts[other].name}): {problem.decode()}")
    return device, _Session(store, timeout)


def _lead(store: dist.Store, me: _Host, size: int, timeout: float) -> tuple[str, list[_Host]]:
    """torchrun's store outlives a group, and may hold the keys of an earlier one of this name.

    So each rank sends a random nonce, and accepts only the answer that is stored under it.
    """
    session, hosts, answered = secrets.token_hex(8), {0: me}, set()
    stopwatch = Stopwatch()
    while missing := [rank for rank in range(size) if rank not in hosts]:
        if stopwatch.read() > timeout:
            raise Timeout(
                f'start of a group on "ub": the ranks {missing[:16]} have not joined after '
                f"{timeout:g} s; see that they run, and ask for the same backend"
            )
        for rank in missing:
            if store.check([key := f"{session}/host/{rank}"]):
                hosts[rank] = _Host(*json.loads(store.get(key)))
            elif store.check([key := f"hello/{rank}"]):
                nonce = store.get(key).decode()
                if nonce not in answered:
                    answered.add(nonce)
                    store.set(f"welcome/{nonce}", f"{VERSION} {session}")
        time.sleep(_POLL_INTERVAL)
    ordered = [hosts[rank] for rank in range(size)]
    store.set(f"{session}/hosts", json.dumps([astuple(host) for host in ordered]))
    return session, ordered


def _follow(store: dist.Store, me: _Host, rank: int, timeout: float) -> tuple[str, list[_Host]]:
    store.set(f"hello/{rank}", nonce := secrets.token_hex(8))
    (welcome,) = _await(store, [f"welcome/{nonce}"], "rank 0", timeout)
    version, _, session = welcome.decode().partition(" ")
    if version != str(VERSION):
        raise Error(
            f'start of a group on "ub": rank 0 speaks version {version}, and this rank {VERSION}; '
            "install the same softub everywhere"
        )
    store.set(f"{session}/host/{rank}", json.dumps(astuple(me)))
    (hosts,) = _await(store, [f"{session}/hosts"], "some rank", timeout)
    return session, [_Host(*host) for host in json.loads(hosts)]


def _problems(store: dist.Store, rank: int, size: int, timeout: float) -> list[bytes]:
    problems = _await(store, [f"problem/{each}" for each in range(size)], "some rank", timeout)
    if any(problems):
        # The store may be in rank 0's process, which must not exit before the others have read.
        with suppress(Error, dist.DistError):
            store.set(f"told/{rank}", "")
            if rank == 0:
                _await(store, [f"told/{each}" for each in range(size)], "some rank", timeout)
    return problems


def _await(store: dist.Store, keys: list[str], who: str, timeout: float) -> list[bytes]:
    # The store's own wait would count a pause of this process against the others.
    stopwatch, problem = Stopwatch(), f'start of a group on "ub": {who} has not joined'
    advice = "see that all ranks run, and ask for the same backend"
    try:
        while not store.check(keys):
            if (waited := stopwatch.read()) > timeout:
                raise Timeout(f"{problem} after {timeout:g} s; {advice}")
            time.sleep(min(_POLL_INTERVAL / 10 + waited / 10, TICK))
        return list(store.multi_get(keys))
    except dist.DistNetworkError as error:
        raise PeerLost(f"{problem} ({error}); {advice}") from None


def _open(stack: ExitStack, me: _Host, hosts: list[_Host]) -> Device:
    others = [host for host in hosts if host.identity != me.identity]
    if not others:
        return stack.enter_context(_devices.shared(None))
    apart = f'the backend "ub" has ranks on other hosts, such as {others[0].name}'
    if any(os.environ.get(name, "").strip() for name in ("SOFTUB_ADDRESS", "SOFTUB_FABRIC")):
        device = stack.enter_context(_devices.shared(None))
        if is_flat(device._native.eid) and is_loopback(eid_host(device._native.eid)):
            raise InvalidSetting(
                f"{apart}, and SOFTUB_ADDRESS is on loopback; unset it, or give an address that "
                "they can reach"
            )
        return device
    # The store's own host may know itself only by a loopback address.
    peers = [*(host.address for host in others if host.address), me.name]
    if (address := me.address or next(filter(None, map(_source_ip, peers)), None)) is None:
        raise InvalidSetting(
            f"{apart}, and cannot tell which address they reach this one by; on each host, "
            "set SOFTUB_ADDRESS to its address, and SOFTUB_KEY or SOFTUB_TRUSTED=1"
        )
    try:
        return stack.enter_context(_devices.shared(address))
    except InvalidSetting as error:
        if error._cause != "untrusted":
            raise
        raise InvalidSetting(
            f"{apart}, so it must listen on {address}, where anyone on the network can read and "
            "forge its packets; on every host, set SOFTUB_KEY to a file from `softub keygen`, or "
            "if you trust them all, set SOFTUB_TRUSTED=1"
        ) from None


def _source_ip(peer: str) -> str | None:
    """This host's address on the route to `peer`, unless that is loopback. Nothing is sent."""
    address = source_toward(peer)
    return None if address is None or is_loopback(address) else address
