"""What a run does: its processes, their hosts and settings, and its faults."""

import random
from dataclasses import dataclass, field
from importlib import import_module
from itertools import product
from typing import NamedTuple

from .network import ROUTER, address

# Seeds take these in turn.
ROTATION = (
    *("devices", "engine", "locks", "collectives", "kv") * 3,
    *("counters", "barriers"),
    *("regions", "replicas", "drains", "replicas", "windows") * 2,
    *("store",) * 3,
)
NETWORK_FAULTS = ("delay", "partition")
DIRECTORY_FAULTS = ("wipe", "outage", "restore")


def workload(name):
    """A module of `workloads`, which has:

    ROLES: a function of a `Worker` for each process. The first is the one that others need most.
    CASES: by name, each `Target` that the pause matrix stops. Runs stop the first most often.
    VARIANTS: choices for a run to draw from. The first of each is the default.
    DEADLINES: the `Deadline`s that a run may shorten. With none, nothing is killed either.
    MAY_LOSE_MEMORY, if it loads and stores: a role that gets SIGBUS starts again.
    check(ops): yields violations, given the calls and the faults.
    audit(worker), if it tests a pool: runs in a new process, once the roles have stopped.
    """
    return import_module(f"{__package__}.workloads.{name}")


class Target(NamedTuple):
    """A role, and the kind of call that it must have been in for `seconds` when a fault comes."""

    role: str
    during: str | None = None
    seconds: float = 0


class Deadline(NamedTuple):
    """An environment variable, or a name that the workload looks for."""

    name: str
    seconds: float


TIMEOUTS = (Deadline("SOFTUB_TIMEOUT", 0.4), Deadline("SOFTUB_TIMEOUT", 0.8))


class Fault(NamedTuple):
    """An ended process restarts after `seconds`. Held packets arrive `linger` after that.

    A restore brings back the directory as it was `seconds` earlier.
    """

    kind: str
    at: float
    seconds: float
    target: Target | None = None
    routes: tuple = ()
    linger: float = 0


@dataclass
class Plan:
    workload: str
    seed: int
    hosts: dict
    keyed: bool
    variant: dict
    deadline: Deadline | None = None
    faults: list = field(default_factory=list)

    @property
    def gentle(self):
        """Whether its faults may cost nothing but time."""
        harsh = ("kill", *DIRECTORY_FAULTS)
        return not self.deadline and all(fault.kind not in harsh for fault in self.faults)

    def seconds(self, name):
        """That deadline, if this run shortens it."""
        return self.deadline.seconds if self.deadline and self.deadline.name == name else None


def placed(roles, layout):
    """Each role's host. Those that share one take the direct path."""
    hosts = {role: 0 if layout == "direct" else host for host, role in enumerate(roles)}
    if layout == "mixed":
        hosts[list(roles)[-1]] = 0
    return hosts


def draw(seed, name=None):
    name = name or ROTATION[seed % len(ROTATION)]
    rng, module = random.Random(f"{name} {seed}"), workload(name)
    (layout,) = rng.choices(["direct", "wire", "mixed"], [1, 4, 5])
    variant = {key: rng.choice(choices) for key, choices in module.VARIANTS.items()}
    plan = Plan(name, seed, placed(module.ROLES, layout), rng.random() < 0.5, variant)

    weights = {"pause": 3, "delay": 5, "partition": 2} if layout != "direct" else {"pause": 3}
    if module.DEADLINES and rng.random() < 0.7:
        weights["kill"] = 2
        if rng.random() < 0.8:
            plan.deadline = rng.choice(module.DEADLINES)

    if is_pool := hasattr(module, "audit"):
        weights["terminate"] = 2

    kinds = rng.choices(list(weights), list(weights.values()), k=rng.randint(3, 6))
    aimed = list(module.CASES.values())
    targets = aimed + [Target(role) for role in module.ROLES if all(role != t.role for t in aimed)]
    earliest = 0.1
    if plan.deadline and rng.random() < 0.5:
        # One pause comes alone, since peers can take over from a process only if they are running.
        seconds = _seconds(rng, "pause", plan.deadline)
        plan.faults.append(Fault("pause", earliest, seconds, targets.pop(0)))
        kinds, earliest = kinds[1:], min(seconds, 1.5)
    rng.shuffle(targets)
    for kind in kinds:
        at, seconds = earliest + rng.uniform(0, 2.4), _seconds(rng, kind, plan.deadline)
        if kind in NETWORK_FAULTS:
            linger = rng.choice([0, rng.uniform(0, 1.5)]) if kind == "delay" else 0
            plan.faults.append(Fault(kind, at, seconds, None, _routes(rng, plan), linger))
        elif targets:
            fault = Fault(kind, at, seconds, targets.pop())
            # A lender that is told to leave needs others that stay, and an operator may drain one.
            is_spared = _terminates_a_lender(fault) and any(map(_terminates_a_lender, plan.faults))
            plan.faults.append(fault._replace(kind="pause") if is_spared else fault)
    if is_pool and rng.random() < 0.7:
        plan.faults += _directory_faults(rng, plan)
    return plan


def _terminates_a_lender(fault):
    return fault.kind == "terminate" and fault.target.role.startswith("lender")


def _directory_faults(rng, plan):
    for kind in rng.choices(DIRECTORY_FAULTS, k=rng.choice([1, 1, 2])):
        yield Fault(kind, rng.uniform(0.1, 2), 0 if kind == "wipe" else rng.uniform(0.5, 3))
    if plan.variant["store"] == "etcd" and rng.random() < 0.3:
        route = ROUTER, address(rng.choice(list(plan.hosts.values())))
        yield Fault("partition", rng.uniform(0.1, 2.5), rng.uniform(0.5, 4), None, (route,))


def _seconds(rng, kind, deadline):
    if kind in ("kill", "terminate"):
        return rng.uniform(0.2, 1)
    if deadline:
        # Most outlast the deadline, and then the second or so that a failure waits for its fence.
        return deadline.seconds * rng.uniform(0.5, 1.2) + rng.uniform(0, 2.2)
    return rng.uniform(0.2, 4)


def _routes(rng, plan):
    """Between one host and the first or all of the others: one way or both, one rail or all."""
    hosts, rails = sorted(set(plan.hosts.values())), range(plan.variant.get("rails", 1))
    host = rng.choice(hosts)
    others = [other for other in hosts if other != host]
    near = [address(host, rail) for rail in rng.choice([rails, [rng.choice(rails)]])]
    far = [address(other, rail) for other in rng.choice([others, others[:1]]) for rail in rails]
    out, back = tuple(product(near, far)), tuple(product(far, near))
    return rng.choice([out, out, back, out + back])
