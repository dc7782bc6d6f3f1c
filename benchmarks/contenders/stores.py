"""Stores of objects, by any library that `benchmarks.stores` has.

Each library has one lender for all rows, since filling it is slow. Its clients are on that host,
and on another.
"""

import dataclasses
import json
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import hosts, kept, namespace, peers, processes
from benchmarks.contenders import mooncake, softub_home
from benchmarks.model import MIB, BenchmarkError, Contender, Work
from benchmarks.stores import BLOCK, Plan

_INSTALLED_APART = ("mooncake", "redis")
_VARIANTS = {"mooncake": {"defaults": {}, "tuned": mooncake.TUNED}}
_FILL_TIMEOUT = 600.0


@dataclass(frozen=True)
class Setting:
    """What softub and its peer both meet."""

    two_hosts: bool
    objects: int
    """That fill the store. Rows must come in rising order of this."""
    busy: bool = False
    """A Python thread spins in the client."""


class _Service:
    """A lender, and the clients that have been wanted so far."""

    def __init__(self, library: str, directory: Path, stack: ExitStack) -> None:
        self._library, self._directory, self._stack = library, directory, stack
        self._far, self._near = hosts.veth(stack)
        self._folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self._env = {}
        if library not in _INSTALLED_APART:
            self._env["SOFTUB_KEY"] = stack.enter_context(softub_home.new_key())
            self._env["SOFTUB_POOL_STORE"] = f"{self._folder}/pool.db"
        self._variants: Mapping[str, Mapping[str, str]] = _VARIANTS.get(library, {"": {}})
        self._best = list(self._variants)[-1]
        self._clients: dict[tuple[bool, str], processes.Child] = {}
        self._objects = 0
        self._start(self._near, self._best, is_lender=True).read_line()
        self._ask(False, self._best, "touch", BLOCK if library == "kv" else 2 * MIB)

    def sample(self, setting: Setting, variant: str, work: Work) -> float:
        if self._objects > setting.objects:
            raise BenchmarkError(f"the store has more than {setting.objects:,} objects already")
        self._ask(False, self._best, "fill", self._objects, setting.objects)
        self._objects = setting.objects

        carried, block = self._far.bytes_carried(), work.size // work.objects
        question = "sample", work.op, work.objects, block, setting.busy
        cost, calls = self._ask(setting.two_hosts, variant, *question)
        least = calls * (work.objects if work.op == "miss" else work.size)
        if setting.two_hosts and self._far.bytes_carried() - carried < least:
            raise BenchmarkError(f"the bytes of {self._library} did not all cross the link")
        return float(cost)

    def _ask(self, far: bool, variant: str, *question: object) -> Any:
        if not ((client := self._clients.get((far, variant))) and client.running):
            client = self._start(self._far if far else self._near, variant)
            self._clients[far, variant] = client
        client.tell(json.dumps(question))
        return json.loads(client.read_line(_FILL_TIMEOUT))

    def _start(self, host: hosts.Host, variant: str, is_lender: bool = False) -> processes.Child:
        plan = Plan(self._library, host.address, self._near.address, self._folder, is_lender)
        python: list[str | Path] = [sys.executable]
        if self._library in _INSTALLED_APART:
            python = peers.python(self._directory)
        elif self._library == "lookalike":
            python += ["-m", "softub", "run", "--mooncake", "--", sys.executable]
        program = [*python, "-m", "benchmarks.stores", json.dumps(dataclasses.asdict(plan))]
        env = {**self._env, **self._variants[variant], "SOFTUB_ADDRESS": host.address}
        return self._stack.enter_context(
            processes.Child([*namespace.inside(host.pid), *program], env=env)
        )


@dataclass(frozen=True)
class _Form:
    library: str
    setting: Setting
    variant: str

    def __call__(self, work: Work, directory: Path) -> float:
        service = kept.once("stores", self.library, partial(_Service, self.library, directory))
        return service.sample(self.setting, self.variant, work)


def contender(name: str, library: str, setting: Setting) -> Contender:
    variants = _VARIANTS.get(library, [""])
    forms = {variant or "defaults": _Form(library, setting, variant) for variant in variants}
    return Contender(name, forms, needs_peers=library in _INSTALLED_APART)
