"""Ctrl-C gets through every wait, and the device works afterwards."""

import os
import signal
import threading

import pytest
from support.homes import Home
from support.processes import MAX_WAIT
from support.users import User

import softub
from softub.memory import Barrier, Lock


def interrupted(call, *args):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        call(*args)


class Impatient(User):
    def interrupt_wait(self):
        jetty = self.device.create_jetty()
        jetty.post_write(self.remote, b"x", wr_id="kept")
        interrupted(jetty.wait, 2, None)
        return jetty.wait()[0].wr_id

    def interrupt_atomic(self):
        interrupted(self.remote.fetch_add, 0, 1)

    def interrupt_import(self, ticket):
        interrupted(self.device.import_segment, ticket)

    def interrupt_read(self):
        self.out = bytearray(self.remote.size)
        interrupted(self.remote.read_into, self.out)

    def read_landed(self):
        return any(self.out)


def test_during_wait(spawn, path):
    user = spawn().make(Impatient, spawn().make(Home).grant(), path=path)
    assert user.interrupt_wait() == "kept"


def test_during_a_blocking_call(spawn, path):
    home = spawn().make(Home, "register")
    ticket = home.grant()
    user = spawn().make(Impatient, ticket, path=path)
    home.process.stop()
    user.interrupt_atomic()
    user.interrupt_import(ticket)
    home.process.resume()
    assert user.count(2, offset=8) == [0, 1]


def test_an_interrupted_read_never_lands(spawn):
    home = spawn().make(Home)
    home.poke(b"x" * (1 << 20))
    user = spawn().make(Impatient, home.grant(), path="wire")
    home.process.stop()
    user.interrupt_read()
    home.process.resume()
    assert user.read(1 << 20) == b"x" * (1 << 20)
    assert not user.read_landed()


def close_from_a_handler():
    device = softub.open()
    signal.signal(signal.SIGALRM, lambda *_: device.close())
    with pytest.raises(softub.Closed):  # noqa: PT012
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        device.create_jetty().wait(timeout=None)


def test_a_signal_handler_may_close_the_device(spawn):
    spawn().call(close_from_a_handler)


class Synchronising(User):
    def prepare(self, call):
        lock, barrier = Lock(self.remote), Barrier(self.remote, Lock.SIZE, parties=2)
        claim = lock.acquire() if call == "hold" else None

        def write_inside(block):
            with block:
                self.remote.fetch_add(2 * Lock.SIZE, 1)

        self.call = {
            "acquire": lock.acquire,
            "hold": lambda: write_inside(claim),
            "barrier": lambda: write_inside(barrier),
        }[call]

    def interrupt(self):
        interrupted(self.call)


@pytest.mark.parametrize("call", ["acquire", "hold", "barrier"])
def test_leaving_a_lock_or_barrier_does_not_wait_for_a_stopped_home(spawn, call):
    home = spawn().make(Home)
    user = spawn().make(Synchronising, home.grant(), path="wire", timeout=3600)
    user.prepare(call)
    with home.process.stopped():
        user.interrupt()
    with (
        softub.open() as device,
        Lock(device.import_segment(home.grant()), timeout=MAX_WAIT) as held,
    ):
        assert held.previous_died == (call == "hold")
