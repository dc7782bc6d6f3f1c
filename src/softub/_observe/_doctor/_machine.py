"""What this machine allows, found out by trying each thing on loopback."""

import json
import os
import platform
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import softub
from softub._core import Key, create_key
from softub._observe._doctor._findings import Finding

_SIZE = 64 << 10
# Seconds: for the process that makes the trials, and for a device that is silent in one.
_TIMEOUT = 30
_TRIAL_TIMEOUT = 5
# What native/carriers/udp/socket.cpp asks for.
_WANTED_BUFFER = 4 << 20
_UDP_SEGMENT, _UDP_GRO = 103, 104

# For each trial: its name, how bad it is to fail, and what to do then.
_TRIALS: dict[str, tuple[str, bool, str]] = {
    "direct": ("direct path", False, "allow Unix sockets and memfds; until then peers use UDP"),
    "process_vm": (
        "process_vm_writev",
        False,
        "use device.alloc, which does not need it; or set kernel.yama.ptrace_scope to 0 or 1, or "
        "give the container CAP_SYS_PTRACE",
    ),
    "wire": ("wire path", True, "bring loopback up (`ip link set lo up`), and let UDP pass on it"),
    "userfaultfd": (
        "userfaultfd",
        False,
        "to do without that handler, use Linux 5.11 or later (6.10 on arm64), and allow "
        "userfaultfd in the container's seccomp profile",
    ),
}


def check() -> list[Finding]:
    with _default_settings():
        try:
            findings = [*_paths(), _segmentation(), _buffers()]
            return findings + [_cipher(name) for name in ("aes-256-gcm", "sm4-gcm")]
        except (softub.Error, OSError, MemoryError, subprocess.TimeoutExpired) as error:
            step = "check that loopback is up, and that memory and descriptors are not short"
            cause = str(error) or "out of memory"
            return [Finding("fault", "machine", "a first device", cause, step)]


@contextmanager
def _default_settings() -> Iterator[None]:
    """The user's settings could send a trial elsewhere, or make it fail on purpose."""
    names = [n for n in os.environ if n.startswith("SOFTUB_") and n != "SOFTUB_USERFAULTFD"]
    saved = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(saved)


def _paths() -> Iterator[Finding]:
    """The child does the writing, since Yama gives a parent rights that other processes lack."""
    data = secrets.token_bytes(_SIZE)
    with softub.open() as home:
        segments = {
            trial: home.register(bytearray(_SIZE)) if trial == "process_vm" else home.alloc(_SIZE)
            for trial in _TRIALS
        }
        tickets = {trial: str(segment.grant()) for trial, segment in segments.items()}
        child = subprocess.run(
            [sys.executable, "-P", "-m", f"{__package__}._trials"],
            input=json.dumps({"data": data.hex(), "tickets": tickets, "timeout": _TRIAL_TIMEOUT}),
            capture_output=True,
            text=True,
            timeout=_TIMEOUT,
        )
        outcomes: dict[str, Any] = dict(map(json.loads, child.stdout.splitlines()))
        died = False, f"the process that tried it ended with status {child.returncode}"
        for trial, (name, needed, step) in _TRIALS.items():
            works, words = outcomes.get(trial, died)
            if works and segments[trial].buffer != data:
                words = "a write completed, and the Home has other bytes"
                yield Finding("fault", "machine", name, words, "report this as a bug")
            elif works:
                yield Finding("ok", "machine", name, words)
            else:
                words += _yama() if trial == "process_vm" else ""
                yield Finding("fault" if needed else "note", "machine", name, words, step)


def _yama() -> str:
    with suppress(OSError, ValueError):
        if (scope := int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())) > 1:
            return f". Yama forbids it, since kernel.yama.ptrace_scope is {scope}"
    return ". A seccomp filter or a security module forbids it"


def _segmentation() -> Finding:
    name, piece, pieces = "segmentation offload", 1024, 8
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.settimeout(1)
        try:
            udp.bind(("127.0.0.1", 0))
            udp.setsockopt(socket.SOL_UDP, _UDP_GRO, 1)
            udp.setsockopt(socket.SOL_UDP, _UDP_SEGMENT, piece)
            udp.sendto(bytes(piece * pieces), udp.getsockname())
            data, control, _, _ = udp.recvmsg(piece * pieces, 64)
        except OSError as error:
            problem = f"the kernel refused it ({error})"
        else:
            if len(data) == piece * pieces and control:
                words = f"{pieces} datagrams left in one call and arrived in one, on loopback"
                return Finding("ok", "machine", name, words)
            problem = "datagrams that left together did not arrive so"
    cause = f"{problem}, so each packet costs a system call"
    return Finding("note", "machine", name, cause, "use Linux 5.0 or later, outside a sandbox")


def _buffers() -> Finding:
    sizes = []
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
            udp.setsockopt(socket.SOL_SOCKET, option, _WANTED_BUFFER)
            # The kernel reports twice what it will hold.
            sizes.append(udp.getsockopt(socket.SOL_SOCKET, option) // 2)
    words = f"{sizes[0] >> 10:,} KiB to receive and {sizes[1] >> 10:,} KiB to send"
    if min(sizes) >= _WANTED_BUFFER:
        return Finding("ok", "machine", "socket buffers", words)
    return Finding(
        "note",
        "machine",
        "socket buffers",
        f"{words}, which slows bulk data only where TCP is blocked or turned off",
        f"sysctl -w net.core.rmem_max={_WANTED_BUFFER} net.core.wmem_max={_WANTED_BUFFER}",
    )


def _sealing_speed(cipher: str, library: str) -> Finding:
    words = f"a sealed write arrived intact, by {library}"
    if library.startswith("OpenSSL 3.0.") and platform.machine() == "x86_64":
        step = "install libipsec-mb-dev, and then softub again: it seals up to four times as fast"
        return Finding("note", "machine", cipher, words, step)
    return Finding("ok", "machine", cipher, words)


def _cipher(cipher: str) -> Finding:
    data = secrets.token_bytes(_SIZE)
    with tempfile.TemporaryDirectory() as folder:
        key = Path(folder, "key")
        try:
            create_key(key, cipher, "4GiB")
            with (
                softub.open(path="wire", key=key) as home,
                softub.open(key=key, timeout=_TRIAL_TIMEOUT) as user,
            ):
                segment = home.alloc(_SIZE)
                user.import_segment(segment.grant()).write(data)
                if segment.buffer == data and home.counters()["key_exchanges"]:
                    return _sealing_speed(cipher, Key.read(key).library)
                cause = "a sealed write did not arrive intact"
                return Finding("fault", "machine", cipher, cause, "report this as a bug")
        except softub.Error as error:
            cause = str(error).rpartition(f"{key}'")[2].lstrip(":, ").partition("; ")[0]
            step = "make keys for the other cipher, or install an OpenSSL that has this one"
            return Finding("note", "machine", cipher, cause, step)
