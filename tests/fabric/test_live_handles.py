"""Handles on a live fabric that are shared, stale or interrupted."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.managed import assert_bytes_move
from support.processes import stop

import softub

pytestmark = pytest.mark.slow


def test_threads_may_open_straight_after_a_cable_goes_in():
    with softub.fabric.start("star:hosts=2,delay=10ms") as fabric, ThreadPoolExecutor(4) as pool:
        fabric.link_down("host1", "switch0")
        fabric.settle()
        fabric.link_up("host1", "switch0")
        devices = list(pool.map(fabric.open, ["host1"] * 4))
        assert_bytes_move(devices[0], devices[3])


def test_a_stale_handle_opens_nothing():
    with softub.fabric.start("star:hosts=2") as first:
        stale = softub.fabric.connect(first.name)
    with pytest.raises(softub.PeerLost, match="has stopped"):
        stale.open("host0")
    with (
        softub.fabric.start("star:hosts=3", name=stale.name),
        pytest.raises(softub.PathUnavailable, match="started anew"),
    ):
        stale.open("host0")


def test_a_signal_interrupts_an_open_that_waits_for_the_ubfm():
    def interrupt(number, frame):
        raise KeyboardInterrupt

    with softub.fabric.start("star:hosts=2") as fabric:
        ubfm = fabric.describe()["ubfm"]["pid"]
        before = signal.signal(signal.SIGUSR1, interrupt)
        stop(ubfm)
        try:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(lambda: (fabric.sleep(0.5), os.kill(os.getpid(), signal.SIGUSR1)))
                with pytest.raises(KeyboardInterrupt):
                    fabric.open("host0")
        finally:
            os.kill(ubfm, signal.SIGCONT)
            signal.signal(signal.SIGUSR1, before)
        assert_bytes_move(fabric.open("host0"), fabric.open("host1"))
