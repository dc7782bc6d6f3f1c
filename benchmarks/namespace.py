"""Network namespaces: one with only loopback, since peers choose their interfaces by themselves,
and others that stand for hosts. They are set up without `ip`, which some machines lack.
"""

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from benchmarks import processes
from benchmarks.model import BenchmarkError

_MARKER = "BENCHMARKS_OUTER_NAMESPACE"
_SIOCGIFFLAGS, _SIOCSIFFLAGS, _SIOCSIFADDR, _SIOCSIFNETMASK = 0x8913, 0x8914, 0x8916, 0x891C
_IFF_UP, _IFF_RUNNING = 1, 0x40
_CLONE_NEWNET = 0x4000_0000
_RTM_NEWLINK, _NLM_F_REQUEST, _NLM_F_ACK, _NLM_F_CREATE = 16, 1, 4, 0x400
_IFLA_IFNAME, _IFLA_MTU, _IFLA_LINKINFO, _IFLA_NET_NS_PID = 3, 4, 18, 19
_IFLA_INFO_KIND, _IFLA_INFO_DATA, _VETH_INFO_PEER = 1, 2, 1
_NETLINK_HEADER = struct.Struct("IHH8x")
_LINK = b"eth0"
# Settings left in the user's shell would silently change what is compared.
_SETTINGS = ("SOFTUB_", "UCX_", "MC_", "OMPI_", "PMIX_", "PRTE_")
_KEPT = "SOFTUB_TEST_"
PASSED_ON = ("SOFTUB_TCP",)
"""Settings that do reach softub, and which the report therefore shows."""


def enter() -> None:
    """Restart this program in a fresh namespace. Returns only in the restarted program."""
    current = os.readlink("/proc/self/ns/net")
    if os.environ.get(_MARKER, current) == current:
        _restart(current)
    _bring_up(b"lo")


@contextlib.contextmanager
def another() -> Iterator[int]:
    """Make a namespace, and give the id of the process that holds it."""
    with processes.Child(["unshare", "--net", "sh", "-c", "echo $$; exec cat"]) as holder:
        yield int(holder.read_line())


def inside(pid: int) -> list[str]:
    """What goes before a command to run it in the namespace of `pid`."""
    return ["nsenter", f"--net=/proc/{pid}/ns/net"]


def move_to(pid: int) -> None:
    """Move the calling thread, and all that it starts later, to the namespace of `pid`."""
    with open(f"/proc/{pid}/ns/net") as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def join(addresses: Mapping[int, str], mtu: int) -> None:
    """Join the namespaces of two processes by a veth pair, and give each end its address."""
    try:
        _add_veth(*addresses, mtu=mtu)
    except OSError as error:
        raise BenchmarkError(f"cannot make a veth pair: {error.strerror}") from None
    configure(addresses)


def configure(addresses: Mapping[int, str]) -> None:
    """Bring up eth0 and loopback in the namespace of each process, and give eth0 its address."""
    try:
        # Only that thread changes its namespace.
        with ThreadPoolExecutor(1) as thread:
            list(thread.map(_configure, addresses, addresses.values()))
            list(thread.map(_await_running, addresses))
    except OSError as error:
        raise BenchmarkError(f"cannot bring a link up: {error.strerror}") from None


def _add_veth(first: int, second: int, *, mtu: int) -> None:
    def attribute(kind: int, value: bytes) -> bytes:
        return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)

    def end(pid: int, index: int) -> bytes:
        return (
            struct.pack("4xi8x", index)  # struct ifinfomsg
            + attribute(_IFLA_IFNAME, _LINK + b"\0")
            + attribute(_IFLA_MTU, struct.pack("I", mtu))
            + attribute(_IFLA_NET_NS_PID, struct.pack("I", pid))
        )

    # If both ends have one index, the kernel takes up to a second to mark them as running.
    peer = attribute(_IFLA_INFO_DATA, attribute(_VETH_INFO_PEER, end(second, 1002)))
    body = end(first, 1001) + attribute(_IFLA_LINKINFO, attribute(_IFLA_INFO_KIND, b"veth") + peer)
    size, flags = _NETLINK_HEADER.size, _NLM_F_REQUEST | _NLM_F_ACK | _NLM_F_CREATE
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(_NETLINK_HEADER.pack(size + len(body), _RTM_NEWLINK, flags) + body)
        (status,) = struct.unpack_from("i", kernel.recv(4096), size)
    if status:
        raise OSError(-status, os.strerror(-status))


def _configure(pid: int, address: str) -> None:
    move_to(pid)
    for request, value in (_SIOCSIFADDR, address), (_SIOCSIFNETMASK, "255.255.255.0"):
        _control(request, _LINK, struct.pack("H2x4s", socket.AF_INET, socket.inet_aton(value)))
    _bring_up(_LINK)
    _bring_up(b"lo")


def _await_running(pid: int) -> None:
    """UCX passes over a link that the kernel has not yet marked."""
    move_to(pid)
    deadline = time.monotonic() + processes.TIMEOUT
    while not struct.unpack_from("H", _control(_SIOCGIFFLAGS, _LINK, b""), 16)[0] & _IFF_RUNNING:
        if time.monotonic() > deadline:
            raise BenchmarkError("a link between two hosts has no carrier")
        time.sleep(0.001)


def _bring_up(link: bytes) -> None:
    _control(_SIOCSIFFLAGS, link, struct.pack("H", _IFF_UP))


def _control(request: int, link: bytes, value: bytes) -> bytes:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        return fcntl.ioctl(control, request, struct.pack("16s24s", link, value))


def _restart(outer: str) -> NoReturn:
    unshare = ["unshare", "--net"]
    if os.geteuid() != 0:
        unshare += ["--user", "--map-root-user"]
    try:
        processes.run([*unshare, "true"])
    except BenchmarkError as error:
        raise BenchmarkError(
            f"{error}\nThe benchmarks need a network namespace: run them as root outside a "
            "container, or allow unprivileged user namespaces."
        ) from None
    env = {
        name: value
        for name, value in os.environ.items()
        if name in PASSED_ON or name.startswith(_KEPT) or not name.startswith(_SETTINGS)
    }
    os.execvpe("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]], env | {_MARKER: outer})
