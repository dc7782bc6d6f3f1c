"""Carries out a plan, as the first process of namespaces that end with it."""

import multiprocessing
import os
import sched
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path

from support.namespaces import MOUNT, NETWORK, PIDS, mount_proc, unshare

from . import history
from .directory import STORES
from .network import Network, address
from .plan import DIRECTORY_FAULTS, NETWORK_FAULTS, workload
from .worker import Status, Worker

# Only a run that is failing waits this long for its workers to begin, or to recover.
MAX_WAIT = 60
POLL = 0.02
AUDITOR = "auditor"


class Broken(Exception):
    """A process crashed or hung."""


def isolated(function, log):
    """Run `function` in new namespaces, and return whether it returned. No process outlasts it."""

    def outside():
        unshare(MOUNT | NETWORK | PIDS)
        sys.exit(os.waitpid(_fork(inside, log), 0)[1] != 0)

    def inside():
        mount_proc()
        function()

    return os.waitpid(_fork(outside, log), 0)[1] == 0


def unavailable():
    """Why nothing can be run here, or None."""
    if os.geteuid() != 0:
        return "needs root, to make namespaces"
    if not (shutil.which("ip") and shutil.which("tc")):
        return "needs ip and tc"
    with tempfile.NamedTemporaryFile("r") as log:
        if isolated(lambda: Network(1).divert(0, [(address(0), address(1))], hold=True), log.name):
            return None
        return f"needs namespaces, veth, ifb, tbf, u32 and mirred: {log.readlines()[-1].strip()}"


def _fork(function, log):
    """The caller has loaded softub and opened no device, so this is a cheap new process."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(output, 1)
        os.dup2(output, 2)
        sys.stdout = sys.stderr = open(output, "w", buffering=1)  # noqa: SIM115
        function()
        code = 0
    except SystemExit as end:
        code = end.code
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


class Conductor:
    """Its journal has the whole "run" and each fault."""

    def __init__(self, plan, folder, key):
        self._plan, self._folder, self._key = plan, folder, key
        self._roles = dict(workload(plan.workload).ROLES)
        self._audit = getattr(workload(plan.workload), "audit", None)
        self._journal = history.Journal(folder, "conductor")
        self._network = Network(max(plan.hosts.values()) + 1)
        self._directory = STORES[plan.variant.get("store", "sqlite")](folder)
        self._directory_is_whole = True
        self._status = {role: multiprocessing.RawValue(Status) for role in self._roles}
        self._lives = defaultdict(lambda: -1)
        self._workers = {}

    def conduct(self, *, restart=True):
        """Wait until all work, apply the faults, and wait until all work again."""
        run = self._journal.begin("run")
        try:
            for role in self._roles:
                self._start(role)
            self._await_success("begin")
            self._apply_faults(restart)
            if restart:
                for status in self._status.values():
                    status.healed = True
                # Packets that were held get time to land, and to be seen.
                self._sleep(0.2)
                self._await_success("recover")
                if self._audit:
                    self._run_audit()
        except Broken as error:
            self._journal.end(run, history.FAILED, error=str(error))
        else:
            self._journal.end(run)

    def _apply_faults(self, restart):
        schedule = sched.scheduler(time.monotonic, self._sleep)

        def advance(steps):
            if (seconds := next(steps, None)) is not None:
                schedule.enter(seconds, 0, advance, [steps])

        for number, fault in enumerate(self._plan.faults):
            if fault.kind in NETWORK_FAULTS:
                steps = self._disturb_network(number, fault)
            elif fault.kind in DIRECTORY_FAULTS:
                steps = self._disturb_directory(fault)
            else:
                steps = self._disturb_process(fault, restart)
            schedule.enter(fault.at, 0, advance, [steps])
        schedule.run()

    def _disturb_network(self, number, fault):
        """Yields the seconds to wait between its steps."""
        self._network.divert(number, fault.routes, hold=fault.kind == "delay")
        entry = self._journal.begin(fault.kind, routes=fault.routes)
        yield fault.seconds
        if fault.linger:
            self._network.restore(number)
            yield fault.linger
        packets = self._network.release(number)
        if not fault.linger:
            self._network.restore(number)
        self._journal.end(entry, packets=packets)

    def _disturb_directory(self, fault):
        while not self._directory_is_whole:
            yield POLL
        self._directory_is_whole = False
        if fault.kind == "restore":
            yield from self._directory.back_up()
            yield fault.seconds
        entry = self._journal.begin(fault.kind)
        if fault.kind == "outage":
            yield from self._directory.go_away(fault.seconds)
        else:
            yield from self._directory.replace(from_backup=fault.kind == "restore")
        self._journal.end(entry)
        self._directory_is_whole = True

    def _disturb_process(self, fault, restart):
        role, status = fault.target.role, self._status[fault.target.role]
        caught = self._stop(*fault.target)
        entry = self._journal.begin(fault.kind, role=role, caught=caught)
        if fault.kind != "pause":
            for pid in {status.pid, *(pid for pid, its in self._workers.items() if its == role)}:
                self._workers.pop(pid, None)
                _signal(pid, signal.SIGKILL if fault.kind == "kill" else signal.SIGTERM)
                _signal(pid, signal.SIGCONT)
        yield fault.seconds
        if fault.kind == "pause":
            _signal(status.pid, signal.SIGCONT)
        elif restart:
            self._start(role)
        self._journal.end(entry)

    def _stop(self, role, during, seconds):
        """Stop it, if possible in a call of that kind. Returns whether it is in one."""
        status = self._status[role]
        status.hurry = during is not None
        caught = False
        for _ in range(200 if during else 0):
            time.sleep(0.002)
            _signal(pid := status.pid, signal.SIGSTOP)
            self._wait(partial(_halted, pid), lambda: f"{role} did not stop", 0.001)
            if caught := history.under_way(self._folder, self._name(role), seconds) == during:
                break
            _signal(status.pid, signal.SIGCONT)
        status.hurry = False
        _signal(status.pid, signal.SIGSTOP)
        return caught

    def _start(self, role):
        self._lives[role] += 1
        status = self._status[role]

        def work():
            status.pid = os.getpid()
            worker = Worker(self._plan, self._folder, role, self._lives[role], status)
            self._network.enter(worker.host)
            os.environ.update(self._settings(worker))
            self._roles[role](worker)

        self._workers[_fork(work, self._folder / f"{self._name(role)}.log")] = role

    def _run_audit(self):
        for status in self._status.values():
            status.dismissed = True
        self._await("stop", lambda status: status.idle)

        def audit(worker):
            self._audit(worker)
            worker.rest()

        self._roles[AUDITOR], self._status[AUDITOR] = audit, multiprocessing.RawValue(Status)
        self._start(AUDITOR)
        self._await("finish", lambda status: status.idle)

    def _name(self, role):
        return f"{role}.{self._lives[role]}"

    def _settings(self, worker):
        plan = self._plan
        settings = {"SOFTUB_LOG_DIR": self._folder, "SOFTUB_POOL_STORE": self._directory.url}
        if plan.keyed:
            settings["SOFTUB_KEY"] = self._key
        if any(plan.hosts.values()):
            settings["SOFTUB_ADDRESS"] = address(worker.host)
            if not plan.keyed:
                settings["SOFTUB_TRUSTED"] = 1
        if plan.deadline and plan.deadline.name.isupper() and worker.role != AUDITOR:
            settings[plan.deadline.name] = plan.deadline.seconds
        return {name: str(value) for name, value in settings.items()}

    def _await_success(self, verb):
        since = time.monotonic()
        self._await(verb, lambda status: status.succeeded >= since)

    def _await(self, verb, has_done):
        def late():
            return [role for role, status in self._status.items() if not has_done(status)]

        self._wait(lambda: not late(), lambda: f"{', '.join(late())} did not {verb}", POLL)

    def _wait(self, condition, complaint, interval):
        # Counted in sleeps, so that a stall of the whole machine is not held against a worker.
        for _ in range(int(MAX_WAIT / interval)):
            if condition():
                return
            self._sleep(interval)
        raise Broken(f"{complaint()} in {MAX_WAIT} s")

    def _sleep(self, seconds):
        """Also reaps whatever has ended, daemons included, so that peers see its exit."""
        end = time.monotonic() + seconds
        while True:
            with suppress(ChildProcessError):
                while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                    self._ended(ended[0], os.waitstatus_to_exitcode(ended[1]))
            if (left := end - time.monotonic()) <= 0:
                return
            time.sleep(min(left, POLL))

    def _ended(self, pid, code):
        if role := self._workers.get(pid):
            last = (self._folder / f"{self._name(role)}.log").read_text().splitlines()[-1:]
            if code == -signal.SIGBUS and hasattr(workload(self._plan.workload), "MAY_LOSE_MEMORY"):
                self._journal.end(self._journal.begin(history.BUS_ERROR, role=role, said=last))
                del self._workers[pid]
                self._start(role)
                return
            raise Broken(f"{self._name(role)} ended with status {code}: {''.join(last)}")
        if code not in (0, -signal.SIGKILL, -signal.SIGTERM):
            for role, status in self._status.items():
                if status.pid == pid:
                    raise Broken(f"the daemon of {role} ended with status {code}")


def _signal(pid, number):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def _halted(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] in "TZ"
    return True
