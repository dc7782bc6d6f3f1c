"""A disk that is backed by a file, and its driver: `python examples/block_device.py [--virtual]`.

The driver puts commands in a queue in its own memory and rings a doorbell. The disk fetches them by
DMA, moves the blocks by DMA, writes each result into a second queue, and interrupts.
"""

import argparse
import errno
import multiprocessing
import os
import random
import struct
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import softub.fabric
import softub.sim
from softub.hostdev import Model, Register, scan

STORAGE = 0x01
BLOCK = 512
MAX_BLOCKS = 128  # in one command
READ, WRITE, FLUSH = 1, 2, 3
# Operation, blocks, first block, address of the data.
COMMAND = struct.Struct("<IIQQ")
# How many commands are complete with this one, and its errno. It has its command's slot.
RESULT = struct.Struct("<II")
# Counts wrap, so a queue's depth is a power of two.
COUNT_MASK = 0xFFFF_FFFF


class Disk(Model):
    vendor_id = 0x534F
    device_id = 0xB10C
    class_code = STORAGE

    capacity = Register(0x00, 8, access="r")  # in blocks
    commands = Register(0x08, 8)  # the address of each queue
    results = Register(0x10, 8)
    depth = Register(0x18)
    doorbell = Register(0x1C, access="w")  # how many commands have ever been submitted
    completed = Register(0x20, access="r")

    def __init__(self, path):
        self.fd = os.open(path, os.O_RDWR)

    @capacity.on_read
    def count_blocks(self):
        return os.fstat(self.fd).st_size // BLOCK

    @doorbell.on_write
    def ring(self, submitted):
        if not 0 < (submitted - self.completed) & COUNT_MASK <= self.depth:
            raise ValueError(f"{submitted} is not within {self.depth} after {self.completed}")
        for _ in range((submitted - self.doorbell) & COUNT_MASK):
            self.later(self.run_next)  # so that the doorbell's write returns at once
        self.doorbell = submitted

    def run_next(self):
        slot = self.completed % self.depth
        command = self.dma_read(self.commands + slot * COMMAND.size, COMMAND.size)
        try:
            status = self.execute(*COMMAND.unpack(command))
        except softub.AccessDenied:
            status = errno.EFAULT
        except OSError as error:
            status = error.errno
        self.completed = (self.completed + 1) & COUNT_MASK
        self.dma_write(self.results + slot * RESULT.size, RESULT.pack(self.completed, status))
        self.interrupt()

    def execute(self, operation, blocks, first, address):
        if blocks > MAX_BLOCKS or first + blocks > self.count_blocks():
            return errno.EINVAL
        size, offset = blocks * BLOCK, first * BLOCK
        if operation == READ:
            self.dma_write(address, os.pread(self.fd, size, offset))
        elif operation == WRITE:
            if os.pwrite(self.fd, self.dma_read(address, size), offset) != size:
                return errno.ENOSPC
        elif operation == FLUSH:
            os.fsync(self.fd)
        else:
            return errno.EOPNOTSUPP
        return 0

    def close(self):
        super().close()
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None


class DiskDriver:
    """For one thread. The disk can reach a caller's buffer only during the call."""

    def __init__(self, function, depth=16):
        self.depth = depth
        self.submitted = self.completed = 0
        self.commands = bytearray(depth * COMMAND.size)
        self.results = bytearray(depth * RESULT.size)
        self.disk = function.claim()
        self.disk.write(Disk.commands, self.disk.map(self.commands, "r").address)
        self.disk.write(Disk.results, self.disk.map(self.results, "w").address)
        self.disk.write(Disk.depth, depth)
        self.blocks = self.disk.read(Disk.capacity)

    def read(self, first, blocks):
        out = bytearray(blocks * BLOCK)
        self.transfer(READ, first, out, "w")
        return out

    def write(self, first, data):
        self.transfer(WRITE, first, data, "r")

    def flush(self):
        self.run([(FLUSH, 0, 0, 0)])

    def transfer(self, operation, first, buffer, access):
        blocks, rest = divmod(memoryview(buffer).nbytes, BLOCK)
        if rest or not 0 <= first < first + blocks <= self.blocks:
            raise ValueError(f"a transfer takes whole blocks of {BLOCK} bytes, of {self.blocks:,}")
        with self.disk.map(buffer, access) as mapping:
            self.run(
                (operation, min(MAX_BLOCKS, blocks - n), first + n, mapping.address + n * BLOCK)
                for n in range(0, blocks, MAX_BLOCKS)
            )

    def run(self, commands):
        """Keep the queue full until all are complete. Then raise the first error, if any."""
        waiting = list(commands)[::-1]
        statuses = []
        while waiting or self.completed < self.submitted:
            room = min(len(waiting), self.depth - (self.submitted - self.completed))
            for _ in range(room):
                slot = self.submitted % self.depth
                COMMAND.pack_into(self.commands, slot * COMMAND.size, *waiting.pop())
                self.submitted += 1
            if room:
                self.disk.write(Disk.doorbell, self.submitted & COUNT_MASK)
            self.disk.wait(timeout=None)  # a disk that has died raises PeerLost
            statuses += self.collect()
        if status := next(filter(None, statuses), 0):
            raise OSError(status, os.strerror(status))

    def collect(self):
        # One interrupt may stand for several results, or for one that was collected before it.
        while True:
            slot = self.completed % self.depth
            count, status = RESULT.unpack_from(self.results, slot * RESULT.size)
            if count != (self.completed + 1) & COUNT_MASK:
                return
            self.completed += 1
            yield status

    def close(self):
        self.disk.close()


def be_the_disk(fabric_name, path, parent):
    device = softub.open(fabric=fabric_name, node="host1", name="disk")
    with device, Disk(path).serve(device):
        parent.send("serving")
        parent.poll(None)  # until the parent closes its end


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--virtual", action="store_true", help="run in virtual time")
    virtual = parser.parse_args().virtual
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "disk.img")
        expected = bytearray(random.Random(1).randbytes(4 << 20))
        path.write_bytes(expected)
        start = softub.sim.start if virtual else softub.fabric.start
        fabric = stack.enter_context(start("star:hosts=2"))
        if virtual:
            stack.enter_context(Disk(path).serve(fabric.open("host1", name="disk")))
        else:
            spawn = multiprocessing.get_context("spawn")
            pipe, theirs = spawn.Pipe()
            process = spawn.Process(target=be_the_disk, args=(fabric.name, path, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.enter_context(pipe).recv()

        (function,) = scan(fabric.open("host0"), class_code=STORAGE)
        driver = DiskDriver(function)
        stack.callback(driver.close)
        print(
            f"found {function.vendor_id:04x}:{function.device_id:04x} on {function.node}, "
            f"with {driver.blocks:,} blocks"
        )
        began = fabric.now
        data = random.Random(2).randbytes(3000 * BLOCK)
        driver.write(77, data)
        driver.flush()
        expected[77 * BLOCK : 77 * BLOCK + len(data)] = data
        if not driver.read(0, driver.blocks) == path.read_bytes() == expected:
            sys.exit("the disk, its file and what was written differ")
        print(f"{driver.completed} commands took {(fabric.now - began) * 1e3:.3f} ms")
        print("the disk and its file have the bytes that were written")


if __name__ == "__main__":
    main()
