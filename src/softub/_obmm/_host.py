"""The requests of libobmm and the shim, in native/abi/obmm. Bytes travel as hexadecimal."""

import errno
import itertools
import logging
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from ipaddress import IPv6Address
from pathlib import Path

from softub._base import Error, LimitReached
from softub._coord import Client, Message, Service
from softub._core import Device
from softub._obmm._addresses import Addresses
from softub._obmm._backing import Backing, Export, Import
from softub._obmm._controller import Controller
from softub._obmm._files import Files, eid_attribute
from softub._obmm._region import Region, unknown_mapping
from softub._obmm._types import PAGE, Refusal, Right

MAX_REGIONS = 4096

_log = logging.getLogger("softub.obmm")


class Host(Service):
    # A script's next program then need not wait for another to start.
    linger = 0.5

    def __init__(self, name: str) -> None:
        self._name = name
        self._controller = Controller(name)
        self._addresses = Addresses(name)
        self._files = Files()
        # Guards changes to the table. An import asks other hosts while it holds this, so `locate`
        # must not take it.
        self._changing = threading.Lock()
        self._regions: dict[int, Region] = {}

    def handle(self, client: Client, request: Message) -> Message:
        try:
            return getattr(self, f"_do_{request['op']}")(client, request) or {}
        except Refusal as refusal:
            return {"errno": refusal.errno, "note" if refusal.loud else "reason": str(refusal)}
        except MemoryError as error:
            return {"errno": errno.ENOMEM, "reason": str(error)}
        except LimitReached as error:
            return {"errno": errno.ENOSPC, "note": str(error)}
        except Error as error:
            return {"errno": errno.EIO, "note": f"the region's exporter is gone: {error}"}
        except OSError as error:
            _log.warning("%s by process %d has failed: %s", request["op"], client.pid, error)
            return {"errno": error.errno or errno.EIO, "note": f"in the keeper: {error}"}

    def leave(self, client: Client) -> None:
        for region in self._mapped_by(client):
            region.release(client)

    def is_empty(self) -> bool:
        return not self._regions

    def close(self) -> None:
        self._files.close()
        self._controller.close()

    def _do_export(self, client: Client, request: Message) -> Message:
        sizes: list[int] = request["sizes"]
        for node, size in enumerate(sizes):
            if node and size and not Path(f"/sys/devices/system/node/node{node}").exists():
                raise Refusal(errno.ENODEV, f"this machine has no NUMA node {node}")
        used = sizes[: max(node for node, size in enumerate(sizes) if size) + 1]

        def make(device: Device) -> tuple[Backing, dict[str, str]]:
            export = Export(device, sum(sizes), self._addresses)
            return export, {
                "uba": f"{export.address:#x}",
                "tokenid": f"{export.ticket.id:#x}",
                "deid": eid_attribute(int(IPv6Address(export.eid))),
                "node_mem_size": ",".join(f"{size:#x}" for size in used),
                "memory_from_user": "0",
            }

        region = self._add(client, request, make)
        export = region.backing
        assert isinstance(export, Export)
        deid = IPv6Address(export.eid).packed[::-1].hex()
        return {
            "id": region.number,
            "addr": export.address,
            "token": export.ticket.id,
            "deid": deid,
        }

    def _do_import(self, client: Client, request: Message) -> Message:
        address, size = request["address"], request["size"]
        seid, deid = (int.from_bytes(bytes.fromhex(request[e]), "little") for e in ("seid", "deid"))

        def make(device: Device) -> tuple[Backing, dict[str, str]]:
            for region in self._overlapping(address, size):
                if region.backing.kind == "import":
                    raise Refusal(errno.EBUSY, f"the range overlaps import {region.number}")
            return Import(device, address, size, deid), {
                "pa": f"{address:#x}",
                "scna": f"{request['scna']:#x}",
                "dcna": f"{request['dcna']:#x}",
                "seid": eid_attribute(seid),
                "deid": eid_attribute(deid),
            }

        return {"id": self._add(client, request, make).number}

    def _do_remove(self, client: Client, request: Message) -> None:
        with self._changing:
            region = self._region(request)
            if region.backing.kind != request["kind"]:
                raise Refusal(errno.EINVAL, f"region {region.number} is an {region.backing.kind}")
            region.retire()
            del self._regions[region.number]
            self._files.remove(region.number)
            region.backing.close()
            self._close_if_empty()

    def _do_locate(self, client: Client, request: Message) -> Message:
        for region in self._overlapping(request["address"], 1):
            if isinstance(export := region.backing, Export) and export.fd is not None:
                fd = os.dup(export.fd)
                # Had it been removed meanwhile, that number could be another file's.
                if self._regions.get(region.number) is region:
                    return {"eid": export.eid, "fds": [fd]}
                os.close(fd)
        return {}

    def _do_find(self, client: Client, request: Message) -> Message:
        address = request["address"]
        # A host that imports its own export has both at one address.
        found = sorted(self._overlapping(address, 1), key=lambda r: r.backing.kind == "export")
        if not found:
            raise Refusal(errno.ENOENT, f"no region holds the address {address:#x}")
        return {"id": found[0].number, "offset": address - found[0].backing.address}

    def _do_address(self, client: Client, request: Message) -> Message:
        backing = self._region(request).backing
        if request["offset"] >= backing.size:
            raise Refusal(errno.EINVAL, f"the region has only {backing.size:#x} bytes")
        return {"addr": backing.address + request["offset"]}

    def _do_root(self, client: Client, request: Message) -> Message:
        return {"root": os.fsencode(self._files.root).hex()}

    def _do_open(self, client: Client, request: Message) -> None:
        self._region(request).open(request["descriptor"])

    def _do_map(self, client: Client, request: Message) -> Message:
        region = self._mapped_region(request)
        file, reports = region.map(
            client,
            request["key"],
            _pages(request),
            Right(request["right"]),
            descriptor=request["descriptor"],
            cacheable=bool(request["cacheable"]),
            huge=bool(request["huge"]),
            strict=bool(request["strict"]),
        )
        if file is None:
            return self._window_source(region.backing)
        fd, offset = file
        return {"offset": offset, "fds": [fd], **_reported(reports)}

    def _do_hold(self, client: Client, request: Message) -> Message:
        region = self._mapped_region(request)
        right = Right(request["right"])
        return _reported(region.set_rights(client, request["key"], _pages(request), right))

    def _do_part(self, client: Client, request: Message) -> None:
        with ExitStack() as each:
            for region in self._mapped_by(client):
                each.callback(region.prepare_exit, client)

    def _window_source(self, backing: Backing) -> Message:
        """What a process needs to open a device of its own, and a window on the region."""
        ticket = backing.ticket
        high, low = divmod(int(IPv6Address(ticket.eid)), 1 << 64)
        settings = "".join(
            f"{name}={value}\0" for name, value in self._controller.shared_settings()
        )
        return {
            "eid_high": high,
            "eid_low": low,
            "token_id": ticket.id,
            "token_value": ticket.token_value,
            "address": ticket.address + backing.skip,
            "settings": os.fsencode(settings).hex(),
        }

    def _add(
        self,
        client: Client,
        request: Message,
        make: Callable[[Device], tuple[Backing, dict[str, str]]],
    ) -> Region:
        private = bytes.fromhex(request["priv"])
        with self._changing, ExitStack() as on_failure:
            if len(self._regions) >= MAX_REGIONS:
                raise Refusal(errno.ENOSPC, f"this host has {MAX_REGIONS:,} regions already")
            on_failure.callback(self._close_if_empty)
            backing, details = make(self._controller.open(_variables(request), client.pid))
            on_failure.callback(backing.close)
            number = next(n for n in itertools.count(1) if n not in self._regions)
            on_failure.callback(self._files.remove, number)
            attributes: dict[str, str | bytes] = {
                "type": backing.kind,
                "size": f"{backing.size:#x}",
                "allow_mmap": str(request["mappable"]),
                "priv_len": str(len(private)),
                "priv": private,
                "switch_state": "0",
                **{f"{backing.kind}_info/{name}": value for name, value in details.items()},
            }
            self._files.add(number, attributes)
            region = Region(number, self._name, backing, bool(request["mappable"]))
            self._regions[number] = region
            on_failure.pop_all()
        return region

    def _close_if_empty(self) -> None:
        if not self._regions:
            self._controller.close()

    def _region(self, request: Message) -> Region:
        if (region := self._regions.get(request["id"])) is None:
            raise Refusal(errno.ENOENT, f"host {self._name!r} has no region {request['id']}")
        return region

    def _mapped_region(self, request: Message) -> Region:
        if (region := self._regions.get(request["id"])) is None:
            raise unknown_mapping()
        return region

    def _mapped_by(self, client: Client) -> list[Region]:
        return [region for region in list(self._regions.values()) if region.is_mapped_by(client)]

    def _overlapping(self, address: int, size: int) -> list[Region]:
        return [
            region
            for region in list(self._regions.values())
            if address - region.backing.size < region.backing.address < address + size
        ]


def _pages(request: Message) -> range:
    return range(request["offset"] // PAGE, (request["offset"] + request["size"]) // PAGE)


def _reported(reports: list[str]) -> Message:
    # The first few say enough, and the answer must fit the program's buffer.
    return {"report": ". Also, ".join(reports[:3])} if reports else {}


def _variables(request: Message) -> Mapping[str, str]:
    entries = os.fsdecode(bytes.fromhex(request["variables"])).split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}
