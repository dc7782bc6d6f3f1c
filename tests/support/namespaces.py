"""Test hosts: network namespaces that end with the processes in them, and so leave no trace."""

import ctypes
import functools
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

from support.processes import Process

MOUNT, PIDS, NETWORK = 0x0002_0000, 0x2000_0000, 0x4000_0000

_libc = ctypes.CDLL(None, use_errno=True)


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def unshare(kinds):
    """Move the calling thread, and those it starts later, to new namespaces."""
    checked(_libc.unshare(kinds))


def mount_proc():
    """In a new mount namespace, make /proc show the caller's own PID namespace."""
    recursively_private = 0x4000 | 0x4_0000
    checked(_libc.mount(None, b"/", None, recursively_private, None))
    checked(_libc.mount(b"proc", b"/proc", b"proc", 0, None))


@functools.cache
def unavailable():
    """Why namespaces cannot be tested here, or None."""
    for tool in ("ip", "nft", "ethtool", "nsenter"):
        if shutil.which(tool) is None:
            return f"needs {tool}"
    with Process() as process:
        try:
            process.call(unshare, MOUNT | NETWORK)
        except OSError:
            return "needs root, with the right to make namespaces"
    return None


class Host:
    """A network namespace whose one link, eth0, has `address`."""

    def __init__(self, holder, address):
        holder.call(unshare, NETWORK)
        self.pid = holder.pid
        self.address = address
        # Put this before a command to run it on the host.
        self.prefix = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def adopt(self, process):
        """Move a `Process` here, before it opens a device."""
        process.call(enter, f"/proc/{self.pid}/ns/net")
        return process

    def run(self, command, stdin=None):
        done = subprocess.run(
            [*self.prefix, *command.split()], input=stdin, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{command}: {done.stderr}"
        return done.stdout

    def use_only_ipv6(self):
        """Trade 192.0.2.N for 2001:db8::N."""
        self.address = f"2001:db8::{self.address.rpartition('.')[2]}"
        self.run("ip -4 address flush dev eth0")
        self.run(f"ip address add {self.address}/64 dev eth0 nodad")

    def admit_only(self, ports, *tcp_ports):
        """The firewall of docs/guides/network.md. `dropped` counts the TCP and UDP it stops."""
        others = "".join(f"tcp dport {port} accept\n" for port in tcp_ports)
        rules = f"""
            table inet filter {{
                chain input {{
                    type filter hook input priority 0; policy drop
                    iifname lo accept
                    ct state established,related accept
                    meta l4proto ipv6-icmp accept
                    meta l4proto {{ tcp, udp }} th dport {ports} accept
                    {others}
                    ct state new meta l4proto {{ tcp, udp }} counter
                }}
            }}
        """
        self.run("nft -f -", rules)

    def drop_udp(self, percent):
        """Lose this share of the UDP packets that arrive, from now on."""
        chance = f"numgen random mod 100 < {percent}" if percent < 100 else ""
        self.filter(f"meta l4proto udp {chance} counter drop")

    def filter(self, rule=""):
        """Apply this nftables rule, and no other, to the packets that arrive."""
        rules = f"""
            flush ruleset
            table inet faults {{
                chain arriving {{
                    type filter hook prerouting priority -450
                    {rule}
                }}
            }}
        """
        self.run("nft -f -", rules)

    def dropped(self):
        """What the rule's counter has counted."""
        words = self.run("nft list ruleset").split()
        return int(words[words.index("packets") + 1])


@contextmanager
def lone_host():
    """A host that has only loopback."""
    with Process() as holder:
        host = Host(holder, "127.0.0.1")
        host.run("ip link set lo up")
        yield host


@contextmanager
def joined_hosts(mtu=1500):
    with Process() as first, Process() as second:
        a, b = Host(first, "192.0.2.1"), Host(second, "192.0.2.2")
        a.run(f"ip link add eth0 type veth peer name eth0 netns {b.pid}")
        for host in (a, b):
            _bring_up(host, mtu)
        yield a, b


@contextmanager
def bridged_hosts(count, mtu=1500):
    """The bridge's own host, at 192.0.2.254, and then `count` others from 192.0.2.1."""
    with ExitStack() as stack:
        hub = Host(stack.enter_context(Process()), "192.0.2.254")
        hub.run("ip link add eth0 type bridge")
        hosts = [Host(stack.enter_context(Process()), f"192.0.2.{n + 1}") for n in range(count)]
        for n, host in enumerate(hosts):
            hub.run(f"ip link add port{n} type veth peer name eth0 netns {host.pid}")
            hub.run(f"ip link set port{n} mtu {mtu} master eth0 up")
        for host in (hub, *hosts):
            _bring_up(host, mtu)
        yield hub, *hosts


@contextmanager
def translated_hosts(count):
    """A host at 192.0.2.254, `count` routers beside it, and behind each a host at 172.17.0.2.

    The routers masquerade, with random ports.
    """
    with bridged_hosts(count) as (outside, *routers), ExitStack() as stack:
        inside = [Host(stack.enter_context(Process()), "172.17.0.2") for _ in routers]
        for router, host in zip(routers, inside, strict=True):
            router.run(f"ip link add inner type veth peer name eth0 netns {host.pid}")
            router.run("ip address add 172.17.0.1/24 dev inner")
            router.run("ip link set inner up")
            router.run("sysctl -w net.ipv4.ip_forward=1")
            rules = """
                table ip nat {
                    chain leaving {
                        type nat hook postrouting priority 100
                        ip saddr 172.17.0.0/24 oifname eth0 masquerade random
                    }
                }
            """
            router.run("nft -f -", rules)
            _bring_up(host, 1500)
            host.run("ip route add default via 172.17.0.1")
        yield outside, routers, inside


@contextmanager
def routed_hosts(ipv6=False, mtu=9000):
    """Two hosts, and the two routers between them, each of which calls their own link `middle`."""

    def address(network, number):
        return f"2001:db8:{network}::{number}" if ipv6 else f"198.18.{network}.{number}"

    def join(network, link, *ends):
        ends[0].run(f"ip link add {link} type veth peer name {link} netns {ends[1].pid}")
        for number, end in enumerate(ends, 1):
            # A link-local address that is still being checked delays neighbour discovery.
            end.run(f"sysctl -w net.ipv6.conf.{link}.accept_dad=0")
            end.run(f"ip address add {address(network, number)}/{64 if ipv6 else 24} dev {link}")
            end.run(f"ip link set {link} mtu {mtu} up")
            # So that a router sees the packets that a wire would carry.
            end.run(f"ethtool -K {link} tso off gso off tx-udp-segmentation off")

    with ExitStack() as stack:
        hosts = [Host(stack.enter_context(Process()), address(n, 1)) for n in (1, 2)]
        routers = [Host(stack.enter_context(Process()), address(n, 2)) for n in (1, 2)]
        join(3, "middle", *routers)
        for n, (host, router) in enumerate(zip(hosts, routers, strict=True), 1):
            join(n, "eth0", host, router)
            host.run("ip link set lo up")
            host.run(f"ip route add default via {router.address}")
            router.run("sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1")
            router.run(f"ip route add default via {address(3, 3 - n)}")
        yield hosts, routers


def _bring_up(host, mtu):
    host.run(f"ip address add {host.address}/24 dev eth0")
    host.run(f"ip link set eth0 mtu {mtu} up")
    host.run("ip link set lo up")
    # Otherwise a burst crosses as one packet, and nftables drops all of it or none.
    host.run("ethtool -K eth0 tx-udp-segmentation off")


def enter(path):
    with open(path) as namespace:
        checked(_libc.setns(namespace.fileno(), NETWORK))
