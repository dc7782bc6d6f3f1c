"""A TUN interface, perhaps in another network namespace. It lasts as long as its descriptor."""

import ctypes
import errno
import fcntl
import os
import re
import struct
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Interface, IPv6Interface
from pathlib import Path

from softub._base import AccessDenied, Error, InvalidSetting, PathUnavailable, Resource, Timeout

Address = IPv4Interface | IPv6Interface

# The packets that the kernel keeps for the NIC to read. It drops those that come after.
QUEUE_LENGTH = 1000

_DEVICE = "/dev/net/tun"
_TUNSETIFF = 0x400454CA
_IFF_TUN, _IFF_NO_PI, _IFF_TUN_EXCL = 0x1, 0x1000, 0x8000
_IFREQ = struct.Struct("16sH22x")
_CLONE_NEWNET = 0x4000_0000
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,14}")
_IP_TIMEOUT = 30.0
_AS_ROOT = "run it as root, and start the fabric as the same user"


class Tun(Resource):
    """With no name, it takes the first of ub0, ub1, ... that is free."""

    def __init__(self, name: str | None, netns: str | os.PathLike[str] | None) -> None:
        if name is not None and not _NAME.fullmatch(name):
            raise InvalidSetting(
                f"nic: an interface's name is 1 to 15 letters, digits and . _ -, got {name!r:.60}"
            )
        self.fd = -1
        # A namespace is a thread's own, so the caller's threads stay where the fabric is.
        self._inside = ThreadPoolExecutor(1, "softub-netns")
        try:
            if netns is not None:
                self._inside.submit(_enter, os.fspath(netns)).result()
            self.name = self._inside.submit(self._create, name or "ub%d").result()
        except BaseException:
            self.close()
            raise

    def bring_up(self, addresses: Sequence[Address], mtu: int) -> None:
        link = f"link set dev {self.name}"
        # With no multicast and no link-local address, the kernel sends nothing unasked.
        commands = [f"{link} mtu {mtu} txqueuelen {QUEUE_LENGTH} multicast off"]
        if os.path.exists("/proc/net/if_inet6") and mtu >= 1280:
            commands.append(f"{link} addrgenmode none")
        commands.append(f"{link} up")
        for address in addresses:
            # The UBFM has already refused duplicates.
            flags = " nodad" if address.version == 6 else ""
            commands.append(f"address add {address} dev {self.name}{flags}")
        self._inside.submit(_run_ip, commands).result()
        for address in addresses:
            if address.version == 6:
                self._inside.submit(_wait_until_local, address).result()

    def close(self) -> None:
        self._inside.shutdown()
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1

    def _create(self, name: str) -> str:
        try:
            self.fd = os.open(_DEVICE, os.O_RDWR | os.O_NONBLOCK)
        except PermissionError:
            raise AccessDenied(
                "nic: making a TUN interface needs CAP_NET_ADMIN and the right to read and write "
                f"{_DEVICE}, which this process may not open; {_AS_ROOT}"
            ) from None
        except OSError as cause:
            raise PathUnavailable(
                f"nic: cannot open {_DEVICE}: {cause.strerror}; run `modprobe tun`, or give the "
                f"container `--device {_DEVICE} --cap-add NET_ADMIN`"
            ) from None
        request = _IFREQ.pack(name.encode(), _IFF_TUN | _IFF_NO_PI | _IFF_TUN_EXCL)
        try:
            made: bytes = _IFREQ.unpack(fcntl.ioctl(self.fd, _TUNSETIFF, request))[0]
        except PermissionError:
            raise AccessDenied(
                "nic: making a TUN interface needs CAP_NET_ADMIN in its network namespace, which "
                f"this process lacks; {_AS_ROOT}, or give the container `--cap-add NET_ADMIN`"
            ) from None
        except OSError as cause:
            problem = "one of that name exists" if cause.errno == errno.EBUSY else cause.strerror
            raise InvalidSetting(
                f"nic: cannot make the interface {name}: {problem}; choose another name"
            ) from None
        return made.rstrip(b"\0").decode()


def _enter(netns: str) -> None:
    path = netns if "/" in netns else f"/run/netns/{netns}"
    try:
        # Without waiting, should it be a pipe.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET) < 0:
                raise OSError(ctypes.get_errno(), "setns")
        finally:
            os.close(descriptor)
    except PermissionError:
        raise AccessDenied(
            f"nic: entering the network namespace {netns!r} needs CAP_SYS_ADMIN, and making a TUN "
            f"interface there needs CAP_NET_ADMIN; {_AS_ROOT}"
        ) from None
    except (OSError, ValueError):
        raise InvalidSetting(
            f"nic: there is no network namespace {netns!r:.200}; make one with `ip netns add`, or "
            "give a path such as /proc/PID/ns/net"
        ) from None


def _wait_until_local(address: Address) -> None:
    """The kernel adds an IPv6 address's local route later, and drops its packets until then."""
    # The route of the whole address, whose flags start with RTF_LOCAL.
    route = re.compile(rf"^{address.packed.hex()} 80 .* 8\w{{7}} +\S+$", re.MULTILINE)
    deadline = time.monotonic() + _IP_TIMEOUT
    while not route.search(Path("/proc/thread-self/net/ipv6_route").read_text()):
        if time.monotonic() > deadline:
            raise Timeout(
                f"nic: the kernel had no local route to {address.ip} after {_IP_TIMEOUT:g} s; "
                "check `ip -6 route show table local`"
            )
        time.sleep(0.001)


def _run_ip(commands: list[str]) -> None:
    try:
        done = subprocess.run(
            ["ip", "-batch", "-"],
            input="\n".join(commands),
            capture_output=True,
            text=True,
            timeout=_IP_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise Timeout(
            f"nic: `ip` did not finish in {_IP_TIMEOUT:g} s; check whether `ip link` hangs too"
        ) from None
    except FileNotFoundError:
        raise PathUnavailable(
            "nic: setting an interface up needs the `ip` command on PATH; install iproute2"
        ) from None
    if done.returncode != 0:
        problem, _, line = done.stderr.strip().partition("\nCommand failed -:")
        command = commands[int(line) - 1] if line.isdecimal() else "-batch"
        raise Error(f"nic: `ip {command}` failed: {' '.join(problem.split())}")
