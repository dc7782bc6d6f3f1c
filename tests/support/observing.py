"""Seeing the state of buffers and descriptors from outside."""

import select


def is_held(buffer: bytearray) -> bool:
    """Whether something has it pinned, which keeps a bytearray from changing size."""
    try:
        buffer.append(0)
    except BufferError:
        return True
    buffer.pop()
    return False


def is_readable(source, timeout: float = 0) -> bool:
    watcher = select.poll()
    watcher.register(source, select.POLLIN)
    return bool(watcher.poll(timeout * 1000))
