"""Forbidding system calls, as a container's seccomp profile does."""

import ctypes
import errno
import platform
import struct

from support import namespaces

PR_SET_NO_NEW_PRIVS = 38
SYSCALLS = {
    "x86_64": {
        "seccomp": 317,
        "process_vm_readv": 310,
        "process_vm_writev": 311,
        "userfaultfd": 323,
        "pipe2": 293,
        "splice": 275,
        "vmsplice": 278,
    },
    "aarch64": {
        "seccomp": 277,
        "process_vm_readv": 270,
        "process_vm_writev": 271,
        "userfaultfd": 282,
        "pipe2": 59,
        "splice": 76,
        "vmsplice": 75,
    },
}


def forbid(*names):
    """Make them fail with EPERM in every thread of this process, for good."""
    libc, numbers = ctypes.CDLL(None, use_errno=True), SYSCALLS[platform.machine()]
    load, jump_if_equal, give = 0x20, 0x15, 0x06
    program = [
        (load, 0, 0, 0),
        *((jump_if_equal, len(names) - n, 0, numbers[name]) for n, name in enumerate(names)),
        (give, 0, 0, 0x7FFF_0000),
        (give, 0, 0, 0x0005_0000 | errno.EPERM),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    set_filter, for_all_threads = 1, 1
    namespaces.checked(libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    namespaces.checked(libc.syscall(numbers["seccomp"], set_filter, for_all_threads, header))
