"""Forbidding system calls, as a container's seccomp profile does, and giving up root."""

import ctypes
import errno
import os
import platform
import struct

from support import namespaces

# No account's.
ANOTHER_UID = 64123
PR_SET_NO_NEW_PRIVS = 38
_NETLINK_SOCK_DIAG = 4
_LOAD, _JUMP_IF_EQUAL, _GIVE = 0x20, 0x15, 0x06
SYSCALLS = {
    "x86_64": {
        "seccomp": 317,
        "socket": 41,
        "process_vm_readv": 310,
        "process_vm_writev": 311,
        "userfaultfd": 323,
        "pipe2": 293,
        "splice": 275,
        "vmsplice": 278,
    },
    "aarch64": {
        "seccomp": 277,
        "socket": 198,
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
    numbers = SYSCALLS[platform.machine()]
    tests = ((_JUMP_IF_EQUAL, len(names) - n, 0, numbers[name]) for n, name in enumerate(names))
    _filter([(_LOAD, 0, 0, 0), *tests])


def _filter(tests):
    """A call is allowed if `tests` run to their end, and fails if they jump one line past it."""
    libc, numbers = ctypes.CDLL(None, use_errno=True), SYSCALLS[platform.machine()]
    program = [*tests, (_GIVE, 0, 0, 0x7FFF_0000), (_GIVE, 0, 0, 0x0005_0000 | errno.EPERM)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    set_filter, for_all_threads = 1, 1
    namespaces.checked(libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    namespaces.checked(libc.syscall(numbers["seccomp"], set_filter, for_all_threads, header))


def become_another_user():
    """It can still open any file, such as Python's own, so only sockets tell it from this user."""
    libc = ctypes.CDLL(None, use_errno=True)
    keep_capabilities, version_3, override_file_modes = 8, 0x2008_0522, 1 << 1
    namespaces.checked(libc.prctl(keep_capabilities, 1, 0, 0, 0))
    os.setgroups([])
    os.setgid(ANOTHER_UID)
    os.setuid(ANOTHER_UID)
    header = ctypes.create_string_buffer(struct.pack("Ii", version_3, 0))
    namespaces.checked(libc.capset(header, struct.pack("II16x", *[override_file_modes] * 2)))


def forbid_sock_diag():
    """Make NETLINK_SOCK_DIAG sockets fail with EPERM, as some sandboxes do."""
    _filter(
        [
            (_LOAD, 0, 0, 0),
            (_JUMP_IF_EQUAL, 0, 2, SYSCALLS[platform.machine()]["socket"]),
            (_LOAD, 0, 0, 32),  # its third argument
            (_JUMP_IF_EQUAL, 1, 0, _NETLINK_SOCK_DIAG),
        ]
    )
