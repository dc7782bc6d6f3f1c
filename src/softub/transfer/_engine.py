"""Mooncake's methods, argument names and return codes. A failure is a code and one logged line."""

import json
import logging
import os
import threading
import time
import weakref
from array import array
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

from softub._base import Closed, Error, Resource, Timeout, public
from softub._coord import StoreError, Url
from softub._core import Buffer, Device, Plan, copy_many, opcodes, wait_for_stream
from softub.transfer import _directory, _settings
from softub.transfer._errors import BadArgument, NotRegistered, Overlap
from softub.transfer._node import Node
from softub.transfer._notifications import Notification

_log = logging.getLogger("softub.transfer")

_FAILURES = (Error, OSError)
_FAILED, _TIMED_OUT, _NOT_REGISTERED, _OVERLAP, _SOCKET, _METADATA = -1, -2, -3, -7, -102, -200


@public("softub.transfer")
class TransferOpcode(IntEnum):
    Read = 0
    Write = 1


_Opcode = TransferOpcode  # which the engine's attribute of the same name would hide
_READ, _WRITE = TransferOpcode


@public("softub.transfer")
@dataclass
class TransferNotify:
    """A message that the peer gets from `get_notifies`, once its transfer has finished."""

    name: str = ""
    msg: str = ""


@public("softub.transfer")
class TransferEngine(Resource):
    """Reads and writes other engines' registered memory, by address. Any thread may use it.

    `options` are those of `softub.open`, for each of its devices. `protocol` and `transport_hint`
    are accepted and change nothing. Causes of failures go to the logger "softub.transfer".
    """

    TransferOpcode = TransferOpcode

    def __init__(self, **options: Any) -> None:
        self._options = options
        self._lock = threading.Lock()
        self._running: Node | None = None
        self._finalizer: weakref.finalize[[], TransferEngine] | None = None

    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str
    ) -> int:
        """Open the devices, and listen for peers. Returns 0 or -1."""
        return self.initialize_ext(local_hostname, metadata_server, protocol, device_name, "etcd")

    def initialize_ext(
        self,
        local_hostname: str,
        metadata_server: str,
        protocol: str,
        device_name: str | None,
        metadata_type: str,
    ) -> int:
        """As `initialize`, where a server without a scheme is of `metadata_type`."""
        device_name = device_name or ""
        _check_text(local_hostname, metadata_server, protocol, device_name, metadata_type)
        try:
            url = None
            if metadata_server != _directory.P2P:
                url = Url.parse(metadata_server, metadata_type, for_engine=True)
            self._start(local_hostname, url, device_name)
        except _FAILURES as error:
            return _report(f"initialize as {local_hostname!r}", error)
        return 0

    def listen(self) -> str:
        """In place of `initialize`: use no metadata server, choose an address, and raise.

        Returns a name for peers to use, which no successor on its port answers to.
        """
        return self._start(_settings.default_host(self._options), None, "").pinned_name

    def submit(
        self,
        peer: str,
        buffers: Iterable[int],
        peer_buffer_addresses: Iterable[int],
        lengths: Iterable[int],
        opcode: _Opcode,
        notify: TransferNotify | None = None,
    ) -> Future[None]:
        """Start a batch, waiting for no peer. A failure is raised, here or by the future.

        Those with no bytes run one at a time, so bare notifications keep their order.
        """
        _check_text(peer)
        requests = _plan(_is_write(opcode), buffers, peer_buffer_addresses, lengths)
        node = self._node()
        return node.start(node.prepare(peer, requests), _notification(notify))

    def close(self) -> None:
        """Fail its transfers, give up its name and memory, and close its devices.

        Raises Timeout, once all that is done, if a peer was stopped in mid-copy for the grace.
        """
        with self._lock:
            node, self._running = self._running, None
            try:
                if node is not None and node.pid == os.getpid():
                    node.regions.close()
            finally:
                if self._finalizer is not None:
                    self._finalizer()

    @property
    def devices(self) -> tuple[Device, ...]:
        """One for each entry of `device_name`, for their counters and for injecting failures."""
        return tuple(self._node().devices)

    def get_rpc_port(self) -> int:
        try:
            return self._node().port
        except _FAILURES as error:
            return _report("tell its port", error)

    def register_memory(self, buffer_addr: int, capacity: int, location: str = "*") -> int:
        """Let peers use that memory, which the caller keeps alive. Returns 0, -7 or -1."""
        return self.batch_register_memory([buffer_addr], [capacity], location)

    def batch_register_memory(
        self, buffer_addresses: Sequence[int], capacities: Sequence[int], location: str = "*"
    ) -> int:
        """Register all of them, or none."""
        addresses, lengths = _unsigned(buffer_addresses), _unsigned(capacities)
        _check_text(location)
        try:
            if len(addresses) != len(lengths):
                raise BadArgument("give as many capacities as addresses")
            self._node().regions.register(list(zip(addresses, lengths, strict=True)), location)
        except (*_FAILURES, ValueError) as error:
            return _report(
                "register memory", error, _OVERLAP if isinstance(error, Overlap) else _FAILED
            )
        return 0

    def unregister_memory(self, buffer_addr: int) -> int:
        """Once this returns 0, no peer or earlier batch touches it. An unknown address gives -3."""
        return self.batch_unregister_memory([buffer_addr])

    def batch_unregister_memory(self, buffer_addresses: Sequence[int]) -> int:
        """Unregister all of them, or none."""
        try:
            self._node().regions.unregister(_unsigned(buffer_addresses))
        except _FAILURES as error:
            unknown = isinstance(error, NotRegistered)
            return _report("unregister memory", error, _NOT_REGISTERED if unknown else _FAILED)
        return 0

    def allocate_managed_buffer(self, length: int) -> int:
        """Return the address of registered memory that peers on this host map, or 0."""
        try:
            return self._node().managed.allocate(*_unsigned([length]))
        except _FAILURES as error:
            return _report("allocate a managed buffer", error, 0)

    def free_managed_buffer(self, buffer_addr: int, length: int) -> int:
        try:
            self._node().managed.free(_unsigned([buffer_addr, length])[0])
        except _FAILURES as error:
            return _report("free a managed buffer", error)
        return 0

    def write_bytes_to_buffer(self, dest_address: int, data: bytes | str, length: int) -> int:
        """Store the first `length` bytes of `data` in this process's memory."""
        dest_address, length = _unsigned([dest_address, length])
        source = Buffer.borrow(data.encode() if isinstance(data, str) else data, False).view()
        try:
            if length > len(source):
                raise BadArgument(f"the length is {length:,}, and the data has {len(source):,}")
            target = self._node().regions.buffer_at(dest_address, length, storing=True)
            copy_many([(target, source[:length])])
        except _FAILURES as error:
            return _report("write bytes to a buffer", error)
        return 0

    def read_bytes_from_buffer(self, source_address: int, length: int) -> bytes:
        """Load from this process's memory. Having no code for a bad address, it raises."""
        source_address, length = _unsigned([source_address, length])
        source = self._node().regions.buffer_at(source_address, length, storing=False)
        result, out = Buffer.blank_bytes(length)
        copy_many([(out, source)])
        return result

    def transfer_sync_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        """Return 0 once the bytes are in the peer's memory, or -1."""
        return self.batch_transfer_sync(
            target_hostname, [buffer], [peer_buffer_address], [length], _WRITE
        )

    def transfer_sync_read(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        """Return 0 once the peer's bytes are in `buffer`, or -1."""
        return self.batch_transfer_sync(
            target_hostname, [buffer], [peer_buffer_address], [length], _READ
        )

    def transfer_sync(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        opcode: _Opcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync(
            target_hostname, [buffer], [peer_buffer_address], [length], opcode, notify
        )

    def batch_transfer_sync_write(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync(
            target_hostname, buffers, peer_buffer_addresses, lengths, _WRITE
        )

    # Every batch takes arrays. Callers look for this name to learn that.
    batch_transfer_sync_write_arrays = batch_transfer_sync_write

    def batch_transfer_sync_read(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_sync(
            target_hostname, buffers, peer_buffer_addresses, lengths, _READ
        )

    def batch_transfer_sync(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        opcode: _Opcode,
        notify: TransferNotify | None = None,
        transport_hint: str = "",
    ) -> int:
        """Return 0 once every request, and then `notify`, has taken effect; or -1."""
        _check_text(target_hostname)
        note, writing = _notification(notify), _is_write(opcode)
        try:
            requests, node = _plan(writing, buffers, peer_buffer_addresses, lengths), self._node()
            node.move(node.prepare(target_hostname, requests), note)
        except _FAILURES as error:
            return _report(_action(writing, target_hostname), error)
        return 0

    def transfer_submit_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_async(
            target_hostname, [buffer], [peer_buffer_address], [length], _WRITE
        )

    def batch_transfer_async_write(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_async(
            target_hostname, buffers, peer_buffer_addresses, lengths, _WRITE
        )

    def batch_transfer_async_read(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        transport_hint: str = "",
    ) -> int:
        return self.batch_transfer_async(
            target_hostname, buffers, peer_buffer_addresses, lengths, _READ
        )

    def batch_transfer_async(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        opcode: _Opcode,
        transport_hint: str = "",
    ) -> int:
        """Start a batch, and return its id, or 0. Leave its buffers alone until it has ended."""
        _check_text(target_hostname)
        writing = _is_write(opcode)
        try:
            requests, node = _plan(writing, buffers, peer_buffer_addresses, lengths), self._node()
            return node.submit(node.prepare(target_hostname, requests))
        except _FAILURES as error:
            return _report(_action(writing, target_hostname), error, 0)

    def transfer_write_on_cuda(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        stream_ptr: int = 0,
        transport_hint: str = "",
    ) -> None:
        self._transfer_on_cuda(
            True, target_hostname, [buffer], [peer_buffer_address], [length], stream_ptr
        )

    def transfer_read_on_cuda(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        stream_ptr: int = 0,
        transport_hint: str = "",
    ) -> None:
        self._transfer_on_cuda(
            False, target_hostname, [buffer], [peer_buffer_address], [length], stream_ptr
        )

    def batch_transfer_write_on_cuda(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        stream_ptr: int = 0,
        transport_hint: str = "",
    ) -> None:
        self._transfer_on_cuda(
            True, target_hostname, buffers, peer_buffer_addresses, lengths, stream_ptr
        )

    def batch_transfer_read_on_cuda(
        self,
        target_hostname: str,
        buffers: Sequence[int],
        peer_buffer_addresses: Sequence[int],
        lengths: Sequence[int],
        stream_ptr: int = 0,
        transport_hint: str = "",
    ) -> None:
        self._transfer_on_cuda(
            False, target_hostname, buffers, peer_buffer_addresses, lengths, stream_ptr
        )

    def get_batch_transfer_status(self, batch_ids: Sequence[int]) -> int:
        """Wait until all have ended, and forget them. Returns 0, or -1 if any failed."""
        outcomes = [self._collect(batch_id) for batch_id in dict.fromkeys(_unsigned(batch_ids))]
        return _FAILED if any(outcomes) else 0

    def transfer_check_status(self, batch_id: int) -> int:
        """Return 0 while it runs. Then forget it, and return 1, -1, or -2 if it timed out."""
        (batch_id,) = _unsigned([batch_id])
        if (node := self._running) is not None and node.batches.is_running(batch_id):
            # A caller that polls in a tight loop would otherwise starve the batch of the GIL.
            time.sleep(0)
            return 0
        return self._collect(batch_id) or 1

    def get_notifies(self) -> list[TransferNotify]:
        """Take the notifications that have come."""
        node = self._running
        if node is None or node.pid != os.getpid():
            return []
        return [TransferNotify(*each) for each in node.inbox.take()]

    def send_probe(self, peer_server_name: str) -> int:
        """Return 0 if that engine answers now."""
        _check_text(peer_server_name)
        try:
            self._node().probe(peer_server_name)
        except _FAILURES as error:
            codes = {Closed: _FAILED, StoreError: _METADATA}
            code = next((codes[kind] for kind in codes if isinstance(error, kind)), _SOCKET)
            return _report(f"probe {peer_server_name!r}", error, code)
        return 0

    def get_first_buffer_address(self, segment_name: str) -> int:
        """The address of that engine's oldest registration, or 0."""
        _check_text(segment_name)
        try:
            return self._node().first_address(segment_name)
        except _FAILURES as error:
            return _report(f"look up {segment_name!r}", error, 0)

    def get_local_topology(self, device_name: str | None = None) -> str:
        """JSON: for each place that memory can be in, its preferred devices and its others."""
        _check_text(device_name or "")
        if device_name is None and (node := self._running) is not None:
            names = node.device_names
        else:
            names = _settings.device_names(device_name or "")
        return json.dumps({"cpu:0": [names, []]})

    def warmup_efa_segment(self, segment_name: str) -> int:
        """Return 0, as Mooncake does wherever there is no EFA."""
        return 0

    def get_engine(self) -> Self:
        """Return this engine, which has no inner one."""
        return self

    def get_engine_ptr(self) -> int:
        """Return 0, since there is no C++ object for Mooncake's other libraries to share."""
        error = BadArgument("it is no C++ object; let the library that asks make its own engine")
        return _report("give a pointer to the engine", error, 0)

    def _start(self, name: str, metadata: Url | None, devices: str) -> Node:
        with self._lock:
            if self._running is not None:
                raise BadArgument("it is initialized already; close it, or make another")
            self._running = Node(name, metadata, devices, self._options)
            self._finalizer = weakref.finalize(self, self._running.close)
            return self._running

    def _node(self) -> Node:
        if (node := self._running) is None:
            raise Closed("the engine is closed or not initialized; call initialize first")
        if node.pid != os.getpid():
            raise Closed("the engine was inherited through fork; make one in this process")
        return node

    def _transfer_on_cuda(
        self,
        writing: bool,
        peer: str,
        local: Sequence[int],
        remote: Sequence[int],
        lengths: Sequence[int],
        stream: int,
    ) -> None:
        """It blocks, so the stream's later work follows it. With no code to return, it raises."""
        _check_text(peer)
        (stream,) = _unsigned([stream])
        requests, node = _plan(writing, local, remote, lengths), self._node()
        transfer = node.prepare(peer, requests, lambda number: stream)
        if not requests.on_accelerator:
            # The stream may be filling host memory too.
            wait_for_stream("cuda", stream)
        node.move(transfer)

    def _collect(self, batch_id: int) -> int:
        try:
            # Another thread may be closing the engine, and its batches run until that is done.
            with self._lock:
                node = self._node()
            node.batches.collect(batch_id)
        except _FAILURES as error:
            code = _TIMED_OUT if isinstance(error, Timeout) else _FAILED
            return _report(f"finish batch {batch_id}", error, code)
        return 0


def _report(action: str, error: Exception, code: int = _FAILED) -> int:
    _log.error("softub: cannot %s: %s", action, str(error))
    return code


def _action(writing: bool, peer: str) -> str:
    return f"write to {peer!r}" if writing else f"read from {peer!r}"


def _is_write(opcode: TransferOpcode) -> bool:
    if not isinstance(opcode, TransferOpcode):
        raise TypeError(f"opcode must be TransferOpcode.Read or .Write, got {opcode!r}")
    return opcode is _WRITE


def _plan(
    writing: bool, local: Iterable[int], remote: Iterable[int], lengths: Iterable[int]
) -> Plan:
    try:
        local, remote, lengths = _column(local), _column(remote), _column(lengths)
        requests = Plan.of_addresses(
            opcodes.WRITE if writing else opcodes.READ, local, remote, lengths
        )
    except (TypeError, OverflowError) as error:
        raise _not_unsigned(error) from None
    if not len(local) == len(remote) == len(lengths):
        raise BadArgument(
            f"there are {len(local)} buffers, {len(remote)} peer addresses and "
            f"{len(lengths)} lengths; give as many of each"
        )
    return requests


def _column(numbers: Any) -> tuple[int, ...] | memoryview:
    """An array of uint64 is read where it lies."""
    if not isinstance(numbers, list | tuple):
        with suppress(TypeError, ValueError):
            words = memoryview(numbers)
            if words.format in ("L", "Q") and words.strides == (8,):
                return words
    return tuple(numbers)


def _notification(notify: TransferNotify | None) -> Notification | None:
    if notify is None:
        return None
    _check_text(notify.name, notify.msg)
    return notify.name, notify.msg


def _unsigned(numbers: Iterable[int]) -> list[int]:
    try:
        # list() keeps array from taking bytes for its own machine form.
        return array("Q", list(numbers)).tolist()
    except (TypeError, OverflowError) as error:
        raise _not_unsigned(error) from None


def _not_unsigned(error: Exception) -> TypeError:
    return TypeError(
        "addresses, lengths and ids are integers from 0 to 2**64 - 1, as from "
        f"tensor.data_ptr() ({error})"
    )


def _check_text(*values: str) -> None:
    for value in values:
        if not isinstance(value, str):
            raise TypeError(f"expected text, got {type(value).__name__}")
