"""The errors, constants and lists of descriptors that programs take from NIXL's extension."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

import softub

DEFAULT_COMM_PORT = 8888
NIXL_INIT_AGENT = ""

Words: TypeAlias = NDArray[np.uint64]


class nixl_mem_t(IntEnum):
    DRAM_SEG = 0
    VRAM_SEG = 1
    BLK_SEG = 2
    OBJ_SEG = 3
    FILE_SEG = 4


DRAM_SEG, VRAM_SEG, BLK_SEG, OBJ_SEG, FILE_SEG = nixl_mem_t


class _Error(softub.Error):
    """Its text is NIXL's status, which some programs look for, and then the cause."""

    status: ClassVar[str]

    def __str__(self) -> str:
        return ": ".join([f"NIXL_ERR_{self.status}", *map(str, self.args)])


class nixlBackendError(_Error):
    status = "BACKEND"


class nixlCancelledError(_Error):
    status = "CANCELED"


class nixlInvalidParamError(_Error):
    status = "INVALID_PARAM"


class nixlMismatchError(_Error):
    status = "MISMATCH"


class nixlNoTelemetryError(_Error):
    status = "NO_TELEMETRY"


class nixlNotAllowedError(_Error):
    status = "NOT_ALLOWED"


class nixlNotFoundError(_Error):
    status = "NOT_FOUND"


class nixlNotPostedError(_Error):
    status = "NOT_POSTED"


class nixlNotSupportedError(_Error):
    status = "NOT_SUPPORTED"


class nixlRemoteDisconnectError(_Error):
    status = "REMOTE_DISCONNECT"


class nixlRepostActiveError(_Error):
    status = "REPOST_ACTIVE"


class nixlUnknownError(_Error):
    status = "UNKNOWN"


@dataclass(frozen=True)
class nixlXferTelemetry:
    """Times are in microseconds."""

    startTime: int
    postDuration: int
    xferDuration: int
    totalBytes: int
    descCount: int


def as_rows(numbers: Any, width: int) -> Words:
    """A copy, so that the caller may go on to change its own."""
    if len(numbers) == 0:
        return np.empty((0, width), np.uint64)
    try:
        if isinstance(numbers, np.ndarray) and numbers.dtype.kind not in "iu":
            raise TypeError(f"these are {numbers.dtype}")
        rows = np.array(numbers, np.uint64)
        if rows.shape[1:] != (width,):
            raise TypeError(f"their shape is {rows.shape}")
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"descriptors are rows of {width} unsigned integers: {error}") from None
    return rows


class _DList:
    """Each row is an address, a length and a device's number."""

    def __init__(self, type: nixl_mem_t, descs: Any = ()) -> None:
        if type not in (DRAM_SEG, VRAM_SEG):
            raise nixlNotSupportedError(
                f"softub moves DRAM and VRAM only, not {nixl_mem_t(type).name}"
            )
        self._type = nixl_mem_t(type)
        self.rows = as_rows(descs, 3)

    def getType(self) -> nixl_mem_t:
        return self._type

    def descCount(self) -> int:
        return len(self.rows)

    def isEmpty(self) -> bool:
        return len(self.rows) == 0

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple(self.rows[index].tolist())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return NotImplemented
        return self._type == other._type and np.array_equal(self.rows, other.rows)


class nixlXferDList(_DList):
    pass


class nixlRegDList(_DList):
    """A descriptor's fourth field is for NIXL's storage plugins, and is not kept."""

    def __init__(self, type: nixl_mem_t, descs: Any = ()) -> None:
        super().__init__(type, descs if isinstance(descs, np.ndarray) else [d[:3] for d in descs])

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return (*super().__getitem__(index), b"")

    def trim(self) -> nixlXferDList:
        return nixlXferDList(self._type, self.rows)
