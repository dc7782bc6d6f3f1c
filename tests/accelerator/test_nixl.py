"""softub's `nixl`, with VRAM at either end."""

import random

import pytest
from support import gpu as gpus
from support.agents import BLOCK, BLOCKS, Agent, blocks


class GpuAgent(Agent):
    kind = "VRAM"

    def allocate(self, size):
        self.memory = gpus.empty(size)
        return self.memory.address

    def scramble(self):
        self.memory.fill(random.randbytes(BLOCK * BLOCKS))


@pytest.mark.parametrize("kinds", [(GpuAgent, GpuAgent), (GpuAgent, Agent), (Agent, GpuAgent)])
def test_blocks_arrive_before_their_notification(spawn, monkeypatch, settings, kinds):
    monkeypatch.setenv("SOFTUB_PATH", settings["path"])
    ours, theirs = kinds[0]("ours"), spawn().make(kinds[1], "theirs")
    ours.meet(theirs.where())
    order = random.sample(range(BLOCKS), BLOCKS)
    ours.move("READ", b"", order)
    assert ours.bytes() == blocks(theirs.bytes(), order)

    ours.scramble()
    theirs.start("when_notified", "ours", b"done")
    ours.move("WRITE", b"done", order)
    assert blocks(theirs.process.result(), order) == ours.bytes()
    ours.agent.deregister_memory(ours.registered)


def test_a_write_follows_the_work_on_the_callers_stream(spawn):
    ours, theirs = GpuAgent("ours"), spawn().make(GpuAgent, "theirs")
    ours.meet(theirs.where())
    ours.memory.fill_late(data := random.randbytes(BLOCK * BLOCKS))
    ours.move("WRITE")
    assert theirs.bytes() == data
    ours.agent.deregister_memory(ours.registered)
