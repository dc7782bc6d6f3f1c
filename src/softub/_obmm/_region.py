"""A memory device: who has it open, who maps it, and the rights that they hold."""

import errno
import logging
import os
import socket
import threading
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from softub._base import Error
from softub._coord import Client
from softub._obmm._backing import Backing
from softub._obmm._cache import Cache
from softub._obmm._rights_table import RightsTable
from softub._obmm._types import PAGE, Refusal, Right, Rights, runs

MAX_MAPPINGS = 65_535

_log = logging.getLogger("softub.obmm")


@dataclass
class _Mapping:
    pages: range
    rights: Rights
    # Its process is exiting, and other hosts may take its rights as given up.
    exiting: bool = False

    def rights_to(self, start: int, end: int) -> Rights:
        return self.rights[start - self.pages.start : end - self.pages.start]


class Region:
    """Any thread may use it. A process names each of its mappings by a key."""

    def __init__(self, number: int, host: str, backing: Backing, mappable: bool) -> None:
        self.number = number
        self.backing = backing
        self.mappable = mappable
        self._name = f"{backing.kind} {number} of host {host!r}"
        self._lock = threading.Lock()
        self._removed = False
        # An open descriptor is a socket, whose name is taken until its last copy is closed.
        self._descriptors: set[str] = set()
        self._prune_at = 64
        self._mappings: dict[Client, dict[int, _Mapping]] = {}
        # The first mapping chooses these: `huge` for good, and the rest until the last has gone.
        self._huge: bool | None = None
        self._cacheable = True
        self._cache: Cache | None = None
        self._rights_table: RightsTable | None = None

    def open(self, descriptor: str) -> None:
        with self._lock:
            if self._removed:
                raise Refusal(errno.ENOENT, f"{self._name} has been removed")
            if len(self._descriptors) >= self._prune_at:
                self._prune()
            self._descriptors.add(descriptor)

    def map(
        self,
        client: Client,
        key: int,
        pages: range,
        right: Right,
        *,
        descriptor: str,
        cacheable: bool,
        huge: bool,
        strict: bool,
    ) -> tuple[tuple[int, int] | None, list[str]]:
        """Return a descriptor to map with the region's place in it, and strict mode's reports.

        A mapping that is not cacheable gets no descriptor, since it is a coherent window.
        """
        with self._lock:
            self._release_exited()
            self._check_mapping(pages, descriptor, cacheable, huge)
            mapping = _Mapping(pages, np.zeros(len(pages), np.uint8))
            reports = []
            try:
                if not self._mappings:
                    self._begin(cacheable, strict)
                elif strict and cacheable and self._rights_table is None:
                    reports = [f"{self._name} goes unchecked: a program that is not strict maps it"]
                self._mappings.setdefault(client, {})[key] = mapping
                reports += self._change(mapping, pages, right)
            finally:
                self._drop_unused(client, key)
            self._huge = huge
            if not cacheable:
                return None, reports
            if self._cache is not None:
                return (os.dup(self._cache.fileno()), 0), reports
            assert self.backing.fd is not None
            return (os.dup(self.backing.fd), self.backing.skip), reports

    def set_rights(self, client: Client, key: int, pages: range, right: Right) -> list[str]:
        """A failure leaves the rights as they were, unless the pages are being unmapped."""
        with self._lock:
            self._release_exited(but=client)
            mapping = self._mappings.get(client, {}).get(key)
            if mapping is None:
                raise unknown_mapping()
            if not mapping.pages.start <= pages.start < pages.stop <= mapping.pages.stop:
                raise Refusal(errno.EFAULT, "the range is outside its mapping")
            try:
                return self._change(mapping, pages, right)
            finally:
                self._drop_unused(client, key)

    def is_mapped_by(self, client: Client) -> bool:
        return client in self._mappings

    def prepare_exit(self, client: Client) -> None:
        """Write back now what an exiting process may have stored, so that its parent finds it."""
        with self._lock:
            for mapping in self._mappings.get(client, {}).values():
                mapping.exiting = True
                writable = mapping.rights == Right.WRITE
                self._write_back(self._unsynchronised(), mapping.pages.start, writable)
                if self._rights_table is not None:
                    rights = self._strongest(mapping.pages, exiting=False)
                    self._rights_table.record(mapping.pages.start, rights, rights)

    def release(self, client: Client) -> None:
        with self._lock:
            self._release(client)

    def retire(self) -> None:
        """Refuse further use, unless it is in use."""
        with self._lock:
            self._release_exited()
            if self._mappings:
                pids = ", ".join(str(client.pid) for client in self._mappings)
                raise Refusal(errno.EBUSY, f"{self._name} is still mapped, by pid {pids}")
            self._prune()
            if self._descriptors:
                raise Refusal(errno.EBUSY, f"{self._name} is still open")
            self._removed = True

    def _check_mapping(self, pages: range, descriptor: str, cacheable: bool, huge: bool) -> None:
        if descriptor not in self._descriptors:
            raise unknown_mapping()
        if not self.mappable:
            raise Refusal(errno.EPERM, f"{self._name} was made without ALLOW_MMAP")
        if self._huge not in (None, huge):
            raise Refusal(errno.EPERM, f"{self._name} cannot mix huge and small pages")
        if not 0 <= pages.start < pages.stop <= self.backing.size // PAGE:
            raise Refusal(errno.EINVAL, f"{self._name} has only {self.backing.size:#x} bytes")
        if self._mappings and cacheable != self._cacheable:
            raise Refusal(errno.EPERM, f"{self._name} cannot be mapped with and without O_SYNC")
        if sum(map(len, self._mappings.values())) >= MAX_MAPPINGS:
            raise Refusal(errno.EBUSY, f"{self._name} has {MAX_MAPPINGS:,} mappings already")

    def _begin(self, cacheable: bool, strict: bool) -> None:
        backing = self.backing
        self._cacheable = cacheable
        if cacheable and (strict or backing.fd is None):
            self._cache = Cache(backing.device, backing.home, backing.skip, backing.size)
        if cacheable and strict:
            table = backing.import_rights_table()
            self._rights_table = RightsTable(
                backing.device, table, backing.skip // PAGE, self._name
            )

    def _drop_unused(self, client: Client, key: int) -> None:
        mine = self._mappings.get(client, {})
        if key in mine and not mine[key].rights.any():
            del mine[key]
        if not mine:
            self._mappings.pop(client, None)
        if not self._mappings:
            for part in (self._cache, self._rights_table):
                if part is not None:
                    part.close()
            self._cache = self._rights_table = None

    def _change(self, mapping: _Mapping, pages: range, right: Right) -> list[str]:
        own = mapping.rights_to(pages.start, pages.stop)
        earlier, before = own.copy(), self._strongest(pages)
        own[:] = right
        try:
            self._synchronise(pages.start, before, self._strongest(pages))
        except BaseException:
            if right != Right.UNMAPPED:
                own[:] = earlier
            raise
        finally:
            reports = self._record(pages, before) if own[0] == right else []
        return reports

    def _record(self, pages: range, before: Rights) -> list[str]:
        if self._rights_table is None:
            return []
        return self._rights_table.record(pages.start, before, self._strongest(pages, exiting=False))

    def _synchronise(self, first: int, before: Rights, after: Rights) -> None:
        """Write back, fetch and twin the pages whose rights on this host have changed."""
        gained = (before <= Right.NONE) & (after > Right.NONE)
        memory = self._unsynchronised()
        self._write_back(memory, first, (before == Right.WRITE) & (after < Right.WRITE))
        if memory is None:
            if self._cacheable and gained.any():
                self.backing.check()
            return
        for start, end in runs(gained):
            memory.fetch((first + start) * PAGE, (first + end) * PAGE)
        if self._cache is not None:
            for start, end in runs((before < Right.WRITE) & (after == Right.WRITE)):
                self._cache.make_twin((first + start) * PAGE, (first + end) * PAGE)

    def _unsynchronised(self) -> Cache | Backing | None:
        """The memory that is mapped, unless every host sees its bytes with no help."""
        if self._cache is None and self._cacheable and self.backing.is_cached():
            return self.backing
        return self._cache

    def _write_back(
        self, memory: Cache | Backing | None, first: int, chosen: NDArray[np.bool_]
    ) -> None:
        try:
            if memory is not None:
                for start, end in runs(chosen):
                    memory.write_back((first + start) * PAGE, (first + end) * PAGE)
            elif self._cacheable and chosen.any():
                self.backing.check()
        except Error as error:
            # In the export's own memory, there is no telling whether any came after its end.
            outcome = "did not reach" if self._cache is not None else "may not have reached"
            raise Refusal(
                errno.ENOTRECOVERABLE,
                f"stores to {self._name} {outcome} its exporter: {error}",
                loud=True,
            ) from None

    def _strongest(self, pages: range, *, exiting: bool = True) -> Rights:
        """The host's right to each page."""
        rights = np.zeros(len(pages), np.uint8)
        for mapping in (each for mine in self._mappings.values() for each in mine.values()):
            start = max(pages.start, mapping.pages.start)
            end = min(pages.stop, mapping.pages.stop)
            if start < end and (exiting or not mapping.exiting):
                part = rights[start - pages.start : end - pages.start]
                np.maximum(part, mapping.rights_to(start, end), out=part)
        return rights

    def _release_exited(self, but: Client | None = None) -> None:
        """A process's rights must be gone as soon as it is seen to exit, even before `release`."""
        for client in list(self._mappings):
            if client is not but and client.has_left():
                self._release(client)

    def _release(self, client: Client) -> None:
        for key, mapping in list(self._mappings.get(client, {}).items()):
            try:
                self._change(mapping, mapping.pages, Right.UNMAPPED)
            except Refusal as refusal:
                _log.warning("process %d has ended, and %s", client.pid, refusal)
            self._drop_unused(client, key)

    def _prune(self) -> None:
        self._descriptors = set(filter(_is_taken, self._descriptors))
        self._prune_at = 64 + 2 * len(self._descriptors)


def unknown_mapping() -> Refusal:
    return Refusal(
        errno.EIO,
        "this host's keeper does not know that descriptor or mapping, which is another host's or "
        "an earlier keeper's; open and map the device again",
        loud=True,
    )


def _is_taken(name: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as probe:
        try:
            probe.bind(f"\0{name}")
        except OSError:
            return True
    return False
