"""TCP or TLS sockets. The target answers each write with a byte, and a byte with each read."""

import socket
import ssl
import threading
from collections.abc import Callable
from functools import partial

from benchmarks.ends import BaseEnd, Piece
from benchmarks.model import BenchmarkError

_OFFSET_BYTES = 8


class End(BaseEnd):
    def lend(self) -> str:
        listener = socket.create_server((self.plan.address, 0), backlog=self.plan.initiators)

        def accept() -> None:
            for _ in range(self.plan.initiators):
                threading.Thread(target=self._serve, args=[listener.accept()[0]]).start()

        threading.Thread(target=accept).start()
        return f"{self.plan.address} {listener.getsockname()[1]}"

    def connect(self, contact: str, pieces: list[Piece]) -> Callable[[], object]:
        (host, port), (piece,) = contact.split(), pieces
        stream = self._wrap(socket.create_connection((host, int(port))))
        stream.sendall(piece.remote.to_bytes(_OFFSET_BYTES))
        if self.plan.op == "stream":
            return partial(stream.sendall, self.buffer)
        byte = memoryview(bytearray(1))
        question, answer = (byte, self.buffer) if self.plan.op == "read" else (self.buffer, byte)

        def exchange() -> None:
            stream.sendall(question)
            _fill(stream, answer)

        return exchange

    def _serve(self, accepted: socket.socket) -> None:
        stream = self._wrap(accepted)
        _fill(stream, offset := memoryview(bytearray(_OFFSET_BYTES)))
        part, byte = self.buffer[int.from_bytes(offset) :][: self.plan.size], bytearray(1)
        question, answer = (memoryview(byte), part) if self.plan.op == "read" else (part, byte)
        while True:
            _fill(stream, question)
            if self.plan.op != "stream":
                stream.sendall(answer)

    def _wrap(self, stream: socket.socket) -> socket.socket:
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.plan.library == "tcp":
            return stream
        certificate = f"{self.plan.folder}/tls.pem"
        if self.plan.is_target:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, f"{self.plan.folder}/tls.key")
            return context.wrap_socket(stream, server_side=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(certificate)
        return context.wrap_socket(stream, server_hostname="target")


def _fill(stream: socket.socket, out: memoryview) -> None:
    flags = 0 if isinstance(stream, ssl.SSLSocket) else socket.MSG_WAITALL
    while out:
        if not (count := stream.recv_into(out, len(out), flags)):
            raise BenchmarkError("the other end closed the connection")
        out = out[count:]
