"""Starting a live fabric, and finding one that runs."""

import atexit
import logging
import os
import secrets
import signal
import tempfile
from contextlib import ExitStack, closing, suppress
from ipaddress import IPv4Address
from typing import IO

from softub._base import DEFAULT_FABRIC, InvalidSetting, fabric_name, listed, public
from softub._coord import Child, Url, keep_trying, log_file
from softub._core import Key, KeyFile, is_trusted
from softub._topology import Topology
from softub.fabric._fabric import Fabric
from softub.fabric._live._backend import LiveBackend
from softub.fabric._live._plan import Plan

# The seconds that a part has to stop in good order.
_STOP_TIMEOUT = 10.0


@public("softub.fabric")
def start(
    topology: str | os.PathLike[str] | Topology,
    *,
    name: str | None = None,
    state: str | os.PathLike[str] | None = None,
    part: str | None = None,
    etcd: str | None = None,
    key: KeyFile | None = None,
    trusted: bool | None = None,
) -> Fabric:
    """Start a live fabric, and return once its routes are installed.

    It ends with `close`, or with this process.

    topology: a short form, such as "clos:hosts=4,leaves=2,spines=2", or a TOML file.
    name: what other processes open it by. The default is a new one, or with `part`, "default".
    state: an SQLite file, with which names keep their EIDs when the fabric is started again.
    part, etcd: run only this part of the topology, and share state with the others at this URL,
        which may also be that of Redis, or the path of an SQLite file.
    key: a file from `softub keygen`, which every part and device must then have. It protects all
        that passes between parts, and what they keep in etcd. The default is SOFTUB_KEY.
    trusted: lets a part be beyond loopback with no key, where anyone on the network can read and
        forge packets, or be another user's. The default is SOFTUB_TRUSTED.
    """
    return launch(topology, name, state, part, etcd, key, trusted, background=False)


@public("softub.fabric")
def connect(name: str | None = None) -> Fabric:
    """Return a handle on a fabric that runs on this host. Closing it leaves the fabric running.

    name: the default is SOFTUB_FABRIC, or else "default".
    """
    name = fabric_name(name)
    backend = LiveBackend(name)
    return Fabric(backend.plan.topology, backend, name)


def bring_down(name: str) -> None:
    LiveBackend(fabric_name(name)).bring_down()


def launch(
    spec: str | os.PathLike[str] | Topology,
    name: str | None,
    state: str | os.PathLike[str] | None,
    part: str | None,
    etcd: str | None,
    key: KeyFile | None,
    trusted: bool | None,
    *,
    background: bool,
    log: IO[bytes] | None = None,
) -> Fabric:
    """In the `background`, the fabric outlives the handle and this process once it is ready.

    Its events and its stderr then go to `log`. With none, its failures go to a daemon's log.
    """
    if name is None:
        name = f"fabric-{secrets.token_hex(6)}" if part is None else DEFAULT_FABRIC
    fabric_name(name)
    if (part is None) != (etcd is None):
        raise InvalidSetting("a fabric across hosts needs both a part and the URL of etcd")
    if etcd is not None and state is not None:
        raise InvalidSetting("a fabric across hosts keeps its state in etcd; leave the file out")

    key_path = Key.read(key).path
    etcd = None if etcd is None else Url.parse(etcd).text

    level = logging.INFO if log else logging.WARNING if background else 0
    with ExitStack() as stack, ExitStack() as on_failure:
        if background and log is None:
            log = stack.enter_context(log_file(f"fabric-{name}"))
        # It starts up while this process loads the topology.
        process = _PartProcess(name, log, is_trusted(trusted))
        on_failure.callback(process.end)
        topology = _loaded(spec)
        if part is not None:
            _check_part(topology, part, bool(key_path) or is_trusted(trusted))
        store, scratch = etcd if state is None else os.path.abspath(state), None
        if store is None:
            scratch = tempfile.mkdtemp(prefix="softub-fabric-")
            store = os.path.join(scratch, "state.db")
        process.begin(
            Plan(
                topology=topology,
                name=name,
                starter=os.getpid(),
                store=store,
                part=part,
                scratch=scratch,
                key=key_path,
                logs=level,
            )
        )
        backend = LiveBackend(name) if background else LiveBackend(name, process.end)
        fabric = Fabric(topology, backend, name)
        fabric.settle()
        if background:
            backend.detach()
            atexit.unregister(process.end)
        on_failure.pop_all()
    return fabric


class _PartProcess:
    def __init__(self, name: str, log: IO[bytes] | None, trusted: bool) -> None:
        # In a session of its own, neither it nor its UBFM sees Ctrl-C.
        main = f"{__package__}._part_main"
        variables = os.environ | {"SOFTUB_TRUSTED": str(trusted)}
        self._child = Child(
            f"the fabric {name!r}", main, env=variables, start_new_session=True, stderr=log
        )
        self._starter = os.getpid()
        self._plan: Plan | None = None
        atexit.register(self.end)

    def begin(self, plan: Plan) -> None:
        self._plan = plan
        with closing(self._child):
            self._child.start(plan.write())

    def end(self) -> None:
        # A forked child has the handle, but not the fabric.
        if os.getpid() != self._starter:
            return
        atexit.unregister(self.end)
        process = self._child.process
        self._child.close()
        if process.returncode is None:
            # Until it has been waited for, its pid and its group cannot be anyone else's.
            with suppress(ProcessLookupError, ChildProcessError):
                if self._plan is not None:
                    os.kill(process.pid, signal.SIGTERM)
                    os.killpg(process.pid, signal.SIGCONT)
                    _await_exit(process.pid)
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if self._plan is not None:
            self._plan.remove_scratch()


def _await_exit(pid: int) -> None:
    """Leave it to be waited for."""
    flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
    keep_trying(lambda: os.waitid(os.P_PID, pid, flags) is not None, _STOP_TIMEOUT, 0.005)


def _loaded(spec: str | os.PathLike[str] | Topology) -> Topology:
    from softub._topology import load_topology
    from softub.fabric._ubfm._discovery import MAX_NODES, too_many_nodes

    topology = load_topology(spec)
    if len(topology.nodes) > MAX_NODES:
        raise too_many_nodes(f"{len(topology.nodes):,}")
    return topology


def _check_part(topology: Topology, part: str, trusted: bool) -> None:
    if part not in topology.parts:
        raise InvalidSetting(
            f"the topology has no part {part!r}; its parts are {listed(topology.parts)}"
        )
    for other, address in topology.parts.items():
        if not (trusted or IPv4Address(address.rpartition(":")[0]).is_loopback):
            raise InvalidSetting(
                f"the part {other!r} is at {address}, and beyond loopback anyone on the network "
                "can read and forge the fabric's packets; make a key with `softub keygen FILE` "
                "and pass key= or --key, or set SOFTUB_KEY. If you trust them all, pass "
                "trusted=True or --trusted, or set SOFTUB_TRUSTED=1"
            )
