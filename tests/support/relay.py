"""A relay between two UDP addresses on loopback, which each have a network namespace to themselves.

In each namespace it stands at the other end's address, so neither end can tell that it is there.
"""

import select
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from support import namespaces

ADDRESSES = (("127.0.0.1", 4800), ("127.0.0.1", 4801))


class Relay(ExitStack):
    """`change(side, datagram)` gives what is passed on of each datagram from that side."""

    def __init__(self):
        super().__init__()
        self.change = lambda side, datagram: [datagram]
        self.seen = []
        self._sides = [self.enter_context(ThreadPoolExecutor(1)) for _ in ADDRESSES]
        self._sockets = [
            self.enter_context(self.on(n, _stand_in, ADDRESSES[1 - n])) for n in (0, 1)
        ]
        stop, self._stopped = map(self.enter_context, socket.socketpair())
        thread = threading.Thread(target=self._run)
        thread.start()
        self.callback(thread.join)
        self.callback(stop.close)

    def address(self, side):
        return "{}:{}".format(*ADDRESSES[side])

    def on(self, side, function, /, *args, **kwargs):
        """Call it in that side's namespace, where the threads and processes it starts stay."""
        return self._sides[side].submit(function, *args, **kwargs).result()

    def send_from(self, side, datagram):
        self._sockets[1 - side].sendto(datagram, ADDRESSES[1 - side])

    def sent_by(self, side):
        return [datagram for sender, datagram in list(self.seen) if sender == side]

    def shows(self, text):
        return any(text in datagram for _, datagram in list(self.seen))

    def _run(self):
        poll = select.poll()
        for each in (*self._sockets, self._stopped):
            poll.register(each, select.POLLIN)
        while self._stopped.fileno() not in (ready := dict(poll.poll())):
            for side, source in enumerate(self._sockets):
                if source.fileno() in ready:
                    datagram = source.recv(1 << 16)
                    self.seen.append((side, datagram))
                    for each in self.change(side, datagram):
                        self.send_from(side, each)


def _stand_in(address):
    namespaces.unshare(namespaces.NETWORK)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    stand_in = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    stand_in.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 << 20)
    stand_in.bind(address)
    return stand_in
