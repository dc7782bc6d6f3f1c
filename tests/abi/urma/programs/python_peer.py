"""The Python end of python_peer.c: `python_peer.py LIBRARY FIRST`, with both in this process.

FIRST is what is loaded first: softub, liburma.so or liburma.so.0.
"""

import ctypes
import errno
import os
import random
import sys
import threading
from typing import BinaryIO

SIZE = 100_000


def exchange(from_c: BinaryIO, to_c: BinaryIO) -> str:
    """Checks what moves each way, and gives the path that it took."""
    import softub

    eid, *numbers = from_c.readline().decode().split()
    jetty_id, jetty_token, token_id, token, address = map(int, numbers)
    noise = random.Random(1)
    offered, written, message = (noise.randbytes(size) for size in (SIZE, SIZE, 1000))

    with softub.open() as device:
        segment, jetty = device.alloc(2 * SIZE + 8), device.create_jetty()
        segment.buffer[:SIZE] = offered
        memory, inbox = segment.grant(), jetty.grant()
        own = inbox.eid, inbox.id, inbox.token_value, memory.id, memory.token_value, memory.address
        to_c.write(" ".join(map(str, own)).encode() + b"\n")
        to_c.flush()

        remote = device.import_segment(
            softub.Ticket(
                kind="segment",
                eid=eid,
                id=token_id,
                token_value=token,
                address=address,
                size=3 * SIZE,
                access="rwa",
            )
        )
        peer = softub.Ticket(kind="jetty", eid=eid, id=jetty_id, token_value=jetty_token)
        remote.write(written)
        reply = bytearray(len(message))
        jetty.post_recv(reply)
        jetty.post_send(device.import_jetty(peer), message, immediate=41)
        done = {completion.operation: completion for completion in jetty.wait(2, timeout=60)}

        assert done["send"].ok
        assert (done["recv"].immediate, reply) == (42, message)
        assert bytes(segment.buffer[SIZE:]) == written + (41).to_bytes(8, sys.byteorder)
        assert remote.read(SIZE, 2 * SIZE) == offered
        to_c.write(b"\n")
        to_c.flush()
        return remote.path


def main(library: str, first: str) -> None:
    if first == "softub":
        import softub  # noqa: F401
    one, other = map(ctypes.CDLL, sorted(["liburma.so", "liburma.so.0"], key=first.__ne__))
    # Two copies of the code, with one state.
    assert (one.urma_init(None), other.urma_init(None)) == (0, errno.EEXIST)

    (c_reads, we_write), (we_read, c_writes) = os.pipe(), os.pipe()
    c_end = ctypes.CDLL(library).exchange
    thread = threading.Thread(target=c_end, args=(c_reads, c_writes), daemon=True)
    thread.start()
    with open(we_read, "rb") as from_c, open(we_write, "wb") as to_c:
        assert exchange(from_c, to_c) == os.environ["SOFTUB_PATH"]
    thread.join()
    print("passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
