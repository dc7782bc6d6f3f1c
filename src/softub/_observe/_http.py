"""The server of `softub metrics`. prometheus-client's own keeps any number of idle connections."""

import socket
import threading
from contextlib import suppress
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import WSGIApplication

from softub._base import Error
from softub._core import Key, OtherUser, Trust, family_of

MAX_CONNECTIONS = 64
_REFUSAL = (
    b"HTTP/1.0 403 Forbidden\r\nContent-Type: text/plain\r\n\r\n"
    b"These metrics are only for the user who serves them; to share, add --trusted\n"
)


class _Handler(WSGIRequestHandler):
    server: "Server"
    timeout = 10

    def handle(self) -> None:
        with suppress(OSError, Error):
            try:
                self.server.trust.check_peer(self.connection, "the scraper", accepted=True)
            except OtherUser:
                self.wfile.write(_REFUSAL)
                # Closing with the request unread would reset the connection.
                self.connection.recv(1 << 16)
            else:
                super().handle()

    def log_message(self, format: str, *args: object) -> None:
        pass


class Server(ThreadingMixIn, WSGIServer):
    """A connection past the limit closes the oldest, so idle ones cannot block a scrape."""

    daemon_threads = True
    request_queue_size = 2 * MAX_CONNECTIONS

    def __init__(self, address: str, port: int, app: WSGIApplication, trusted: bool) -> None:
        self.trust = Trust(Key(), trusted)
        self.address_family = family_of(address)
        self._open: list[socket.socket] = []
        self._changed = threading.Condition()
        super().__init__((address, port), _Handler)
        self.set_app(app)

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._changed:
            if len(self._open) == MAX_CONNECTIONS:
                with suppress(OSError):
                    self._open[0].shutdown(socket.SHUT_RDWR)
                self._changed.wait_for(lambda: len(self._open) < MAX_CONNECTIONS)
            self._open.append(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        with self._changed, suppress(ValueError):
            self._open.remove(request)
            self._changed.notify()
        super().shutdown_request(request)
