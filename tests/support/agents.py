"""An agent of softub's `nixl` with some memory, for use here or by `Process.make`."""

import os
import random

import numpy as np
from support.processes import wait_until

from softub.connectors._lookalikes.for_nixl import nixl

BLOCK, BLOCKS = 4096, 256
errors = nixl._bindings


class Agent:
    """It has registered BLOCKS blocks, and prepared a list of them."""

    kind = "DRAM"

    def __init__(self, name, **variables):
        os.environ.update(variables)
        self.agent = nixl.nixl_agent(name, nixl.nixl_agent_config(capture_telemetry=True))
        self.base = self.allocate(BLOCK * BLOCKS)
        self.scramble()
        self.registered = self.agent.register_memory(
            [(self.base, BLOCK * BLOCKS, 0, "")], self.kind
        )
        self.local = self._prepare("NIXL_INIT_AGENT", self.base, self.kind)

    def allocate(self, size):
        self.memory = np.empty(size, np.uint8)
        return self.memory.ctypes.data

    def scramble(self):
        self.memory[:] = np.frombuffer(random.randbytes(BLOCK * BLOCKS), np.uint8)

    def bytes(self):
        return self.memory.tobytes()

    def where(self):
        return self.agent.get_agent_metadata(), self.base, self.kind

    def meet(self, where):
        metadata, base, kind = where
        self.remote = self._prepare(self.agent.add_remote_agent(metadata), base, kind)

    def start(self, operation, message=b"", theirs=range(BLOCKS)):
        """Its blocks in order, and those of the agent that it last met."""
        sides = self.local, range(len(theirs)), self.remote, theirs
        self.agent.transfer(handle := self.agent.make_prepped_xfer(operation, *sides, message))
        return handle

    def finish(self, handle):
        wait_until(lambda: self.agent.check_xfer_state(handle) == "DONE")
        self.agent.release_xfer_handle(handle)

    def move(self, *arguments):
        self.finish(self.start(*arguments))

    def when_notified(self, sender, message):
        """Its bytes as soon as that has come."""
        while not self.agent.check_remote_xfer_done(sender, message):
            pass
        return self.bytes()

    def call(self, method, *arguments):
        return getattr(self.agent, method)(*arguments)

    def _prepare(self, name, base, kind):
        rows = np.array([(base + n * BLOCK, BLOCK, 0) for n in range(BLOCKS)])
        return self.agent.prep_xfer_dlist(name, rows, kind)


def blocks(data, order):
    return np.frombuffer(data, np.uint8).reshape(-1, BLOCK)[order].tobytes()
