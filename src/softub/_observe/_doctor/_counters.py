"""Findings from the drop and backpressure counters."""

from collections.abc import Iterator, Mapping, Sequence

from softub._base import count, listed
from softub._observe._doctor._findings import Finding
from softub._observe._doctor._network import SLOWER
from softub._observe._doctor._peers import title
from softub._observe._doctor._survey import Survey
from softub._observe._status import Record, port_name, stalled

# A port that has no credit for this share of the time is held back.
_HELD_BACK = 0.25
# Below this, it has credit. With the gap, a slightly less stalled port is not named as the cause.
_FREE = 0.1
_REMEDIES = (
    "send less toward it or in smaller slices, give the urgent class more scheduler weight, or "
    "place the traffic on nearer nodes"
)
_SAME_KEY = "give every process one key file"
_CAPTURE = "record the packets with `softub capture`"

# By counter: the kind of fault while it rises, or None for a note; what it counts; the next step.
_Meanings = Mapping[str, tuple[str | None, str, str]]
_OF_DEVICES: _Meanings = {
    "key_mismatches": ("wrong_key", "set-ups failed for a wrong or missing key", _SAME_KEY),
    "auth_failures": (None, "packets failed authentication", f"{_SAME_KEY}, or {_CAPTURE}"),
    "access_denied": (None, "accesses were refused", "check its users' tickets and ranges"),
    "icrc_errors": (None, "packets came damaged", "check the network's cables and offloads"),
    "send_errors": (None, "packets could not be sent", "check its address, routes and MTU"),
    "queue_full": (None, "posts met a full Jetty", "poll more often, or raise queue_depth"),
    "registrations_refused": (None, "registrations were over the cap", "raise max_registered"),
}
_OF_NODES: _Meanings = {
    "wrong_partition": (
        "partition_mismatch",
        "packets came from another partition, and were dropped",
        "open the sender and its peer with the same partition=",
    ),
    "wrong_npi": (
        "partition_mismatch",
        "IP packets were kept out by a NIC's partition",
        "start both NICs with the same --npi, and at most one with --low-privilege",
    ),
    "no_ip_route": (None, "IP packets were for an address that no NIC has", "start its NIC"),
    "not_allowed": (
        "access_list",
        "requests came from endpoints that an access list leaves out",
        "add them with Fabric.allow",
    ),
    "no_route": ("drops", "packets had no route", "mend the links and tables that are named above"),
    "out_of_layers": ("drops", "packets ran out of virtual lanes", "raise the setting `layers`"),
    "no_entity": (None, "packets came for a device that had gone", "give its users new tickets"),
    "refused_from_entity": (
        "drops",
        "packets of its own devices were malformed, or had another's address",
        _CAPTURE,
    ),
    "entity_stalled": (
        "dead_peer",
        "packets were dropped for a device that takes none",
        "resume or end the stopped process on that node",
    ),
}
_OF_PORTS: _Meanings = {
    "dropped": ("drops", "packets were dropped", "turn flow_control on, or raise `buffer`"),
    "link_retries": (
        None,
        "its link sent packets again",
        "check the cable's error_rate, or the trunk's network",
    ),
    "send_errors": (None, "sends on its trunk failed", "check the route and MTU to the far part"),
}


def of_devices(devices: Sequence[Record], seconds: float) -> Iterator[Finding]:
    for device in devices:
        # Tries come up to 30 s apart, so an interval would miss them.
        counters = device.get("counters", {})
        if (failed := counters.get("streams_failed", 0)) > counters.get("streams_opened", 0):
            cause = f"{count(failed, 'TCP connection')} to its peers did not open, {SLOWER}"
            step = "admit TCP wherever UDP is admitted, unless those peers are behind NAT"
            yield Finding("note", "firewall", title(device), cause, step)
        if rates := device.get("rates"):
            yield from _rising(title(device), rates, _OF_DEVICES, seconds)
            if rates["retransmits"] > max(10, rates["packets_sent"] / 100):
                share = rates["retransmits"] / max(rates["packets_sent"], rates["retransmits"])
                cause = f"{share:.0%} of its packets are resends"
                step = "look for loss on the way, small socket buffers at its peers, or faults="
                yield Finding("note", "drops", title(device), cause, step)


def of_fabric(survey: Survey, earlier: Record, seconds: float) -> Iterator[Finding]:
    """`earlier` has the nodes as they were at the start of the interval."""
    for name, node in survey.nodes.items():
        yield from _rising(name, node["rates"], _OF_NODES, seconds)
        for port in node["ports"]:
            yield from _rising(port_name(name, port), port["rates"], _OF_PORTS, seconds)
    yield from _backpressure(survey, earlier)


def _rising(subject: str, rates: Record, meanings: _Meanings, seconds: float) -> Iterator[Finding]:
    for counter, (kind, what, step) in meanings.items():
        if rate := rates.get(counter):
            cause = (
                f"{what}: {counter} rose by {max(1, round(rate * seconds)):,} in {seconds:.1f} s"
            )
            yield Finding("fault" if kind else "note", kind or "drops", subject, cause, step)


def _backpressure(survey: Survey, earlier: Record) -> Iterator[Finding]:
    """Find where it starts: a port with credit and a standing queue, beyond a stalled one."""
    nodes = survey.nodes
    behind: dict[str, list[tuple[str, Record]]] = {}
    for name, node in nodes.items():
        for port in node["ports"]:
            if stalled(port) >= _HELD_BACK:
                behind.setdefault(port["to"], []).append((name, port))

    def spread(start: str) -> str:
        reached, ways = [start], []
        for node in reached:
            for name, port in behind.get(node, ()):
                ways.append(f"{port_name(name, port)} ({stalled(port):.0%} of the time)")
                reached += [] if name in reached else [name]
        return f"It holds back {listed(ways, 8)}"

    kinds = {node.name: node.kind for node in survey.topology.nodes}
    for name in sorted(behind.keys() & nodes.keys()):
        ports, before = nodes[name]["ports"], (earlier if name in earlier else nodes)[name]["ports"]
        roots = [
            port
            for port, then in zip(ports, before, strict=True)
            if stalled(port) < _FREE
            and min(port["queued_bytes"], then["queued_bytes"]) >= survey.topology.settings.mtu
        ]
        for port in roots:
            cause = (
                f"it starts at this port, which has credit and sends "
                f"{port['rates']['bytes_sent'] * 8e-6:,.1f} Mbit/s with {port['queued_bytes']:,} "
                f"bytes waiting. {spread(name)}"
            )
            yield Finding("fault", "backpressure", port_name(name, port), cause, _REMEDIES)
        if roots or any(stalled(port) >= _FREE for port in ports):
            continue
        # Software is slower than a link, so this is how any sender at full speed is paced.
        if kinds[name] == "host":
            cause = f"its devices take packets more slowly than they come. {spread(name)}"
            step = "give their processes more CPU, if that rate is too low"
        else:
            cause = f"no queue stands in it, so credit is short for the round trip. {spread(name)}"
            step = "raise `buffer` or `credit_share`; `softub plan link` gives the size"
        yield Finding("note", "backpressure", name, cause, step)
