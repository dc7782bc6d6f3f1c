"""Programs for `softub top` and `softub doctor` to look at."""

import threading
from contextlib import suppress

import softub


class Program:
    """A device with a segment, to keep in a `Process`."""

    def __init__(self, **settings):
        self.device = softub.open(**settings)
        self.segment = self.device.alloc(1 << 20)
        self.jetties = []

    def eid(self):
        return self.device.eid

    def counters(self):
        return self.device.counters()

    def grant(self, access="rw"):
        return self.segment.grant(access)

    def revoke(self, ticket):
        self.segment.revoke(ticket)

    def write(self, ticket):
        """Return the error, if there is one."""
        try:
            self.device.import_segment(ticket).write(b"x" * 64)
        except softub.Error as error:
            return error
        return None

    def leave_queued(self, ticket, writes, receives):
        jetty = self.device.create_jetty(depth=16)
        remote = self.device.import_segment(ticket)
        for _ in range(writes):
            jetty.post_write(remote, b"x" * 100)
        for _ in range(receives):
            jetty.post_recv(bytearray(8))
        self.jetties.append((jetty, remote))
        return jetty.grant()

    def make_jetties(self, count):
        self.jetties += [self.device.create_jetty(depth=1) for _ in range(count)]

    def stream(self, ticket, size=1 << 20):
        """Keep two writes in flight, until one fails."""
        remote, jetty = self.device.import_segment(ticket), self.device.create_jetty()
        data = bytes(size)

        def run():
            with suppress(softub.Error):
                jetty.post_write(remote, data)
                while True:
                    jetty.post_write(remote, data)
                    if not all(done.ok for done in jetty.wait(1, timeout=None)):
                        return

        threading.Thread(target=run, daemon=True).start()


def only(*programs):
    """The options that keep a command from seeing the rest of the machine."""
    return [word for each in programs for word in ("--pid", each.process.pid)]
