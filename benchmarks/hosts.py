"""Two hosts: network namespaces, and the links that can join them. Every MTU is 1500."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks import namespace, processes
from benchmarks.contenders import c_programs

BOTTLENECK_BITS = 10**9
ROUND_TRIP_MILLISECONDS = 10
_MTU = 1500


class Host(NamedTuple):
    pid: int
    address: str

    def bytes_carried(self) -> int:
        """What its link has received and sent."""
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        (counts,) = (line.partition(":")[2].split() for line in lines if "eth0:" in line)
        return int(counts[0]) + int(counts[8])


Link = Callable[[ExitStack], tuple[Host, Host]]
"""Makes the initiator's host and the target's, which last as long as the stack."""


def veth(stack: ExitStack) -> tuple[Host, Host]:
    pair = _hosts(stack, "10.0.0.1", "10.0.0.2")
    namespace.join(dict(pair), _MTU)
    return pair


def delayed(stack: ExitStack) -> tuple[Host, Host]:
    pair = _hosts(stack, "10.0.0.1", "10.0.0.2")
    one_way = ROUND_TRIP_MILLISECONDS * 1000 // 2
    command = [c_programs.build("delay"), one_way, *(host.pid for host in pair)]
    stack.enter_context(processes.Child(command)).read_line()
    namespace.configure(dict(pair))
    return pair


def bottleneck(queue_milliseconds: int, stack: ExitStack) -> tuple[Host, Host]:
    """The queue is in a router, since one in the sender's own host would block it and not drop."""
    pair = _hosts(stack, "10.0.0.1", "10.0.1.1")
    router = stack.enter_context(namespace.another())
    _run(router, "echo 1 > /proc/sys/net/ipv4/ip_forward")
    for number, host in enumerate(pair):
        port, gateway = f"port{number}", f"10.0.{number}.254"
        _run(
            router,
            f"ip link add name {port} type veth peer name eth0 netns {host.pid}",
            f"ip address add {gateway}/24 dev {port}",
            f"ip link set {port} up",
        )
        namespace.configure({host.pid: host.address})
        _run(host.pid, f"ip route add default via {gateway}")
    # With a bucket under 64 KiB, tbf cuts a segmented burst into packets, as a switch would see it.
    shape = f"rate {BOTTLENECK_BITS}bit burst 32k latency {queue_milliseconds}ms"
    _run(router, f"tc qdisc add dev port1 root tbf {shape}")
    return pair


def choose_congestion_control(host: Host, name: str) -> None:
    """By route, since a namespace's default may be only one that any user is allowed."""
    change = f"ip route change $route congctl lock {name}"
    _run(host.pid, f"ip route show | sed s/linkdown// | while read route; do {change}; done")


def _hosts(stack: ExitStack, near: str, far: str) -> tuple[Host, Host]:
    first, second = (stack.enter_context(namespace.another()) for _ in range(2))
    return Host(first, near), Host(second, far)


def _run(pid: int, *lines: str) -> None:
    processes.run([*namespace.inside(pid), "sh", "-ec", "\n".join(lines)])
