"""The doctor's steps: the machine, lost peers, the fabric's tables, and counters."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from ipaddress import IPv6Address

import softub
from softub._base import without_port
from softub._core import Settings, control, eid_address, host_of
from softub._observe._doctor import _counters, _machine, _network, _peers, _tables
from softub._observe._doctor._findings import Finding
from softub._observe._doctor._survey import Survey, ask_ubfm
from softub._observe._status import PART_TIMEOUT, Record, Sample, Watcher, with_rates
from softub.fabric import LiveBackend

_PROBE_TIMEOUT = 2.0


def diagnose(
    pids: Sequence[int] | None,
    eids: Sequence[str],
    settings: Settings,
    *,
    machine: bool,
    interval: float,
    since: float,
) -> dict[str, list[Finding]]:
    """The findings of each step. A device with `settings` pings the peers that have `eids`."""
    watcher = Watcher(pids and [*pids, os.getpid()], settings.fabric, every_part=True)
    steps: dict[str, list[Finding]] = {"machine": [], "peers": [], "tables": [], "counters": []}
    if machine:
        steps["machine"] += _machine.check()
    with ExitStack() as stack:
        # The probing device stays open, so that its lost peers are diagnosed with the others.
        steps["peers"], unanswered = _probe(eids, settings, stack) if eids else ([], [])
        steps["peers"] += _without_devices(pids or ())
        _examine(watcher, interval, since, unanswered, steps)
    # Last, since a device that opens sets the UBFM to work on the tables.
    if machine and not eids:
        steps["machine"] += _try_settings(settings, steps["tables"])
    return steps


def _without_devices(pids: Sequence[int]) -> Iterator[Finding]:
    for pid in pids:
        # It may have exited.
        with suppress(softub.Error):
            if not control.sockets_of(pid):
                cause = "it has no device, so nothing of it was examined"
                step = "if it is a shell or a launcher, give its children's ids, or no --pid"
                yield Finding("note", "peers", f"process {pid}", cause, step)


def _open(settings: Settings) -> softub.Device | Finding:
    """The doctor's own device, or why there is none."""
    # The port and the name that the settings give may be those of a running program.
    host = without_port(settings.address or os.environ.get("SOFTUB_ADDRESS", ""))
    own = replace(settings, address=host, name=settings.name or "", timeout=_PROBE_TIMEOUT)
    try:
        name = settings.managed_by
        # Opening would wait long for a UBFM.
        if name and isinstance(why := ask_ubfm(LiveBackend(name, timeout=PART_TIMEOUT)), str):
            cause = f"no device can open, for want of a UBFM: {why}"
            return Finding("fault", "ubfm", name, cause, "mend that, and run this again")
        return softub.open(**own.arguments(), inject="")
    except softub.Error as error:
        cause, _, step = str(error).partition("; ")
        kind = "wrong_address" if "address" in cause.lower() else "settings"
        return Finding(
            "fault",
            "wrong_key" if isinstance(error, softub.KeyMismatch) else kind,
            f"{_peers.OWN_DEVICE}{f' at {host}' if host else ''}",
            cause,
            step or "correct the option, or its SOFTUB_* variable",
        )


def _try_settings(settings: Settings, tables: Sequence[Finding]) -> list[Finding]:
    node = settings.node or os.environ.get("SOFTUB_NODE", "").strip()
    # --fabric alone only chooses what to look at, and a fabric that is down has been named.
    is_down = any(each.level == "fault" and each.kind in ("ubfm", "fabric_down") for each in tables)
    if settings.managed_by and (is_down or not node):
        return []
    if isinstance(device := _open(settings), Finding):
        return [device]
    with device:
        place = node if settings.managed_by else host_of(device)
        return [Finding("ok", "settings", "settings", f"a device opens, on {place}")]


def _probe(
    eids: Sequence[str], settings: Settings, stack: ExitStack
) -> tuple[list[Finding], list[str]]:
    """Also return the peers that its device has lost, which are diagnosed with all others."""
    if isinstance(device := _open(settings), Finding):
        return [device], []
    stack.enter_context(device)
    findings, unanswered = [], []
    for eid in eids:
        peer = eid_address(int(IPv6Address(eid)))
        try:
            cause = f"it answered a ping in {device.ping(eid) * 1e3:.1f} ms"
            findings.append(Finding("ok", "peers", peer, cause))
            findings += _network.check(device, eid)
        except (softub.PeerLost, softub.KeyMismatch):
            unanswered.append(eid)
        except softub.Error as error:
            cause, _, step = str(error).partition("; ")
            kind = "silent_peer" if isinstance(error, softub.Timeout) else "wrong_address"
            findings.append(Finding("fault", kind, peer, cause, step or "check the EID"))
    return findings, unanswered


def _examine(
    watcher: Watcher,
    interval: float,
    since: float,
    unanswered: Sequence[str],
    steps: dict[str, list[Finding]],
) -> None:
    before = watcher.sample()
    if not before.devices and not before.fabrics:
        steps["peers"].append(Finding("ok", "peers", "devices", "none was found"))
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
            cause = f"its part did not answer in {PART_TIMEOUT:g} s, so no packet moves"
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
    if found := list(_peers.check(devices, surveys, since, unanswered)):
        steps["peers"] += found
    else:
        others = sum(not _peers.is_own(device) for device in devices)
        cause = f"{others} running, and none has lost a peer in the last {since:g} s"
        steps["peers"].append(Finding("ok", "peers", "devices", cause))
    steps["counters"] += _counters.of_devices(devices, view["seconds"])
    if not steps["counters"]:
        cause = f"no drops and no backpressure in {view['seconds']:.1f} s"
        steps["counters"].append(Finding("ok", "counters", "traffic", cause))


def _descriptions(
    watcher: Watcher, sample: Sample, known: dict[str, Record | str]
) -> dict[str, Record | str]:
    """Each running fabric's description. A UBFM that failed to answer is not asked again."""
    return {
        name: known[name] if isinstance(known.get(name), str) else ask_ubfm(watcher.parts[name])
        for name, fabric in sample.fabrics.items()
        if fabric["state"] == "running"
    }
