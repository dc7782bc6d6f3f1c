"""Reductions across switches."""

import numpy as np
import pytest
from support.managed import CLOS

import softub.fabric
import softub.sim


@pytest.mark.parametrize("transport", ["rtp", "ctp"])
@pytest.mark.parametrize(
    "start", [softub.sim.start, pytest.param(softub.fabric.start, marks=pytest.mark.slow)]
)
def test_three_hosts_reduce_into_a_fourth(start, transport):
    values = np.arange(50_001)
    with start(CLOS) as fabric:
        segment = fabric.open("host3").alloc(8 + values.nbytes)
        users = [fabric.open(f"host{n}") for n in range(3)]
        ends = [
            (u.create_jetty(transport=transport), u.import_segment(segment.grant())) for u in users
        ]
        for jetty, remote in ends:
            jetty.post_write(remote, values, 8, reduce="sum", add=(remote, 0, 1))
        assert [jetty.wait()[0].error for jetty, _ in ends] == [None] * 3
        assert np.array_equal(np.frombuffer(segment.buffer, int), [3, *3 * values])

        jetty.post_read(remote, out := values.copy(), 8, reduce="sum")
        assert jetty.wait()[0].error is None
        assert np.array_equal(out, 4 * values)


def test_tp_bypass_refuses_them():
    with softub.sim.start(CLOS) as fabric:
        user, segment = fabric.open("host0"), fabric.open("host3").alloc(128)
        jetty, remote = user.create_jetty(transport="bypass"), user.import_segment(segment.grant())
        jetty.post_write(remote, np.ones(8), reduce="sum")
        jetty.post_read(remote, np.ones(8), reduce="sum")
        jetty.post_write(remote, np.ones(8), add=(remote, 64, 1))
        assert [done.status for done in jetty.wait(3)] == ["unsupported_opcode"] * 3
        assert not any(segment.buffer)
