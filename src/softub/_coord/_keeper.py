"""Keepers: per-user daemons that hold what must outlive its creator.

A keeper serves one `Service` on an abstract Unix socket. It is started by whoever first needs it,
and exits when its service is empty and it has no client. The keeper speaks first, so a client knows
that it has been counted. native/abi/obmm/keeper.c is a client too.
"""

import os
import re
import subprocess
import time
from contextlib import ExitStack, suppress
from typing import Any

from softub._base import InvalidSetting, Timeout
from softub._coord._child import Child
from softub._coord._connection import Disconnected, answer_timeout
from softub._coord._envelope import Envelope, checked
from softub._coord._unix import PacketConnection, find_daemon

_RENAME = "set SOFTUB_KEEPER to a new name"
KEEPER = Envelope(
    "keeper",
    version=1,
    max_request=128 << 10,
    max_answer=128 << 10,
    if_mismatched=f"use one softub throughout, or {_RENAME}",
)

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*")
_MAX_ADDRESS = 107


def namespace() -> str:
    """SOFTUB_KEEPER, which keeps one set of keepers apart from another. It is a safe file name."""
    name = os.environ.get("SOFTUB_KEEPER") or "default"
    if not _NAME.fullmatch(name) or len(name) > 32:
        raise InvalidSetting(f"SOFTUB_KEEPER={name!r}: use up to 32 letters, digits, _, . and -")
    return name


def address_of(name: str) -> str:
    address = f"softub-keeper-{os.geteuid()}-{namespace()}/{name}"
    if len(address.encode()) > _MAX_ADDRESS:
        raise InvalidSetting(f"the name {name!r} is too long for a keeper; choose a shorter one")
    return f"\0{address}"


def name_of(pid: int) -> str | None:
    """The name of the keeper that a process is, if it is one."""
    from softub._core import control  # which a keeper with no device need not load

    prefix = address_of("")[1:]
    names = {f"socket:[{inode}]": name for name, inode in control.listeners(prefix).items()}
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(FileNotFoundError):
                if name := names.get(os.readlink(descriptor)):
                    return name.removeprefix(prefix)
    return None


def find(name: str, timeout: float | None = None) -> PacketConnection | None:
    """Connect to a keeper, if it runs."""
    peer, timeout = f"the keeper {name!r}", answer_timeout() if timeout is None else timeout
    if (found := find_daemon(address_of(name), peer, _RENAME, timeout)) is None:
        return None
    with suppress(Disconnected), ExitStack() as on_failure:
        keeper = on_failure.enter_context(PacketConnection(found, KEEPER, peer, timeout=timeout))
        keeper.pid = checked(keeper.receive())["pid"]
        on_failure.pop_all()
        return keeper
    return None


def connect(
    name: str, service: str, /, timeout: float | None = None, **arguments: Any
) -> PacketConnection:
    """Connect to a keeper, starting it if need be. Several processes may do so at once.

    service: "module:Class". A new keeper calls it with `arguments`, in this process's environment.
    """
    timeout = answer_timeout() if timeout is None else timeout
    deadline, peer = time.monotonic() + timeout, f"the keeper {name!r}"
    # The one that was started may lose the name to another, which may then exit.
    while (keeper := find(name, timeout)) is None:
        if time.monotonic() > deadline:
            raise Timeout(f"{peer} did not start in {timeout:g} s; check the load on this host")
        main = f"{__package__}._keeper_main"
        with Child(peer, main, name, service, stderr=subprocess.PIPE) as child:
            child.start(arguments, timeout)
    return keeper
