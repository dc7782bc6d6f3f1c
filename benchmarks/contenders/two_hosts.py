"""A transfer between two hosts, by any library that `benchmarks.ends` has."""

import atexit
import dataclasses
import functools
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks import cores, hosts, namespace, peers, processes
from benchmarks.contenders import c_programs, softub_home
from benchmarks.ends import Plan
from benchmarks.model import MIB, BenchmarkError, Contender, Work

TOPOLOGY = "clos:hosts=4,leaves=2,spines=2"
_PARTS = """shape = "{}"
[parts.initiator]
address = "{}:4800"
nodes = ["host0", "host1", "leaf0", "spine*"]
[parts.target]
address = "{}:4800"
nodes = ["host2", "host3", "leaf1"]
"""
_CERTIFY = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=target"
_INSTALLED_APART = ("mooncake", "nixl")
# UCX looks for links in /sys, which would otherwise list the machine's own.
_OWN_SYSFS = ["unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys; exec "$@"', "sh"]
_WARM_UP_SHARE = 0.25


@dataclass(frozen=True)
class Setting:
    """What softub and its peer both meet."""

    link: hosts.Link = hosts.veth
    keyed: bool = True
    """Only softub takes the key."""
    initiators: int = 1
    busy: bool = False
    """A process spins on each core."""
    usual_buffers: bool = False
    """As if `net.core.rmem_max` and `wmem_max` were 212992."""
    rival: bool = False
    """One TCP flow runs the same way all the time."""
    congestion_control: str | None = None
    """Of every TCP connection, in place of the machine's."""
    seconds: float = 0.2


@dataclass(frozen=True)
class Outcome:
    cost: float
    """Seconds for each operation, of all initiators together."""
    resent: float = 0
    """The share of the initiators' packets that were repeats."""
    rival_rate: float = 0
    """The bytes a second that the rival delivered meanwhile."""


@dataclass(frozen=True)
class Form:
    """One way to run a library."""

    library: str
    setting: Setting
    pinned: bool = False
    env: Mapping[str, str] = field(default_factory=dict)

    def __call__(self, work: Work, directory: Path) -> float:
        return self.measure(work, directory).cost

    def measure(self, work: Work, directory: Path) -> Outcome:
        with ExitStack() as stack:
            pair = self.setting.link(stack)
            if name := self.setting.congestion_control:
                for host in pair:
                    hosts.choose_congestion_control(host, name)
            initiators, target = self._start(stack, pair, work, directory)
            (contact,) = _call(target, "lend")
            if work.op == "first batch":
                outcome = Outcome(*_call(initiators, "first", contact))
            else:
                _call(initiators, "connect", contact)
                outcome = self._repeat(pair, initiators, work, directory)
            if [crc for (crc,) in _call(initiators, "checksums")] != _call(target, "checksums")[0]:
                raise BenchmarkError(f"the two ends of {self.library} do not hold the same bytes")
            return outcome

    def _repeat(
        self,
        pair: tuple[hosts.Host, hosts.Host],
        initiators: processes.Child,
        work: Work,
        directory: Path,
    ) -> Outcome:
        setting = self.setting
        with ExitStack() as load:
            for cpu in os.sched_getaffinity(0) if setting.busy else ():
                load.enter_context(processes.Child(["sh", "-c", "while :; do :; done"], cpu=cpu))
            rival_bytes = _rival(load, pair, directory) if setting.rival else lambda: 0
            _call(initiators, "repeat", time.monotonic() + setting.seconds * _WARM_UP_SHARE)
            _call(initiators, "renew")

            asked, rival_before = time.monotonic(), rival_bytes()
            carried, start = pair[1].bytes_carried(), time.monotonic()
            counts, ends = zip(*_call(initiators, "repeat", start + setting.seconds), strict=True)
            rival_rate = (rival_bytes() - rival_before) / (time.monotonic() - asked)
        if pair[1].bytes_carried() - carried < sum(counts) * work.size:
            raise BenchmarkError(f"the bytes of {self.library} did not all cross the link")
        sent, resent = map(sum, zip(*_call(initiators, "packets"), strict=True))
        return Outcome((max(ends) - start) / sum(counts), resent / max(sent, 1), rival_rate)

    def _start(
        self, stack: ExitStack, pair: tuple[hosts.Host, hosts.Host], work: Work, directory: Path
    ) -> tuple[processes.Child, processes.Child]:
        """Return the initiators' program and the target's."""
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        env = self._prepare(folder, pair)
        python = peers.python(directory) if self.library in _INSTALLED_APART else [sys.executable]
        cpus = cores.pair() if self.pinned else (None, None)

        def start(side: int) -> processes.Child:
            plan = Plan(
                self.library,
                work.op,
                work.size,
                self.setting.initiators,
                is_target=side == 1,
                address=pair[side].address,
                folder=folder,
                far_cpu=cpus[1 - side],
            )
            program = [*python, "-m", "benchmarks.ends", json.dumps(dataclasses.asdict(plan))]
            if self.library == "nixl":
                program = [*_OWN_SYSFS, *program]
            elif self.library == "like nixl":
                program = [*python, "-m", "softub", "run", "--nixl", "--", *program]
            command = [*namespace.inside(pair[side].pid), *program]
            return stack.enter_context(processes.Child(command, env=env, cpu=cpus[side]))

        return start(0), start(1)

    def _prepare(self, folder: str, pair: tuple[hosts.Host, hosts.Host]) -> dict[str, str]:
        """Write the files that the ends need, and return their variables."""
        env = dict(self.env)
        env |= {"SOFTUB_KEY": _key()} if self.setting.keyed else {"SOFTUB_TRUSTED": "1"}
        if self.setting.usual_buffers:
            env["LD_PRELOAD"] = str(c_programs.build("usual_buffers", "-shared", "-fPIC", "-ldl"))
        if self.library == "fabric":
            parts = _PARTS.format(TOPOLOGY, *(host.address for host in pair))
            Path(folder, "fabric.toml").write_text(parts)
        if self.library == "tls":
            files = ["-out", f"{folder}/tls.pem", "-keyout", f"{folder}/tls.key"]
            processes.run([*_CERTIFY.split(), *files])
        return env


def contender(
    name: str,
    library: str,
    setting: Setting,
    variants: Mapping[str, Mapping[str, str]] | None = None,
) -> Contender:
    """Its forms are each variant's variables, with a core for each host and with none."""
    placements = {"pinned": True, "unpinned": False}
    if setting.initiators > 1 or setting.link is not hosts.veth:
        del placements["pinned"]  # There are more than two processes to place.
    forms = {
        ", ".join(filter(None, (variant, placement))): Form(library, setting, pinned, env)
        for variant, env in (variants or {"": {}}).items()
        for placement, pinned in placements.items()
    }
    return Contender(name, forms, needs_peers=library in _INSTALLED_APART)


class Runs:
    """Runs of softub from which several rows each take a figure, so that they are made once."""

    def __init__(self, setting: Setting) -> None:
        self._form = Form("softub", setting)
        self._outcomes: list[Outcome] = []

    def contender(self, figure: Callable[[Outcome], float]) -> Contender:
        rounds = count()

        def sample(work: Work, directory: Path) -> float:
            number = next(rounds)
            if number == len(self._outcomes):
                self._outcomes.append(self._form.measure(work, directory))
            return figure(self._outcomes[number])

        return Contender("softub", {"unpinned": sample}, needs_peers=False)


def _rival(
    stack: ExitStack, pair: tuple[hosts.Host, hosts.Host], directory: Path
) -> Callable[[], int]:
    """Start an endless TCP flow, and return a call that says how much it has delivered."""
    sender, receiver = Form("tcp", Setting())._start(stack, pair, Work("stream", MIB), directory)
    _call(sender, "connect", *_call(receiver, "lend"))
    sender.tell(json.dumps(["repeat", float("inf")]))
    return lambda: int(_call(receiver, "tcp_bytes_received")[0])


@functools.cache
def _key() -> str:
    """One for the whole run, since making it takes as long as a sample."""
    atexit.register((stack := ExitStack()).close)
    return stack.enter_context(softub_home.new_key())


def _call(program: processes.Child, method: str, *arguments: object) -> list[Any]:
    return list(json.loads(program.ask(json.dumps([method, *arguments]))))
