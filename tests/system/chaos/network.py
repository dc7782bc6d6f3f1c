"""Hosts around a router, whose traffic control drops or holds the packets between two addresses."""

import json
import os
import socket
import subprocess
from pathlib import Path

from support.namespaces import NETWORK, enter, unshare

RAILS = 2
# With one address on every link, nothing needs ARP, which a fault would hold up too.
LINK = "address 02:00:00:00:00:01 mtu 1500"
FRAME = 1514
ROUTER = "192.0.2.254"


def address(host, rail=0):
    return f"192.0.2.{100 * rail + host + 1}"


class Network:
    """The caller's own network namespace becomes the router, so it must be a new one."""

    def __init__(self, hosts):
        router = _hold_namespace()
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        self._namespaces = {None: router}
        for host in range(hosts):
            unshare(NETWORK)
            self._namespaces[host] = _hold_namespace()
            _batch(
                "ip",
                f"link add eth0 {LINK} type veth peer name port{host} {LINK} netns {router}",
                *(f"address add {address(host, rail)}/24 dev eth0" for rail in range(RAILS)),
                "link set eth0 arp off up",
                "link set lo up",
            )
        enter(router)
        _batch(
            "ip",
            "link set lo up",
            f"address add {ROUTER}/32 dev lo",
            *(f"link set port{host} arp off up" for host in range(hosts)),
            *(
                f"route add {address(host, rail)} dev port{host}"
                for host in range(hosts)
                for rail in range(RAILS)
            ),
        )
        _batch("tc", *(f"qdisc add dev port{host} egress_block 1 clsact" for host in range(hosts)))

    def enter(self, host):
        """Move the caller to that host, or with None to the router, where faults are made."""
        enter(self._namespaces[host])

    def divert(self, number, routes, *, hold):
        """Send the packets of each (source, destination) to a queue that holds or drops them."""
        queue = f"queue{number}"
        _batch(
            "ip",
            f"link add {queue} type ifb",
            f"link set {queue} addrgenmode none",
            f"link set {queue} up",
        )
        if hold:
            _shape(queue, "8bit")
        else:
            _batch("tc", f"qdisc add dev {queue} root pfifo limit 0")
        _batch(
            "tc",
            *(
                f"filter add block 1 pref {number + 1} protocol ip u32 match ip src {source}"
                f" match ip dst {destination} action mirred egress redirect dev {queue}"
                for source, destination in routes
            ),
        )

    def restore(self, number):
        """Let new packets pass. Those that are held stay held."""
        _batch("tc", f"filter delete block 1 pref {number + 1}")

    def release(self, number):
        """Deliver what the queue holds, and return how many packets it held or dropped."""
        queue = f"queue{number}"
        (state,) = json.loads(_batch("tc -s -j", f"qdisc show dev {queue} root"))
        if state["kind"] == "tbf":
            _shape(queue, "10gbit")
        return state["qlen"] + state["drops"]


def _shape(queue, rate):
    # Not every kernel has netem or plug. A token bucket that gains a byte a second holds as well.
    _batch("tc", f"qdisc replace dev {queue} root handle 1: tbf rate {rate} burst 1540 limit 64mb")
    # One frame, which ifb discards, empties a slow bucket and wakes a fast one.
    with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as raw:
        raw.sendto(bytes(FRAME), (queue, 0))


def _hold_namespace():
    """A path to the caller's network namespace, which lasts as long as the caller."""
    return f"/proc/{os.getpid()}/fd/{os.open('/proc/self/ns/net', os.O_RDONLY)}"


def _batch(tool, *commands):
    done = subprocess.run(
        [*tool.split(), "-batch", "-"], input="\n".join(commands), capture_output=True, text=True
    )
    if done.returncode:
        raise OSError(f"{tool} {commands}: {done.stderr.strip()}")
    return done.stdout
