"""Device models for tests of the host-device mode."""

import threading

import softub
from softub.hostdev import Model, Register


class Probe(Model):
    """Does whatever its registers are told to."""

    vendor_id = 0x1234
    device_id = 0xABCD
    revision = 3
    serial = 0x1122_3344_5566_7788
    class_code = 0x0204
    vectors = 4

    scratch = Register(0x00, 8, reset=7)
    byte = Register(0x08, 1)
    half = Register(0x0A, 2)
    counter = Register(0x0C, access="r")
    fifo = Register(0x10)
    signal = Register(0x14, access="w")
    source = Register(0x18, 8)
    destination = Register(0x20, 8)
    copy = Register(0x28, access="w")
    copy_later = Register(0x2C, access="w")
    broken = Register(0x30)
    stall = Register(0x34, access="w")
    hang = Register(0x38, access="w")

    def __init__(self):
        self.queue = []
        self.resets = 0
        self.released = threading.Event()

    def reset(self):
        self.resets += 1
        self.queue.clear()

    @counter.on_read
    def count(self):
        self.counter += 1
        return self.counter

    @fifo.on_write
    def push(self, value):
        self.queue.append(value)

    @fifo.on_read
    def pop(self):
        return self.queue.pop(0)

    @signal.on_write
    def raise_vector(self, vector):
        self.interrupt(vector)

    @copy.on_write
    def move(self, nbytes):
        self.dma_write(self.destination, self.dma_read(self.source, nbytes))

    @copy_later.on_write
    def start(self, nbytes):
        def finish():
            self.move(nbytes)
            self.interrupt(1)

        self.later(finish)

    @broken.on_write
    def fail(self, value):
        raise RuntimeError(f"no gear {value} in Köln")

    @broken.on_read
    def overflow(self):
        return 1 << 32

    @stall.on_write
    def stay_busy(self, milliseconds):
        self.sleep(milliseconds / 1000)

    @hang.on_write
    def block(self, _):
        self.released.wait()

    def release(self):
        self.released.set()


def serve(factory, *arguments, **settings):
    """For `Process.make`."""
    return factory(*arguments).serve(softub.open(**settings))
