"""A network namespace with only loopback, since peers choose their interfaces by themselves."""

import fcntl
import os
import socket
import struct
import sys
from typing import NoReturn

from benchmarks import processes
from benchmarks.model import BenchmarkError

_MARKER = "BENCHMARKS_OUTER_NAMESPACE"
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
# Settings left in the user's shell would silently change what is compared.
_SETTINGS = ("SOFTUB_", "UCX_", "MC_", "OMPI_", "PMIX_", "PRTE_")
_KEPT = "SOFTUB_TEST_"


def enter() -> None:
    """Restart this program in a fresh namespace. Returns only in the restarted program."""
    current = os.readlink("/proc/self/ns/net")
    if os.environ.get(_MARKER, current) == current:
        _restart(current)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _restart(outer: str) -> NoReturn:
    unshare = ["unshare", "--net"]
    if os.geteuid() != 0:
        unshare += ["--user", "--map-root-user"]
    try:
        processes.run([*unshare, "true"])
    except BenchmarkError as error:
        raise BenchmarkError(
            f"{error}\nThe benchmarks need a network namespace: run them as root outside a "
            "container, or allow unprivileged user namespaces."
        ) from None
    env = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_KEPT) or not name.startswith(_SETTINGS)
    }
    os.execvpe("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]], env | {_MARKER: outer})
