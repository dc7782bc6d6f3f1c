"""Making lists of descriptors from what callers have, and passing them between processes."""

import sys
from typing import Any, TypeVar

import numpy as np

from ._bindings import (
    BLK_SEG,
    DRAM_SEG,
    FILE_SEG,
    OBJ_SEG,
    VRAM_SEG,
    nixl_mem_t,
    nixlMismatchError,
    nixlRegDList,
    nixlXferDList,
)

KINDS = {
    "DRAM": DRAM_SEG,
    "VRAM": VRAM_SEG,
    "FILE": FILE_SEG,
    "BLOCK": BLK_SEG,
    "OBJ": OBJ_SEG,
    "cpu": DRAM_SEG,
    "cuda": VRAM_SEG,
}

_List = TypeVar("_List", nixlXferDList, nixlRegDList)
_PREFIXES: dict[bytes, type[nixlXferDList | nixlRegDList]] = {
    b"softubX": nixlXferDList,
    b"softubR": nixlRegDList,
}


def kind_of(mem_type: str | None) -> nixl_mem_t:
    if mem_type is None:
        raise TypeError('give a mem_type, "DRAM" or "VRAM", for descriptors that are not tensors')
    return KINDS[mem_type]


def make_list(wanted: type[_List], descs: Any, mem_type: str | None) -> _List:
    if isinstance(descs, wanted):
        return descs
    if isinstance(descs, nixlXferDList | nixlRegDList):
        raise TypeError(f"this takes a {wanted.__name__}, not a {type(descs).__name__}")
    tensors = [descs] if _is_tensor(descs) else descs
    if len(tensors) == 0 or not _is_tensor(tensors[0]):
        return wanted(kind_of(mem_type), descs)
    device = tensors[0].device
    if not all(each.device == device and each.is_contiguous() for each in tensors):
        raise TypeError("the tensors must be contiguous, and on one device")
    rows = [(each.data_ptr(), each.nbytes, device.index or 0) for each in tensors]
    return wanted(DRAM_SEG if device.type == "cpu" else VRAM_SEG, rows)


def serialize(descs: nixlXferDList | nixlRegDList) -> bytes:
    for prefix, kind in _PREFIXES.items():
        if isinstance(descs, kind):
            return prefix + bytes([descs.getType()]) + descs.rows.astype("<u8").tobytes()
    raise TypeError(f"expected a list from get_xfer_descs or get_reg_descs, not {descs!r:.40}")


def deserialize(data: bytes) -> nixlXferDList | nixlRegDList:
    """Not pickle, as in NIXL, which would let whoever sends it run code here."""
    try:
        rows = np.frombuffer(data, "<u8", offset=8).reshape(-1, 3)
        return _PREFIXES[bytes(data[:7])](nixl_mem_t(data[7]), rows)
    except (KeyError, ValueError):
        raise nixlMismatchError("these bytes are not from softub's get_serialized_descs") from None


def _is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)
