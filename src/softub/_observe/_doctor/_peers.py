"""Which peers each device has lost, and why."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from ipaddress import IPv6Address

from softub._base import Loss, count, is_flat, is_loopback, matches
from softub._core import (
    KEY_MISMATCHES,
    UNROUTABLE,
    eid_address,
    eid_host,
    is_on_this_host,
    source_toward,
)
from softub._observe._doctor._findings import Finding
from softub._observe._doctor._network import is_remote, tcp_failure
from softub._observe._doctor._survey import Survey
from softub._observe._status import Record
from softub._topology import ENTITY_BITS

_GONE = {
    Loss.UNREACHABLE: "nothing listens at its address",
    Loss.CLOSED: "it closed its device",
    Loss.EXITED: "it has exited",
}
# A channel that was forgotten opens again by itself, and a port that is down is its own finding.
_TRANSIENT = (Loss.IDLE, Loss.UNKNOWN_CHANNEL, Loss.PORT_DOWN)
# A live peer answers a probe far sooner than this.
_OVERDUE_MS = 2000
OWN_DEVICE = "the doctor's own device"
_RESTART = "start it again, and give its users new tickets"

# A kind, a cause and the next step.
_Verdict = tuple[str, str, str]


def check(
    devices: Sequence[Record],
    surveys: Mapping[str, Survey],
    since: float,
    unanswered: Sequence[str],
) -> Iterator[Finding]:
    """`unanswered` are the peers whose pings from the doctor's own device have failed."""
    for device in devices:
        if device["state"] != "running":
            yield _not_running(device)
        if "counters" not in device:
            continue
        if is_own(device):
            # Each is a fault, even if the device has forgotten why or would try again.
            losses = {eid: loss for eid, (loss, _) in _failures(device, math.inf).items()}
            failures = {eid: (losses.get(eid, Loss.SILENT), "a ping failed") for eid in unanswered}
        else:
            failures = _failures(device, since)
        heard = {p["eid"] for p in device["peers"] if p["connected"]}
        heard = (heard | {home["eid"] for home in device["linked"]}) - failures.keys()
        if heard:
            scope = f"It still reaches {count(len(heard), 'other')}."
        elif len(failures) > 1:
            scope = f"All {len(failures)} of its peers fail, so suspect its own end first."
        else:
            scope = ""
        # Managed fabrics give out the same EIDs.
        others = {d["eid"]: d for d in devices if d["fabric"] == device["fabric"]}
        for eid, (loss, symptom) in failures.items():
            survey = surveys.get(device["fabric"])
            kind, cause, step = _verdict(device, eid, loss, others.get(eid), survey)
            named = survey and (survey.endpoint(eid) or {}).get("name")
            peer = named or eid_address(int(IPv6Address(eid)))
            text = f"{cause}. For {title(device)}, {symptom}. {scope}".rstrip()
            yield Finding("fault", kind, peer, text, step)


def is_own(device: Record) -> bool:
    return bool(device["pid"] == os.getpid())


def title(device: Record) -> str:
    if is_own(device):
        return OWN_DEVICE
    where = f"{device['name'] or 'a device'} on {device['node']}"
    process = f"process {device['pid']}, {device['program']}"
    return f"{where if device['node'] else device['address']} ({process})"


def _not_running(device: Record) -> Finding:
    kind, cause, step = {
        "stopped": (
            "dead_peer",
            "its process is stopped, so it answers nobody",
            f"resume it with `kill -CONT {device['pid']}`, or leave its debugger",
        ),
        "silent": (
            "dead_peer",
            "its device does not answer, though its process exists",
            "see whether the process is frozen, swapped out or starved of CPU",
        ),
        "port down": (
            "link_down",
            "its port is down, by injection or after a failure that it printed",
            f"`softub inject {device['pid']} event=port_active`, or open a new device",
        ),
        "incompatible": ("version", "it runs another version of softub", "use that one's doctor"),
    }[device["state"]]
    return Finding("fault", kind, title(device), cause, step)


def _failures(device: Record, since: float) -> dict[str, tuple[int, str]]:
    """By peer: the Loss, and what the device has seen."""
    failures = {
        lost["eid"]: (
            lost["cause"],
            f"{count(lost['requests'], 'request')} to it failed, the last "
            f"{lost['ago_ms'] / 1000:.0f} s ago",
        )
        for lost in device["lost"]
        if lost["ago_ms"] <= 1000 * since and lost["cause"] not in _TRANSIENT
    }
    # A loss closes the channels, so one that is open has been made since.
    for peer in device["peers"]:
        if peer["connected"]:
            failures.pop(peer["eid"], None)
    for peer in device["peers"]:
        if peer["awaited"] and peer["quiet_ms"] >= _OVERDUE_MS:
            waited = f"requests have waited {peer['quiet_ms'] / 1000:.0f} s with no word from it"
            failures[peer["eid"]] = Loss.SILENT, waited
    return failures


def _verdict(
    device: Record, eid: str, loss: int, peer: Record | None, survey: Survey | None
) -> _Verdict:
    if loss in KEY_MISMATCHES:
        cause, _, step = KEY_MISMATCHES[loss].partition("; ")
        return "wrong_key", f"It {cause}", step
    if loss in UNROUTABLE:
        cause, _, step = UNROUTABLE[loss].partition("; ")
        return "wrong_address", cause[0].upper() + cause[1:], step
    if loss == Loss.VERSION:
        return "version", "It runs another version of softub", "run the same one at both ends"
    if loss == Loss.FULL:
        return "limit", "It has as many channels as it can hold", "give it fewer peers"
    if loss == Loss.NO_DIRECT_PATH:
        return "settings", "The direct path cannot reach it", "open the device with path='auto'"
    if loss == Loss.FABRIC_GONE or (device["fabric"] and survey is None):
        step = "start or resume the fabric; after a new start, open new devices"
        return "fabric_down", f"The fabric {device['fabric']} is not running", step
    number = int(IPv6Address(eid))
    if is_flat(number) != (survey is None):
        cause = "Its EID is of another kind of fabric than the device's"
        return "wrong_address", cause, "give both the same fabric=, or neither"
    if peer and peer["state"] != "running":
        return "dead_peer", f"Its state is '{peer['state']}'", _not_running(peer).next_step
    if survey:
        return _on_fabric(device, eid, survey)
    # Only for the peers that were asked about, since each try may take seconds.
    is_unheard = is_own(device) and loss in (Loss.SILENT, Loss.UNREACHABLE) and is_remote(number)
    if is_unheard and not tcp_failure(number):
        verb = "drops" if loss == Loss.SILENT else "rejects"
        cause = f"It answers on TCP, so a firewall {verb} UDP"
        return "firewall", cause, f"admit UDP port {number & 0xFFFF}, and the answers from it"
    return _on_flat(int(IPv6Address(device["eid"])), number, loss, peer)


def _on_flat(own: int, eid: int, loss: int, peer: Record | None) -> _Verdict:
    host, own_host = eid_host(eid), eid_host(own)
    if loss == Loss.UNKNOWN_DEVICE:
        cause = "Another device has that address now, so the ticket is from before a restart"
        return "wrong_address", cause, "get a new ticket from it"
    if host and not source_toward(host):
        step = "open it with an address= that this host can reach, or add the route"
        return "wrong_address", f"This host has no route to {host}", step
    if is_loopback(own_host) and not is_on_this_host(eid):
        cause = "It is on another host, and the device that calls it listens only on loopback"
        return "wrong_address", cause, "open that device with address=, or set SOFTUB_ADDRESS"
    if is_loopback(host) and not is_loopback(own_host) and peer is None:
        cause = "Its EID names loopback, and no device of this host has that EID"
        step = f"if it is on another host, open it there with address=; if not, {_RESTART}"
        return "wrong_address", cause, step
    if loss == Loss.UNREACHABLE and is_remote(eid):
        step = f"if it runs, a firewall rejects UDP port {eid & 0xFFFF}; if not, {_RESTART}"
        return "dead_peer", _GONE[Loss.UNREACHABLE].capitalize(), step
    if loss in _GONE:
        return "dead_peer", _GONE[loss].capitalize(), _RESTART
    if peer:
        step = "try again; if it fails again, check both ends' faults= and any firewall"
        return "dead_peer", "It was silent, though its process runs now", step
    step = (
        f"run `softub doctor` on {host or 'its host'}, and check that UDP port {eid & 0xFFFF} "
        "gets through every firewall. A peer behind NAT must make contact first"
    )
    return "dead_peer", "It does not answer: it is stopped, its host is down, or UDP is lost", step


def _on_fabric(device: Record, eid: str, survey: Survey) -> _Verdict:
    own, place, endpoint = survey.place(device["eid"]), survey.place(eid), survey.endpoint(eid)
    if place is None:
        if endpoint and endpoint["node"] and endpoint["node"] not in survey.nodes:
            cause = f"The part that runs its node, {endpoint['node']}, does not answer"
            return "dead_peer", cause, "start that part again with `softub fabric up`"
        if endpoint or _could_be_ours(eid, survey):
            return "dead_peer", "It has exited or closed its device", _RESTART
        cause = f"The fabric {survey.name} never gave out that EID"
        return "wrong_address", cause, "open both devices with the same fabric="
    node, upi = place
    if own and own[1] != upi:
        theirs = endpoint["partition"] if endpoint else f"UPI {upi}"
        ours = (survey.endpoint(device["eid"]) or {"partition": f"UPI {own[1]}"})["partition"]
        cause = f"It is in the partition {theirs!r} and its caller in {ours!r}"
        return "partition_mismatch", cause, "open both with the same partition="
    allowed = endpoint["allow"] if endpoint else None
    if endpoint and allowed is not None and not matches(device["name"], allowed):
        cause = f"Its access list ({' '.join(allowed) or 'nobody'}) does not admit its caller"
        step = f"add the caller's name= with Fabric.allow({endpoint['name']!r}, ...)"
        return "access_list", cause, step
    if not survey.joins(device["node"], node):
        cause = f"No working links lead from {device['node']} to its node, {node}"
        return "link_down", cause, "restore the links that are listed below"
    cause = f"It is open on {node}, may be reached from {device['node']}, and was silent"
    return "silent_peer", cause, "mend any fault of the tables or counters below, and try again"


def _could_be_ours(eid: str, survey: Survey) -> bool:
    """An endpoint with no name is forgotten when it closes, but its EID follows the plan."""
    plan = survey.topology.eids
    node = (int(IPv6Address(eid)) ^ plan.prefix) >> plan.entity_bits
    return node in {each["cna"] >> ENTITY_BITS for each in survey.nodes.values()}
