"""Sizes as a pool and a KV cache take them: a number of bytes, or text such as "4GiB"."""

import operator

from softub._base._units import SIZE

_LARGEST = 1 << 50


def checked_size(what: str, size: int | str, *, least: int = 1) -> int:
    try:
        nbytes = int(SIZE.read(size)) if isinstance(size, str) else operator.index(size)
    except ValueError as error:
        raise ValueError(f"{what} {error}") from None
    if not least <= nbytes <= _LARGEST:
        raise ValueError(f"{what} must be from {least} to 1024TiB, got {size!r}")
    return nbytes
