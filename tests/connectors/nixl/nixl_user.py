"""A program for NIXL that knows nothing of softub. It writes what each call gave to a file.

It must run in a network namespace that has only loopback, since UCX listens on all addresses.
"""

import inspect
import json
import multiprocessing
import sys
import time
import zlib
from pathlib import Path

import numpy as np
from nixl._api import nixl_agent, nixl_agent_config, nixl_thread_sync_t

SIZE = 4 << 20
HALF, PAGE = SIZE // 2, 4096


class Node:
    """An agent and SIZE bytes, of which nothing is registered yet."""

    def __init__(self, name, seed, **settings):
        self.agent = nixl_agent(name, nixl_agent_config(**settings))
        self.memory = np.random.default_rng(seed).integers(0, 256, SIZE, np.uint8)
        self.base = self.memory.ctypes.data

    def where(self):
        return self.agent.get_agent_metadata(), self.base

    def regs(self, *ranges):
        return self.agent.get_reg_descs([(self.base + at, n, 0, "") for at, n in ranges], "DRAM")

    def register(self, *ranges):
        return self.agent.register_memory(self.regs(*ranges)).descCount()

    def deregister(self, *ranges):
        return self.agent.deregister_memory(self.regs(*ranges))

    def serialized(self, *ranges):
        return self.agent.get_serialized_descs(self.regs(*ranges).trim())

    def checksum(self):
        return zlib.crc32(self.memory)

    def notifs(self, count):
        """Waits for that many, and returns them with the checksum as it then was."""
        while sum(map(len, self.agent.update_notifs().values())) < count:
            time.sleep(0.001)
        taken, self.agent.notifs = self.agent.notifs, {}
        return taken, self.checksum()

    def call(self, method, *arguments):
        return getattr(self.agent, method)(*arguments)


def serve(pipe):
    node = Node("target", 1)
    while True:
        method, *arguments = pipe.recv()
        pipe.send(getattr(node, method)(*arguments))


class Target:
    """A Node in another process."""

    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def ask(self, *question):
        self._pipe.send(question)
        return self._pipe.recv()


class User(Node):
    """Each of its parts yields the name of a case, and a function that tries it."""

    def __init__(self, target):
        strict = nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT
        super().__init__("user", 0, capture_telemetry=True, backends=[], sync_mode=strict)
        self.target = target
        target.ask("register", (0, HALF), (HALF, PAGE))
        self.metadata, self.far = target.ask("where")

    def here(self, *ranges):
        return self.agent.get_xfer_descs([(self.base + at, n, 0) for at, n in ranges], "DRAM")

    def there(self, *ranges, kind="DRAM", device=0):
        rows = np.array([(self.far + at, n, device) for at, n in ranges], np.uint64)
        return self.agent.get_xfer_descs(rows.reshape(-1, 3), kind)

    def run(self, handle, *message):
        state = self.agent.transfer(handle, *message)
        while state == "PROC":
            state = self.agent.check_xfer_state(handle)
        telemetry = self.agent.get_xfer_telemetry(handle)
        assert 0 <= telemetry.postDuration <= telemetry.xferDuration < 60e6
        return state, telemetry.totalBytes, telemetry.descCount

    def move(self, operation, local, remote, peer="target"):
        """A notification says when the target has it all."""
        handle = self.agent.initialize_xfer(operation, local, remote, peer, b"moved")
        outcome = self.run(handle)
        self.agent.release_xfer_handle(handle)
        return outcome, self.notifs(1) if peer == "user" else self.target.ask("notifs", 1)

    def backends(self):
        agent = self.agent
        yield "no backend", lambda: self.register((0, PAGE))
        yield "plugin", lambda: "UCX" in agent.get_plugin_list()
        yield "backend", lambda: agent.create_backend("UCX", {"num_threads": "0"})
        yield "backend again", lambda: agent.create_backend("UCX")
        yield "unknown plugin", lambda: agent.create_backend("CARRIER_PIGEON")
        yield "memory types", lambda: agent.get_backend_mem_types("UCX")
        yield "unknown backend", lambda: agent.get_new_notifs(["OTHER"])
        yield "no name", lambda: nixl_agent("")

    def registration(self):
        agent, listed = self.agent, self.agent.get_reg_descs([(64, 8, 1, "")], "cuda")
        yield "list", lambda: (list(listed), listed.descCount(), int(listed.getType()))
        yield "trimmed", lambda: (listed.trim()[-1], listed.isEmpty())
        yield "round trip", lambda: agent.deserialize_descs(agent.get_serialized_descs(listed))[0]
        yield "register", lambda: self.register((0, HALF), (HALF, PAGE))
        yield "register again", lambda: self.register((0, HALF))
        yield "register a part", lambda: self.register((PAGE, PAGE))
        yield "deregister the repeat", lambda: self.deregister((0, HALF))
        yield "deregister the part", lambda: self.deregister((PAGE, PAGE))
        yield "deregister it again", lambda: self.deregister((PAGE, PAGE))
        yield "register nothing", self.register
        yield "no memory type", lambda: agent.register_memory([(self.base, 8, 0, "")])

    def meeting(self):
        agent, here, there = self.agent, self.here((0, 8)), self.there((0, 8))
        yield "stranger", lambda: agent.check_remote_metadata("target")
        yield "read from a stranger", lambda: self.move("READ", here, there)
        yield "prepare for a stranger", lambda: agent.prep_xfer_dlist("target", there)
        yield "notify a stranger", lambda: agent.send_notif("target", b"hello")
        yield "remove a stranger", lambda: agent.remove_remote_agent("target")
        yield "add itself", lambda: agent.add_remote_agent(agent.get_agent_metadata())
        yield "add nonsense", lambda: agent.add_remote_agent(b"nonsense")
        yield "add", lambda: agent.add_remote_agent(self.metadata)
        yield "add again", lambda: agent.add_remote_agent(self.metadata)
        yield "add a namesake", lambda: agent.add_remote_agent(Node("target", 2).where()[0])
        yield "connect", lambda: agent.make_connection("target")
        yield "known", lambda: agent.check_remote_metadata("target", there)
        yield "unknown", lambda: agent.check_remote_metadata("target", self.there((SIZE - 8, 8)))

    def transfers(self):
        here, there, move = self.here, self.there, self.move
        ours, theirs = here((1, 7), (8, 70_000), (HALF, 9)), there((HALF, 7), (3, 70_000), (0, 9))
        yield "read", lambda: move("READ", ours, theirs)
        yield "write", lambda: move("WRITE", here((5, HALF - 9)), there((2, HALF - 9)), b"target")
        yield "to itself", lambda: move("WRITE", here((0, PAGE)), here((HALF, PAGE)), "user")
        yield "no bytes", lambda: move("READ", here((0, 0)), there((0, 0)))
        sent = self.agent.deserialize_descs(self.target.ask("serialized", (HALF + 1, 99)))
        yield "a list that was sent", lambda: move("READ", here((50, 99)), sent)
        for name, local, remote in [
            ("no descriptors", here(), there()),
            ("more on one side", here((0, 8)), there((0, 8), (8, 8))),
            ("unequal lengths", here((0, 8)), there((0, 9))),
            ("outside here", here((SIZE - 8, 8)), there((0, 8))),
            ("outside there", here((0, 8), (8, 8)), there((0, 8), (SIZE - 8, 8))),
            ("across two registrations", here((0, 8)), there((HALF - 4, 8))),
            ("another kind", here((0, 8)), there((0, 8), kind="VRAM")),
            ("another device", here((0, 8)), there((0, 8), device=1)),
        ]:
            yield name, lambda local=local, remote=remote: move("WRITE", local, remote)
        yield "unknown operation", lambda: move("SWAP", ours, theirs)
        self.target.ask("register", (3 * SIZE // 4, PAGE))
        late = there((3 * SIZE // 4, PAGE))
        yield "registered since", lambda: move("READ", here((0, PAGE)), late)
        self.agent.add_remote_agent(self.target.ask("where")[0])
        yield "with new metadata", lambda: move("READ", here((0, PAGE)), late)

    def prepared(self):
        agent, blocks = self.agent, [(n * PAGE, PAGE) for n in range(256)]
        local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", self.here(*blocks, (0, 5)))
        remote = agent.prep_xfer_dlist("target", self.there(*blocks))

        def move(ours, theirs, sides=(local, remote), operation="WRITE"):
            handle = agent.make_prepped_xfer(operation, sides[0], ours, sides[1], theirs, b"p")
            return self.run(handle)[:2], self.target.ask("notifs", 1)

        def strided(*runs):
            rows = [(self.far + at, PAGE, 0, stride, count) for at, stride, count in runs]
            return local, agent.prep_xfer_dlist("target", np.array(rows, np.uint64), "DRAM")

        shuffled = np.random.default_rng(3).permutation(256).astype(np.int32)
        yield "shuffled", lambda: move(np.arange(256), shuffled)
        yield "lists of indices", lambda: move([9, 3], [200, 201], operation="READ")
        runs = (7, 3 * PAGE, 5), (HALF, PAGE, 1), (100 * PAGE, PAGE + 1, 9)
        yield "strided", lambda: move([*range(20, 26)], [14, 0, 5, 4, 6, 2], strided(*runs))
        yield "beyond the runs", lambda: move([0], [15], strided(*runs))
        yield "a run too long", lambda: strided((0, 2 * PAGE, 1000))
        yield "an empty run", lambda: strided((0, PAGE, 0))
        yield "a run that overlaps itself", lambda: strided((0, 8, 2))
        yield "index too large", lambda: move([0], [256])
        yield "negative index", lambda: move([-1], [0])
        yield "more indices on one side", lambda: move([0], [0, 1])
        yield "no indices", lambda: move([], [])
        yield "unequal blocks", lambda: move([256], [0])
        yield "sides swapped", lambda: move([0], [0], (remote, local))
        yield "prepare outside", lambda: agent.prep_xfer_dlist("", self.here((SIZE - 8, 8)))

        handle = agent.make_prepped_xfer("READ", local, [0, 1, 5], remote, [7, 8, 9], b"first")
        yield "not posted", lambda: agent.check_xfer_state(handle)
        yield "no telemetry yet", lambda: agent.get_xfer_telemetry(handle)
        yield "neighbours count once", lambda: self.run(handle)
        yield "its backend", lambda: agent.query_xfer_backend(handle)
        yield "posted again", lambda: (self.run(handle, "second"), self.run(handle))
        yield "their notifications", lambda: self.target.ask("notifs", 3)
        yield "remove", lambda: agent.remove_remote_agent("target")
        yield "post after removal", lambda: self.run(handle)
        agent.add_remote_agent(self.metadata)
        yield "an old list", lambda: move([0], [0])
        yield "release", lambda: (handle.release(), agent.release_dlist_handle(remote))

    def notifications(self):
        agent, ask = self.agent, self.target.ask
        messages = [b"", bytes(range(256)) * 20, "é", *(b"%d" % n for n in range(100))]
        for message in messages:
            agent.send_notif("target", notif_msg=message)
        yield "notifications", lambda: ask("notifs", len(messages))
        yield "none", agent.get_new_notifs
        ask("call", "add_remote_agent", agent.get_agent_metadata())
        for message in b"job-1 done", b"job-2 done", b"end":
            ask("call", "send_notif", "user", message)
        while not agent.check_remote_xfer_done("target", b"end"):
            time.sleep(0.001)
        yield "not a prefix", lambda: agent.check_remote_xfer_done("target", b"2 done")
        yield "inside", lambda: agent.check_remote_xfer_done("target", b"2 d", tag_is_prefix=False)
        yield "left", agent.update_notifs

    def death(self):
        here, there = self.here((0, PAGE)), self.there((0, PAGE))
        yield "alive", lambda: self.move("READ", here, there)
        handle = self.agent.initialize_xfer("READ", here, there, "target")
        self.target.process.kill()
        self.target.process.join()
        yield "dead", lambda: self.run(handle)


def main():
    user, calls = User(Target()), {}
    parts = user.backends, user.registration, user.meeting, user.transfers, user.prepared
    for part in (*parts, user.notifications, user.death):
        for name, attempt in part():
            try:
                outcome = repr(attempt())
            except Exception as error:
                outcome = type(error).__name__
            calls[name] = outcome, user.checksum()
    methods = {
        name: list(inspect.signature(method).parameters)
        for name, method in inspect.getmembers(user.agent, inspect.ismethod)
        if not name.startswith("_")
    }
    found = {"module": nixl_agent.__module__, "methods": methods, "calls": calls}
    Path(sys.argv[1]).write_text(json.dumps(found))


if __name__ == "__main__":
    main()
