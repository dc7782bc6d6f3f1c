"""Questions to a Home's device itself, which go as atomics that touch no memory."""

from softub._base import Opcode, headers
from softub._core import _native
from softub._core._completion import Completion
from softub._core._remote import RemoteSegment


def post_question(remote: RemoteSegment, question: bytes) -> _native.Jetty:
    jetty = remote._device._private_jetty(injectable=False)
    ask = headers.ASK_FUNCTION
    jetty._post(remote, Opcode.ATOMIC_LOAD, question, 0, None, 0, False, True, ask)
    return jetty


def await_answer(jetty: _native.Jetty) -> Completion:
    try:
        return jetty._collector._wait(1, None)[0]
    finally:
        jetty._close()
