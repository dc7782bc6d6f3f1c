"""A program for Mooncake's engine that knows nothing of softub. It prints what each call gave.

It must run in a network namespace that has only loopback, since Mooncake listens on all addresses.
"""

import ctypes
import inspect
import json
import mmap
import random
import subprocess
import sys
import time
import zlib

from mooncake.engine import TransferEngine, TransferNotify, TransferOpcode

SIZE = 4 << 20
PAGE = 4096
NOBODY = "127.0.0.1:9"


class Node:
    """An engine and SIZE bytes, of which nothing is registered yet."""

    def __init__(self, seed):
        self.engine = TransferEngine()
        assert self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        self.name = f"127.0.0.1:{self.engine.get_rpc_port()}"
        self.memory = mmap.mmap(-1, SIZE)
        self.memory[:] = random.Random(seed).randbytes(SIZE)
        self.base = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    def where(self):
        return self.name, self.base

    def register(self, offset, length):
        return self.engine.register_memory(self.base + offset, length)

    def unregister(self, offset):
        return self.engine.unregister_memory(self.base + offset)

    def checksum(self):
        return zlib.crc32(self.memory)

    def notifies(self):
        return [[each.name, each.msg] for each in self.engine.get_notifies()]


class Target:
    """A Node in another process."""

    def __init__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([sys.executable, __file__, "target"], **pipes)
        self.name, self.base = self.ask("where")

    def ask(self, *question):
        print(json.dumps(question), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def kill(self):
        self.process.kill()
        self.process.wait()


def registration(node):
    engine, base = node.engine, node.base
    yield "register", engine.register_memory(base, PAGE)
    yield "register again", engine.register_memory(base, PAGE)
    yield "register an overlap", engine.register_memory(base + PAGE - 1, PAGE)
    yield "register a neighbour", engine.register_memory(base + PAGE, PAGE, "cpu:0")
    yield "register nothing", engine.register_memory(buffer_addr=base + 9 * PAGE, capacity=0)
    yield "unregister the middle", engine.unregister_memory(base + 1)
    yield "unregister", engine.unregister_memory(base)
    yield "unregister again", engine.unregister_memory(base)
    yield "register many, one taken", engine.batch_register_memory([base, base + PAGE], [8, 8])
    yield "register many that overlap", engine.batch_register_memory([base, base + 4], [8, 8])
    yield "register many, one empty", engine.batch_register_memory([base, base + 8], [8, 0])
    yield "register many", engine.batch_register_memory([base + 8, base], [8, 8])
    yield "register none", engine.batch_register_memory([], [])
    yield "unregister many", engine.batch_unregister_memory([base, base + PAGE])
    yield "unregister many unknown", engine.batch_unregister_memory([base, base + PAGE])
    yield "unregister the last", engine.unregister_memory(base + 8)
    yield "register all", engine.register_memory(base, SIZE // 2)


def managed_buffers(node, target):
    engine = node.engine
    address = engine.allocate_managed_buffer(5000)
    yield "allocate", address > 0
    yield "store", engine.write_bytes_to_buffer(address, b"a\0b\xffcdefgh", 8)
    yield "store text", engine.write_bytes_to_buffer(address + 8, "é!", 3)
    yield "load", engine.read_bytes_from_buffer(address, 11).hex()
    yield "write it", engine.transfer_sync_write(target.name, address, target.base + 77, 11)
    yield "free", engine.free_managed_buffer(address, 5000)


def transfers(node, target):
    engine, here, name, there = node.engine, node.base, target.name, target.base
    yield "probe", engine.send_probe(name)
    yield "first buffer", engine.get_first_buffer_address(name) - there
    yield "write", engine.transfer_sync_write(name, here + 1, there + 3, 1_000_003)
    yield "read", engine.transfer_sync_read(name, here + 9, there + 700_001, 1_200_001)
    yield "write the last byte", engine.transfer_sync_write(name, here, there + SIZE // 2 - 1, 1)
    yield "write no bytes", engine.transfer_sync_write(name, here, there, 0)
    keywords = {"buffer": here + 50, "peer_buffer_address": there + 5, "length": 70_000}
    yield "by keyword", engine.transfer_sync_write(target_hostname=name, **keywords)
    yield "by opcode", engine.transfer_sync(name, here, there + 99, 999, TransferOpcode.Read)
    yield "to itself", engine.transfer_sync_write(node.name, here, here + 5000, 3000)
    unregistered = here + SIZE // 2
    yield "from unregistered memory", engine.transfer_sync_write(name, unregistered, there, 500)
    yield "into unregistered memory", engine.transfer_sync_read(name, unregistered, there + 9, 500)

    def blocks(shift):
        return (
            [here + 9000 * n + shift for n in range(200)],
            [there + 9000 * (199 - n) for n in range(200)],
            [1 + 41 * n for n in range(200)],
        )

    yield "write many", engine.batch_transfer_sync_write(name, *blocks(1))
    yield "read many", engine.batch_transfer_sync_read(name, *blocks(2))
    yield "many by opcode", engine.batch_transfer_sync(name, *blocks(3), TransferOpcode.Write)
    yield "write none", engine.batch_transfer_sync_write(name, [], [], [])
    yield "unequal lists", engine.batch_transfer_sync_write(name, [here], [there], [1, 2])
    yield "unequal lists, later", engine.batch_transfer_async_write(name, [here], [], [1])
    wait = engine.get_batch_transfer_status
    yield "write later", wait([engine.batch_transfer_async_write(name, *blocks(4))])
    yield "read later", wait([engine.batch_transfer_async_read(name, *blocks(5))])
    two = [
        engine.batch_transfer_async(name, [here + n], [there + 9 * n], [8], TransferOpcode.Write)
        for n in (100, 200)
    ]
    yield "wait for two", wait(two)
    yield "wait for none", wait([])
    yield "submit", polled(engine, engine.transfer_submit_write(name, here + 6, there, 99_999))

    note = TransferNotify("layer", "7 ✓")
    yield "notify", engine.transfer_sync(name, here + 7, there, 64, TransferOpcode.Write, note)
    yield "notify many", engine.batch_transfer_sync(name, *blocks(6), TransferOpcode.Write, note)
    yield "notifies", target.ask("notifies")
    yield "notifies again", target.ask("notifies")


def refusals(node, target):
    engine, here, name = node.engine, node.base, target.name
    end = target.base + SIZE // 2
    yield "write outside", engine.transfer_sync_write(name, here, end + PAGE, 64)
    yield "read outside", engine.transfer_sync_read(name, here, end + PAGE, 64)
    yield "write over the end", engine.transfer_sync_write(name, here, end - 63, 64)
    yield "read over the end", engine.transfer_sync_read(name, here, end - 63, 64)
    yield "write before the start", engine.transfer_sync_write(name, here, target.base - 1, 64)
    yield "write no bytes outside", engine.transfer_sync_write(name, here, end + PAGE, 0)
    yield "write from a wild address", engine.transfer_sync_write(name, PAGE, target.base, 64)
    yield "write to 0", engine.transfer_sync_write(name, here, 0, 64)
    yield "many outside", engine.batch_transfer_sync_write(name, [here], [end], [64])
    batch = engine.batch_transfer_async_write(name, [here], [end], [64])
    yield "outside, later", batch and engine.get_batch_transfer_status([batch])
    batch = engine.transfer_submit_write(name, here, end, 64)
    yield "submit outside", batch and polled(engine, batch)
    yield "write after those", engine.transfer_sync_write(name, here + 11, target.base, 64)

    yield "write to nobody", engine.transfer_sync_write(NOBODY, here, end, 8)
    yield "many to nobody", engine.batch_transfer_sync_read(NOBODY, [here], [end], [8])
    yield "probe nobody", engine.send_probe(NOBODY)
    yield "first buffer of nobody", engine.get_first_buffer_address(NOBODY)
    yield "to nobody, later", engine.batch_transfer_async_write(NOBODY, [here], [end], [8])
    yield "submit to nobody", engine.transfer_submit_write(NOBODY, here, end, 8)
    yield "a negative length", raised(engine.transfer_sync_write, name, here, end, -1)
    yield "a float address", raised(engine.register_memory, 1.5, 8)
    yield "no name", raised(engine.batch_transfer_sync_write, 5, [here], [end], [8])


def changes(node, target):
    engine, here, name = node.engine, node.base, target.name
    more = target.base + SIZE // 2 + PAGE
    yield "the peer registers more", target.ask("register", SIZE // 2 + PAGE, PAGE)
    yield "write there", engine.transfer_sync_write(name, here + 12, more, PAGE)
    yield "the peer unregisters it", target.ask("unregister", SIZE // 2 + PAGE)
    yield "write there again", engine.transfer_sync_write(name, here + 13, more, PAGE)


def polled(engine, batch):
    while (status := engine.transfer_check_status(batch)) == 0:
        time.sleep(0.001)
    return status


def raised(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return type(error).__name__


def main():
    node, target, seen = Node(1), Target(), {}
    try:
        assert target.ask("register", 0, SIZE // 2) == 0
        parts = (transfers, managed_buffers, refusals, changes)
        for part in (registration(node), *(part(node, target) for part in parts)):
            for what, result in part:
                seen[what] = [result, node.checksum(), target.ask("checksum")]
    finally:
        target.kill()
    engine = node.engine
    seen["write to the dead"] = [engine.transfer_sync_write(target.name, node.base, target.base, 8)]
    seen["probe the dead"] = [engine.send_probe(target.name)]
    seen["opcodes"] = [[int(TransferOpcode.Read), int(TransferEngine.TransferOpcode.Write)]]
    seen["topology"] = [type(json.loads(engine.get_local_topology())).__name__]
    seen["warm up"] = [engine.warmup_efa_segment(segment_name=node.name)]
    methods = [name for name, _ in inspect.getmembers(TransferEngine) if name[0] != "_"]
    print(json.dumps({"module": TransferEngine.__module__, "methods": methods, "calls": seen}))


if __name__ == "__main__":
    if sys.argv[1:] == ["target"]:
        served = Node(2)
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            print(json.dumps(getattr(served, method)(*arguments)), flush=True)
    else:
        main()
