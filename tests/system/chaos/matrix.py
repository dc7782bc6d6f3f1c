"""The pause matrix: with default settings, each role in turn is paused, and then killed."""

from importlib.util import find_spec

from . import checks
from .history import FAILED, IN_DOUBT
from .plan import ROTATION, Fault, Plan, placed, workload
from .run import judge, perform

# How long the peers of a killed process are watched.
WATCH = 4


def workloads():
    return [*dict.fromkeys(ROTATION), *["pytorch", "checkpoints"] * bool(find_spec("torch"))]


def plans(names, kind, seconds):
    """On the direct path all share a host and have no key.

    On the wire each has a host, and a pool's directory is in etcd.
    """
    made = {}
    for name in names:
        module = workload(name)
        variant = {key: choices[0] for key, choices in module.VARIANTS.items()}
        for case, target in module.CASES.items():
            for path in ("direct", "wire"):
                hosts, faults = placed(module.ROLES, path), [Fault(kind, 0.3, seconds, target)]
                store = {"store": "etcd"} if path == "wire" and "store" in variant else {}
                plan = Plan(name, 0, hosts, path == "wire", variant | store, faults=faults)
                made[f"{kind} {name} {case} {path}".replace(" ", "-")] = plan
    return made


def run(plan, folder, key):
    """Returns the report, and what the fault cost the other roles."""
    (fault,) = plan.faults
    whole, faults, ops = perform(plan, folder, key, restart=fault.kind != "kill")
    report = judge(plan, whole, faults, ops)
    if not faults:
        return report, "it never began"
    if fault.target.during and not faults[0].caught:
        report.violations.append(checks.violation(f"it was never in a call: {fault.target}"))
    others = plan.hosts.keys() - {fault.target.role}
    peers = [op for op in ops if op.end > faults[0].start and _role(op) in others]
    longest = max((min(op.end, whole.end) - op.start for op in peers), default=0)
    if fault.kind == "kill" and (reported := _reported(peers, faults[0].start, whole.end)):
        return report, reported
    return report, f"its peers' longest call took {longest:.2f} s"


def _reported(ops, killed, end):
    """How long it took until each peer that needed the dead had said so, if any did.

    That includes the time before a peer next needed it, so the call's own is given too.
    """
    reports = []
    for calls in checks.grouped(ops, "who"):
        told = [op for op in calls if op.outcome == FAILED or getattr(op, "noticed", False)]
        if told:
            reports.append(told[0])
        elif calls[-1].outcome == IN_DOUBT and calls[-1].start < end - WATCH / 2:
            return f"{calls[-1].who} was still waiting after {end - killed:.2f} s"
    if not reports:
        return None
    delay = max(op.end for op in reports) - killed
    wait = max(op.end - max(op.start, killed) for op in reports)
    return f"reported after {delay:.2f} s, of which a call waited {wait:.2f} s"


def _role(op):
    return op.who.rpartition(".")[0]
