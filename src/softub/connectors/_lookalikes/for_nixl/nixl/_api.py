"""NIXL's agent, with its methods' and arguments' names."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any, NoReturn

import numpy as np

import softub
from softub.transfer import TransferEngine, TransferOpcode

from . import _bindings as nixlBind
from . import _descriptors
from ._bindings import (
    DEFAULT_COMM_PORT,
    as_rows,
    nixlBackendError,
    nixlInvalidParamError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    nixlNotSupportedError,
    nixlRegDList,
    nixlXferDList,
    nixlXferTelemetry,
)
from ._handles import Side, nixl_prepped_dlist_handle, nixl_xfer_handle
from ._memory import Registrations, Table
from ._peers import Peer, Peers, as_bytes, as_text

__all__ = [
    "DEFAULT_COMM_PORT",
    "nixlBind",
    "nixl_agent",
    "nixl_agent_config",
    "nixl_backend_handle",
    "nixl_prepped_dlist_handle",
    "nixl_thread_sync_t",
    "nixl_xfer_handle",
]

nixl_backend_handle = int

# NIXL's plugins for networks. Each means the one engine.
_PLUGINS = "UCX", "LIBFABRIC"
_MEMORY_TYPES = "DRAM_SEG", "VRAM_SEG"
_OPCODES = {"READ": TransferOpcode.Read, "WRITE": TransferOpcode.Write}
_INITIATOR = "", "NIXL_INIT_AGENT"
# How long an agent that ends waits for its notifications to leave.
_LINGER = 1.0
_PASS_METADATA = "pass get_agent_metadata() to the peer's add_remote_agent yourself"


class nixl_thread_sync_t(Enum):
    NIXL_THREAD_SYNC_NONE = NIXL_THREAD_SYNC_DEFAULT = 0
    NIXL_THREAD_SYNC_STRICT = 1
    NIXL_THREAD_SYNC_RW = 2


class nixl_agent_config:
    """The settings for threads change nothing: an agent has its own, and any thread may call it."""

    def __init__(
        self,
        enable_prog_thread: bool = True,
        enable_listen_thread: bool = False,
        listen_port: int = DEFAULT_COMM_PORT,
        capture_telemetry: bool = False,
        num_threads: int = 0,
        backends: Sequence[str] | None = None,
        sync_mode: nixl_thread_sync_t | None = None,
        prog_thread_delay_us: int = 0,
    ) -> None:
        self.backends = ["UCX"] if backends is None else backends
        self.enable_pthread, self.enable_listen = enable_prog_thread, enable_listen_thread
        self.port = listen_port
        self.capture_telemetry = capture_telemetry
        self.num_threads, self.sync_mode = num_threads, sync_mode
        self.prog_thread_delay_us = prog_thread_delay_us


def _refused(name: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise nixlNotSupportedError(f"softub's nixl has no {name}; {advice}")

    return refuse


class nixl_agent:
    def __init__(
        self,
        agent_name: str,
        nixl_conf: nixl_agent_config | None = None,
        instantiate_all: bool = False,
    ) -> None:
        if not agent_name:
            raise ValueError("an agent needs a name")
        config = nixl_conf or nixl_agent_config(backends=_PLUGINS if instantiate_all else None)
        if config.enable_listen:
            _refused("enable_listen_thread", _PASS_METADATA)()
        self.name = as_text(agent_name)
        self.notifs: dict[str, list[bytes]] = {}
        self.backends: dict[str, nixl_backend_handle] = {}
        self.nixl_mems = dict(_descriptors.KINDS)
        self._capture_telemetry = config.capture_telemetry
        self._notifs_lock = threading.RLock()
        engine = TransferEngine()
        self._peers = Peers(self.name, engine)
        self._memory = Registrations(self.name, engine)
        weakref.finalize(self, _close, engine, self._peers.sending)
        for backend in config.backends:
            self.create_backend(backend)

    def get_plugin_list(self) -> list[str]:
        return list(_PLUGINS)

    def get_plugin_mem_types(self, backend: str) -> list[str]:
        return list(_MEMORY_TYPES) if backend in _PLUGINS else []

    def get_backend_mem_types(self, backend: str) -> list[str]:
        return list(_MEMORY_TYPES) if backend in self.backends else []

    def get_plugin_params(self, backend: str) -> dict[str, str]:
        return {}

    get_backend_params = get_plugin_params

    def create_backend(self, backend: str, initParams: Mapping[str, str] | None = None) -> None:
        """The parameters tune libraries that softub does not use."""
        if backend not in _PLUGINS:
            raise nixlNotFoundError(
                f"softub's nixl has no {backend} plugin; it moves memory between agents, as "
                f"{' or '.join(_PLUGINS)}"
            )
        if backend in self.backends:
            raise nixlInvalidParamError(f"the agent has the backend {backend} already")
        self.backends[backend] = len(self.backends) + 1

    def get_reg_descs(self, descs: Any, mem_type: str | None = None) -> nixlRegDList:
        return _descriptors.make_list(nixlRegDList, descs, mem_type)

    def get_xfer_descs(self, descs: Any, mem_type: str | None = None) -> nixlXferDList:
        return _descriptors.make_list(nixlXferDList, descs, mem_type)

    def get_serialized_descs(self, descs: nixlXferDList | nixlRegDList) -> bytes:
        return _descriptors.serialize(descs)

    def deserialize_descs(self, serialized_descs: bytes) -> nixlXferDList | nixlRegDList:
        return _descriptors.deserialize(serialized_descs)

    def register_memory(
        self, reg_list: Any, mem_type: str | None = None, backends: Sequence[str] = ()
    ) -> nixlRegDList:
        self._check_backends(backends)
        if (descs := self.get_reg_descs(reg_list, mem_type)).isEmpty():
            raise nixlBackendError("the list has no descriptors")
        self._memory.add(descs)
        return descs

    def deregister_memory(self, dereg_list: nixlRegDList, backends: Sequence[str] = ()) -> None:
        self._check_backends(backends)
        self._memory.remove(dereg_list)

    def get_agent_metadata(self) -> bytes:
        return self._peers.describe(self._memory.table())

    def add_remote_agent(self, metadata: bytes) -> bytes:
        return self._peers.add(metadata).name.encode()

    def remove_remote_agent(self, agent: str | bytes) -> bool:
        return self._peers.remove(agent)

    def check_remote_metadata(self, agent: str | bytes, descs: nixlXferDList | None = None) -> bool:
        if (peer := self._peers.find(agent)) is None:
            return False
        return descs is None or self._table_of(peer).holds(descs.getType(), descs.rows)

    def make_connection(self, remote_agent: str | bytes, backends: Sequence[str] = ()) -> None:
        self._check_backends(backends)
        self._peers.notify(self._peers.get(remote_agent), None)

    def prep_xfer_dlist(
        self,
        agent_name: str | bytes,
        xfer_list: Any,
        mem_type: str | None = None,
        backends: Sequence[str] = (),
    ) -> nixl_prepped_dlist_handle:
        self._check_backends(backends)
        peer = None if as_text(agent_name) in _INITIATOR else self._peers.get(agent_name)
        if isinstance(xfer_list, np.ndarray) and xfer_list.shape[1:] == (5,):
            kind, rows = self.get_xfer_descs([], mem_type).getType(), as_rows(xfer_list, 5)
        else:
            descs = self.get_xfer_descs(xfer_list, mem_type)
            kind, rows = descs.getType(), descs.rows
        return nixl_prepped_dlist_handle(peer, kind, rows, self._table_of(peer))

    def make_prepped_xfer(
        self,
        operation: str,
        local_xfer_side: nixl_prepped_dlist_handle,
        local_indices: Any,
        remote_xfer_side: nixl_prepped_dlist_handle,
        remote_indices: Any,
        notif_msg: bytes | str = b"",
        backends: Sequence[str] = (),
        skip_desc_merge: bool = False,
    ) -> nixl_xfer_handle:
        self._check_backends(backends)
        if local_xfer_side.peer is not None or (peer := remote_xfer_side.peer) is None:
            raise nixlInvalidParamError(
                "prepare the local side for NIXL_INIT_AGENT, and the remote side for an agent"
            )
        peer.check()
        sides = local_xfer_side.pick(local_indices), remote_xfer_side.pick(remote_indices)
        opcode, message = _OPCODES[operation], as_bytes(notif_msg)
        return nixl_xfer_handle(opcode, *sides, peer, message, merged=not skip_desc_merge)

    def initialize_xfer(
        self,
        operation: str,
        local_descs: nixlXferDList,
        remote_descs: nixlXferDList,
        remote_agent: str | bytes,
        notif_msg: bytes | str = b"",
        backends: Sequence[str] = (),
    ) -> nixl_xfer_handle:
        self._check_backends(backends)
        peer = self._peers.get(remote_agent)
        sides = self._side(None, local_descs), self._side(peer, remote_descs)
        opcode, message = _OPCODES[operation], as_bytes(notif_msg)
        return nixl_xfer_handle(opcode, *sides, peer, message, merged=False)

    def transfer(self, handle: nixl_xfer_handle, notif_msg: bytes | str = b"") -> str:
        """Returns "PROC" or "DONE". A message replaces the handle's, from now on."""
        if (table := self._memory.table()) is not handle.local.table:
            table.check(handle.local.kind, handle.local.rows)
            handle.local = handle.local._replace(table=table)
        message = handle.message = as_bytes(notif_msg) or handle.message
        arguments = handle.peer, message or None, handle.opcode, handle.columns
        return handle.post(partial(self._peers.submit, *arguments))

    def check_xfer_state(self, handle: nixl_xfer_handle) -> str:
        return handle.state()

    def get_xfer_telemetry(self, handle: nixl_xfer_handle) -> nixlXferTelemetry:
        if not self._capture_telemetry:
            raise nixlNoTelemetryError("make the agent with capture_telemetry=True")
        return handle.telemetry()

    def query_xfer_backend(self, handle: nixl_xfer_handle) -> str:
        return next(iter(self.backends))

    def release_xfer_handle(self, handle: nixl_xfer_handle) -> None:
        handle.release()

    def release_dlist_handle(self, handle: nixl_prepped_dlist_handle) -> None:
        handle.release()

    def send_notif(
        self, remote_agent_name: str | bytes, notif_msg: bytes | str, backend: str | None = None
    ) -> None:
        self._check_backends([] if backend is None else [backend])
        self._peers.notify(self._peers.get(remote_agent_name), as_bytes(notif_msg))

    def get_new_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        self._check_backends(backends)
        return self._peers.take_notifications({})

    def update_notifs(self, backends: Sequence[str] = ()) -> dict[str, list[bytes]]:
        self._check_backends(backends)
        with self._notifs_lock:
            return self._peers.take_notifications(self.notifs)

    def check_remote_xfer_done(
        self,
        remote_agent_name: str,
        lookup_tag: bytes,
        backends: Sequence[str] = (),
        tag_is_prefix: bool = True,
    ) -> bool:
        """Takes the first of that agent's notifications that has the tag."""
        with self._notifs_lock:
            messages = self.update_notifs(backends).get(as_text(remote_agent_name), [])
            for message in messages:
                if message.startswith(lookup_tag) if tag_is_prefix else lookup_tag in message:
                    messages.remove(message)
                    return True
        return False

    send_local_metadata = _refused("send_local_metadata", _PASS_METADATA)
    fetch_remote_metadata = _refused("fetch_remote_metadata", _PASS_METADATA)
    invalidate_local_metadata = _refused("invalidate_local_metadata", "call remove_remote_agent")
    get_partial_agent_metadata = _refused("get_partial_agent_metadata", _PASS_METADATA)
    send_partial_agent_metadata = _refused("send_partial_agent_metadata", _PASS_METADATA)
    query_memory = _refused("query_memory", "it has no storage plugins")
    estimate_xfer_cost = _refused("estimate_xfer_cost", "get_xfer_telemetry measures one")
    get_xfer_trace_info = _refused("get_xfer_trace_info", "call get_xfer_telemetry")
    get_remote_descs = _refused("get_remote_descs", "a GPU's kernels cannot start transfers")
    prep_mem_view = _refused("prep_mem_view", "a GPU's kernels cannot start transfers")
    release_mem_view = _refused("release_mem_view", "a GPU's kernels cannot start transfers")

    def _check_backends(self, backends: Sequence[str]) -> None:
        for backend in backends:
            if backend not in self.backends:
                raise KeyError(backend)
        if not self.backends:
            raise nixlNotFoundError('the agent has no backend; call create_backend("UCX")')

    def _table_of(self, peer: Peer | None) -> Table:
        return self._memory.table() if peer is None or peer is self._peers.me else peer.table

    def _side(self, peer: Peer | None, descs: nixlXferDList) -> Side:
        if not isinstance(descs, nixlXferDList):
            raise TypeError(f"expected a list from get_xfer_descs, not {descs!r:.40}")
        side = Side(descs.getType(), descs.rows, self._table_of(peer))
        side.table.check(side.kind, side.rows)
        return side


def _close(engine: TransferEngine, sending: set[Future[None]]) -> None:
    wait(sending.copy(), _LINGER)
    with suppress(softub.Timeout):  # which it has logged
        engine.close()
