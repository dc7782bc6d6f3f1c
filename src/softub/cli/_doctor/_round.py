"""The doctor's round: the machine, and then the operators' questions in their order."""

import math
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from ipaddress import AddressValueError, IPv6Address

import softub
from softub._eid import eid_address
from softub.cli._doctor import _counters, _machine, _peers, _tables
from softub.cli._doctor._findings import Finding, report
from softub.cli._doctor._survey import Survey, ask_ubfm
from softub.cli._failure import BadUsage, Failure
from softub.cli._settings import Settings
from softub.cli._watching import PART_PATIENCE, Record, Sample, Watcher, with_rates
from softub.fabric._live._backend import LiveBackend

_PROBE_TIMEOUT = 2.0


def run(
    pids: Sequence[int] | None,
    peers: Sequence[str],
    settings: Settings,
    machine: bool,
    interval: float,
    since: float,
    as_json: bool,
) -> None:
    eids = [_checked_eid(peer) for peer in peers]
    watcher = Watcher(pids and [*pids, os.getpid()], settings.fabric, every_part=True)
    steps: dict[str, list[Finding]] = {"machine": [], "peers": [], "tables": [], "counters": []}
    if machine:
        steps["machine"] += _machine.check()
    with ExitStack() as stack:
        # What its own device loses is diagnosed with the rest, so it stays open.
        if eids:
            start = time.monotonic()
            steps["peers"] += _probe(eids, settings, stack)
            since = max(since, math.ceil(time.monotonic() - start + interval) + 60)
        elif machine and not settings.managed_by:
            steps["machine"] += _try_settings(settings)
        _examine(watcher, interval, since, steps)
    if faults := report(steps, as_json):
        raise Failure(f"the doctor found {faults} fault{'s' * (faults > 1)}")


def _checked_eid(text: str) -> str:
    try:
        return IPv6Address(text.strip()).exploded
    except AddressValueError:
        # The text is not repeated, since it may be a ticket.
        raise BadUsage("--peer takes an EID, as device.eid or ticket.eid gives it") from None


def _host(settings: Settings) -> str:
    return (settings.address or os.environ.get("SOFTUB_ADDRESS", "")).partition(":")[0]


def _unusable(settings: Settings, error: softub.Error) -> Finding:
    host = _host(settings)
    cause, _, step = str(error).partition("; ")
    kind = "wrong_address" if "address" in cause else "settings"
    step = step or "correct the option, or its SOFTUB_* variable"
    return Finding("fault", kind, f"opening a device{f' at {host}' if host else ''}", cause, step)


def _open(settings: Settings) -> softub.Device:
    # The port and the name that the settings give may be those of a running program.
    own = replace(settings, address=_host(settings), name=settings.name or "")
    return softub.open(**replace(own, timeout=_PROBE_TIMEOUT).arguments(), inject="")


def _try_settings(settings: Settings) -> list[Finding]:
    try:
        with _open(settings) as device:
            host = device.address.rpartition(":")[0]
            return [Finding("ok", "settings", "settings", f"a device opens, on {host}")]
    except softub.Error as error:
        return [_unusable(settings, error)]


def _probe(eids: Sequence[str], settings: Settings, stack: ExitStack) -> list[Finding]:
    try:
        name = settings.managed_by
        # Opening would wait long for a UBFM.
        if name and isinstance(why := ask_ubfm(LiveBackend(name, patience=PART_PATIENCE)), str):
            cause = f"no device can open to ask the peers, for want of a UBFM: {why}"
            return [Finding("fault", "ubfm", name, cause, "mend that, and run this again")]
        device = stack.enter_context(_open(settings))
    except softub.Error as error:
        return [_unusable(settings, error)]
    findings = []
    for eid in eids:
        peer = eid_address(int(IPv6Address(eid)))
        try:
            cause = f"it answered a ping in {device.ping(eid) * 1e3:.1f} ms"
            findings.append(Finding("ok", "peers", peer, cause))
        except (softub.PeerLost, softub.KeyMismatch) as error:
            # The device has noted the loss, whose cause is the fault.
            findings.append(Finding("note", "peers", peer, *str(error).split("; ", 1)))
        except softub.Error as error:
            cause, _, step = str(error).partition("; ")
            kind = "silent_peer" if isinstance(error, softub.Timeout) else "wrong_address"
            findings.append(Finding("fault", kind, peer, cause, step or "check the EID"))
    return findings


def _examine(
    watcher: Watcher, interval: float, since: float, steps: dict[str, list[Finding]]
) -> None:
    before = watcher.sample()
    if not before.devices and not before.fabrics:
        steps["peers"].append(Finding("ok", "peers", "devices", "none is running"))
        return
    # The two descriptions enclose both samples, to show whether the UBFM wrote meanwhile.
    first = _descriptions(watcher, before, {})
    before = watcher.sample() if first else before
    time.sleep(interval)
    after = watcher.sample()
    second = _descriptions(watcher, after, first)
    view = with_rates(before, after)

    surveys = {}
    for fabric in view["fabrics"]:
        name = fabric["name"]
        if name not in second:
            cause = f"its part did not answer in {PART_PATIENCE:g} s, so no packet moves"
            step = "resume its process, which `ps` shows as softub.fabric._live._part_main"
            steps["tables"].append(Finding("fault", "fabric_down", name, cause, step))
            continue
        said, earlier = second[name], before.fabrics.get(name, fabric)["nodes"]
        described, silence = (None, said) if isinstance(said, str) else (said, None)
        survey = Survey(name, watcher.parts[name].plan.topology, described, fabric["nodes"])
        surveys[name] = survey
        steps["tables"] += _tables.check(survey, silence, first.get(name), earlier)
        steps["counters"] += _counters.of_fabric(survey, earlier, view["seconds"])

    devices = view["devices"]
    if found := list(_peers.check(devices, surveys, since)):
        steps["peers"] += found
    else:
        cause = f"{len(devices)} running, and none has lost a peer in the last {since:g} s"
        steps["peers"].append(Finding("ok", "peers", "devices", cause))
    steps["counters"] += _counters.of_devices(devices, view["seconds"])
    if not steps["counters"]:
        cause = f"no drops and no backpressure in {view['seconds']:.1f} s"
        steps["counters"].append(Finding("ok", "counters", "traffic", cause))


def _descriptions(
    watcher: Watcher, sample: Sample, known: dict[str, Record | str]
) -> dict[str, Record | str]:
    """A UBFM that has kept the doctor waiting once is not asked again."""
    return {
        name: known[name] if isinstance(known.get(name), str) else ask_ubfm(watcher.parts[name])
        for name, fabric in sample.fabrics.items()
        if fabric["state"] == "running"
    }
