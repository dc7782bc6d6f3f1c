"""Stopping or killing a process in the middle of a native copy."""

import ctypes
import mmap
import signal

_libc = ctypes.CDLL(None)
_handlers = []


def trapped(data, number=signal.SIGSTOP):
    """A buffer of several pages. The first use of its middle one sends this process that signal.

    It takes over SIGSEGV, so it is for a process that a test has spawned.
    """
    memory = mmap.mmap(-1, len(data))
    memory[:] = bytes(data)
    middle = len(data) // 2 // mmap.PAGESIZE * mmap.PAGESIZE
    page = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory, middle)))

    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def handler(_):
        _libc["raise"](number)
        _libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)

    _handlers.append(handler)
    _libc.signal(signal.SIGSEGV, handler)
    _libc.mprotect(page, mmap.PAGESIZE, 0)
    return memory
