"""Putting a finished capture in order of time."""

import mmap
import os
import struct
import tempfile
from array import array
from pathlib import Path

import numpy as np

_INTERFACE, _PACKET = 1, 6
# A block's type and size, and if it is a packet, the two halves of its time.
_BLOCK = struct.Struct("<II4xII")


def sort_capture(path: Path) -> None:
    """Put the packets in order of time, since each device writes its own in batches.

    The result is a new file, so a process that is still running adds nothing to it.
    """
    with path.open("rb") as old:
        header = old.read(_BLOCK.unpack(os.pread(old.fileno(), _BLOCK.size, 0))[1])
        end = int(header.partition(b" bytes=")[2].split()[0])
        with (
            mmap.mmap(old.fileno(), end, prot=mmap.PROT_READ) as blocks,
            tempfile.TemporaryDirectory(dir=path.parent, prefix=".softub-") as folder,
        ):
            starts, times = array("Q", [len(header)]), array("Q")
            while starts[-1] < end:
                kind, size, high, low = _BLOCK.unpack_from(blocks, starts[-1])
                starts.append(starts[-1] + size)
                # Interfaces come first, and their statistics last.
                times.append({_INTERFACE: 0, _PACKET: high << 32 | low}.get(kind, 2**64 - 1))
            new = Path(folder, "sorted")
            new.touch(0o600)
            with new.open("wb") as out:
                out.write(header)
                for index in np.argsort(times, kind="stable"):
                    out.write(blocks[starts[index] : starts[index + 1]])
            new.replace(path)
