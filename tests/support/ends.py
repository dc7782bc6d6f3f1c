"""A device on a test host, which both lends memory and uses a peer's."""

import json
from contextlib import ExitStack

from support.homes import Home, pattern
from support.processes import MAX_WAIT, wait_until

from softub._base import join_address, split_address

SIZE = 4 << 20


class End(Home):
    def __init__(self, host, timeout=30, **settings):
        super().__init__(size=SIZE, address=join_address(host, 4800), timeout=timeout, **settings)
        self._held = ExitStack()

    def put(self, ticket, seed):
        with self.device.import_segment(ticket) as remote:
            remote.write(pattern(SIZE, seed))

    def get(self, ticket, seed):
        """Whether the peer has that seed's pattern."""
        with self.device.import_segment(ticket) as remote:
            return remote.read(SIZE) == pattern(SIZE, seed)

    def exchange(self, ticket, seed):
        self.put(ticket, seed)
        return self.get(ticket, seed)

    def ping(self, eid):
        return self.device.ping(eid) > 0

    def map(self, ticket):
        self.window = self._held.enter_context(self.device.import_segment(ticket).map())

    def load(self):
        return self.window.buffer[0]

    def store(self, value):
        self.window.buffer[0] = value


def open_on(host, spawn, **settings):
    return host.adopt(spawn()).make(End, host.address, **settings)


def await_streaming(client, home):
    """Exchange new bytes until every one of a write and of a read has gone by TCP."""
    ticket, seeds = home.grant(), iter(range(100, 1 << 20))

    def is_all_streamed():
        before = [end.counters() for end in (client, home)]
        assert client.exchange(ticket, seed := next(seeds))
        assert home.peek() == pattern(SIZE, seed)
        return all(
            now["bytes_streamed"] - then["bytes_streamed"] == SIZE
            and now["streams_lost"] == then["streams_lost"]
            for now, then in zip((client.counters(), home.counters()), before, strict=True)
        )

    wait_until(is_all_streamed)


def doctor_for(cli, host, client, home, key):
    """Gives what has the doctor examine the client and try the Home, for one kind of finding."""
    far = split_address(home.address())[0]
    peer = home.grant().eid + (f"%{far}" if ":" in far else "")
    words = ["doctor", "--json", "--no-machine", "--interval", 0.1, "--pid", client.process.pid]
    words += ["--peer", peer, "--address", host.address, "--key", key]

    def findings(kind):
        out, errors = cli.start(*words, inside=host.prefix).communicate(timeout=MAX_WAIT)
        assert out, errors
        found = [each for each in json.loads(out)["findings"] if each["kind"] == kind]
        return [f"{each['level']}: {each['cause']} {each['next_step']}" for each in found]

    return findings
