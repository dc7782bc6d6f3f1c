"""Builds and steers the stand-in for libcuda, whose source is in libcuda/.

Settings, failures and counters belong to one process: use `Process.call` for another's.
"""

import fcntl
import hashlib
import subprocess
from collections import Counter
from contextlib import contextmanager
from ctypes import c_char_p, c_int64
from pathlib import Path

from support import cuda

SOURCE = Path(__file__).with_name("libcuda")
COMPILE = ["c++", "-std=c++20", "-O1", "-Wall", "-Wextra", "-shared", "-fPIC", "-pthread"]
COMPILE += ["-fvisibility=hidden", f"-Wl,-soname,{cuda.SONAME}"]


def build():
    """Return the library's path. It is compiled once for each version of its source."""
    files = sorted(SOURCE.iterdir())
    digest = hashlib.sha256(repr([COMPILE, *map(Path.read_text, files)]).encode())
    folder = SOURCE.parents[2] / "build/libcuda" / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    library, partial = folder / cuda.SONAME, folder / "partial"
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            # As one unit, which parses the standard headers once.
            unit = "".join(f'#include "{file}"\n' for file in files if file.suffix == ".cpp")
            command = [*COMPILE, "-x", "c++", "-", "-o", partial]
            subprocess.run(command, input=unit, text=True, check=True)
            partial.rename(library)
    return library


def configure(**values):
    """Change settings, and return their earlier values.

    device_bytes: the size of each GPU, 4 GiB at first. What other processes use is not counted.
    pinned_bytes: the limit on pinned and registered host memory together, 4 GiB at first.
    delay_us: how late work runs if no thread is waiting for it, 300 at first.
    copies_until_failure: after this many more copy calls, one is accepted and then, in its turn,
        makes the context fail. -1 is never.
    has_compiler: 0 makes loading a kernel fail, as where the driver's compiler is not installed.
    batch_lookup_result: hides cuMemcpyBatchAsync as an old driver does, and is what
        cuGetProcAddress then returns. -1 shows it.
    """
    change = cuda.library().standin_set
    change.restype = c_int64
    return {name: change(name.encode(), c_int64(value)) for name, value in values.items()}


@contextmanager
def configured(**values):
    earlier = configure(**values)
    try:
        yield
    finally:
        configure(**earlier)


def fail():
    """Make the context fail for good, so not in pytest's own process. Queued work never runs."""
    cuda.library().standin_fail()


def counters():
    """What is live, and what has been done, by the test's own arrays too.

    Live: allocations, device_bytes, pinned_bytes (from cuMemHostAlloc), registered_bytes,
    locked_bytes (those two together), peak_locked_bytes, ipc_mappings, streams and events.
    Done: copy_calls, batch_calls, kernel_calls, copies, and such as pinned_to_device_copies and
    pinned_to_device_bytes, between device, imported (by IPC), pinned, registered and pageable.
    """
    read = cuda.library().standin_counters
    read.restype = c_char_p
    lines = read().decode().splitlines()
    return Counter({name: int(value) for name, value in map(str.split, lines)})


@contextmanager
def counting():
    """Gives a Counter, which after the block holds what the block changed."""
    cuda.library().standin_reset_peak()
    before, changes = counters(), Counter()
    yield changes
    changes.update({k: v - before[k] for k, v in counters().items() if v != before[k]})
