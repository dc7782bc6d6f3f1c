"""Checking what a window is asked to be, and choosing its kind."""

import mmap
import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from softub._base import AccessDenied, InvalidSetting, PathUnavailable, Unsupported
from softub._core import _native
from softub._core._remote import RemoteSegment

if TYPE_CHECKING:
    from softub._core._device import Device

Kind = Literal["shared", "paged", "explicit"]
# "shared" asks for the Home's own pages, or else for a cache that is not coherent.
Coherence = Literal["always", "shared", "never"]

# One instruction may need several pages, each with its twin, and other threads need theirs.
_LEAST_RESIDENT = 32 * mmap.PAGESIZE
_NO_CAP = (1 << 64) - 1


@dataclass(frozen=True)
class Extent:
    """One stripe of a window: the same bytes of one segment, or of two that are copies.

    Extents meet at page boundaries, and all but the first and last are multiples of 1 MiB.
    """

    copies: tuple[RemoteSegment, ...]
    offset: int
    nbytes: int

    def checked(self, device: "Device") -> tuple[Sequence[RemoteSegment], int, int]:
        """Check it, and return it in the form that the native core takes."""
        offset, nbytes = operator.index(self.offset), operator.index(self.nbytes)
        for copy in self.copies:
            what = f"map of {nbytes:,} bytes at offset {offset:,} on {copy._peer}"
            if copy._device is not device:
                raise ValueError(f"{what}: that ticket was imported on another device")
            if copy.on_accelerator:
                raise Unsupported(
                    f"{what}: a window is for a CPU, and cannot show GPU memory; use view(), or "
                    "reads and writes"
                )
            if offset < 0 or offset + max(nbytes, 0) > copy.size or offset > copy.size:
                raise AccessDenied(
                    f"{what}: that is outside the {copy.size:,} bytes that the ticket covers"
                )
            if nbytes <= 0:
                raise ValueError(f"{what}: a window has 1 byte or more")
            if "r" not in copy.access:
                raise AccessDenied(
                    f"{what}: the ticket allows only {copy.access!r}, and a window reads even "
                    "what it stores to; ask the Home for one with 'r'"
                )
        return self.copies, offset, nbytes


def open_native(
    device: "Device",
    extents: Sequence[Extent],
    *,
    writable: bool,
    max_resident: int | None,
    coherence: Coherence,
    kind: Kind | None,
    strict: bool,
) -> tuple[_native.Window, Kind, str]:
    """The best window that can be had, and its kind and the reason while it is not shared."""
    if kind not in (None, "shared", "paged", "explicit"):
        raise ValueError(f"kind must be one of shared, paged, explicit, got {kind!r}")
    if kind == "shared" and (strict or coherence == "never"):
        raise ValueError("a window that is strict or not coherent is a cache, not kind='shared'")
    cap = _NO_CAP if max_resident is None else min(operator.index(max_resident), _NO_CAP)
    if cap < _LEAST_RESIDENT:
        raise ValueError(f"max_resident must be at least {_LEAST_RESIDENT:,}, got {cap:,}")
    if (setting := os.environ.get("SOFTUB_USERFAULTFD") or "1") not in ("0", "1"):
        raise InvalidSetting(f"SOFTUB_USERFAULTFD must be 0 or 1, got {setting!r}")
    native = device._native
    given = [extent.checked(device) for extent in extents]

    def refuse(why: str) -> PathUnavailable:
        return PathUnavailable(
            f"map on {extents[0].copies[0]._peer}: kind={kind!r} cannot be had, because {why}; "
            "leave kind out to get the best that can"
        )

    if kind in ("paged", "explicit"):
        reason = f"it was mapped with kind={kind!r}"
    elif strict or coherence == "never":
        reason = "it is strict" if strict else "its Home keeps no directory of caches for it"
    else:
        obstacles = (_native.CoherentWindow.obstacle(native, extent) for extent in given)
        reason = next(filter(None, obstacles), "")
        if reason and kind == "shared":
            raise refuse(reason)

    can_page = _native.CachedWindow.can_page(native)
    if not can_page:
        reason = "time is virtual, and passes only in softub's calls"
        if kind == "paged":
            raise refuse(reason)
    elif kind != "explicit":
        paged = "so it is a cache whose pages come on first touch"
        if strict or coherence == "never" or (coherence == "shared" and reason):
            window = _native.CachedWindow.open(native, given, True, strict, cap)
            return window, "paged", f"{reason}, {paged}, and is not coherent"
        coherent = _native.CoherentWindow.open(native, given, writable, kind != "paged", cap)
        return coherent, "paged", f"{reason or 'some other window on it is a cache'}, {paged}"
    explicit = _native.CachedWindow.open(native, given, can_page, strict, cap)
    return explicit, "explicit", f"{reason}, so own() and prefetch() fetch its pages"
