"""What engines say to each other over TCP: one request and its answer, on a new connection."""

from softub._coord import Envelope, Location, Message, TcpServer, call_over_tcp
from softub._core import Trust

TRANSFER = Envelope(
    "transfer",
    version=2,
    max_request=1 << 20,
    max_answer=64 << 20,
    if_mismatched="both ends must use softub's engine, and the same softub",
    version_key="softub_transfer",
)


def ask(location: Location, request: Message, deadline: float, trust: Trust) -> Message:
    return call_over_tcp(location, TRANSFER, trust, request, deadline)


def listen(address: str, trust: Trust) -> TcpServer:
    return TcpServer(address, TRANSFER, trust, max_clients=64)
