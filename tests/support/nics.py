"""Network namespaces with NICs in them, traffic between those, and frames read by the book."""

import json
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from typing import NamedTuple

from support import namespaces
from support.processes import MAX_WAIT
from support.spec_packets import plength


def unavailable():
    """Why NICs cannot be tested here, or None."""
    for tool in ("ping", "iperf3"):
        if shutil.which(tool) is None:
            return f"needs {tool}"
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        return "needs the right to open /dev/net/tun"
    return namespaces.unavailable()


class Space:
    """A new network namespace, or that at `path`, which a thread of this process holds."""

    def __init__(self, stack, path=None):
        self._stack = stack
        self._thread = stack.enter_context(ThreadPoolExecutor(1))
        if path is None:
            self.call(namespaces.unshare, namespaces.NETWORK)
        else:
            self.call(namespaces.enter, path)
        self.path = f"/proc/{os.getpid()}/task/{self.call(_thread_id)}/ns/net"
        self.prefix = ["nsenter", f"--net={self.path}"]

    def call(self, function, /, *args, **kwargs):
        return self._thread.submit(function, *args, **kwargs).result()

    def run(self, command, check=True):
        words = [*self.prefix, *command.split()]
        done = subprocess.run(words, capture_output=True, text=True, timeout=MAX_WAIT)
        assert done.returncode == 0 or not check, f"{command}: {done.stdout}{done.stderr}"
        return done.stdout

    def links(self):
        return {link["ifname"]: link for link in json.loads(self.run("ip -j -s address"))}

    def socket(self, address, kind=socket.SOCK_DGRAM, port=0):
        made = self.call(socket.socket, socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
        self._stack.enter_context(made).settimeout(MAX_WAIT)
        made.bind((address, port))
        return made


def _thread_id():
    return int(os.readlink("/proc/thread-self").rpartition("/")[2])


def assert_reaches(sender, receiver, data=b"hello"):
    sender.sendto(data, receiver.getsockname())
    assert receiver.recvfrom(1 << 16) == (data, sender.getsockname())


def connected(client, server):
    """The two ends of a TCP connection between two bound sockets."""
    server.listen()
    client.connect(server.getsockname())
    accepted = server.accept()[0]
    accepted.settimeout(MAX_WAIT)
    return client, accepted


def stream(client, server, data, midway=lambda: None):
    """What arrives of `data` by TCP. `midway` is called when a third of it has."""
    sender, receiver = connected(client, server)
    arrived = bytearray()
    with ThreadPoolExecutor(1) as thread, receiver:
        sending = thread.submit(sender.sendall, data)
        while len(arrived) < len(data) and (piece := receiver.recv(1 << 20)):
            arrived += piece
            if len(arrived) - len(piece) < len(data) // 3 <= len(arrived):
                midway()
        sending.result()
    return arrived


class Frame(NamedTuple):
    """An LPH, an IP-NTH and an IP packet."""

    cfg: int
    npi: int
    packet: bytes
    low_privilege: bool = False
    vl: int = 0
    cci: int = 0x8000

    @classmethod
    def parse(cls, data):
        lph, nth = int.from_bytes(data[:4]), int.from_bytes(data[4:10])
        assert lph & 0x3FFF == plength(len(data) - 4)
        assert nth >> 25 & 0x7F == 0
        low_privilege, vl = bool(nth >> 24 & 1), lph >> 21 & 15
        return cls(lph >> 16 & 15, nth & 0xFF_FFFF, bytes(data[10:]), low_privilege, vl, nth >> 32)

    def __bytes__(self):
        lph = self.vl << 21 | self.cfg << 16 | 1 << 15 | plength(6 + len(self.packet))
        nth = self.cci << 32 | self.low_privilege << 24 | self.npi
        return lph.to_bytes(4) + nth.to_bytes(6) + self.packet

    @property
    def ends(self):
        at, size = (12, 4) if self.packet[0] >> 4 == 4 else (8, 16)
        return tuple(str(ip_address(self.packet[n : n + size])) for n in (at, at + size))
