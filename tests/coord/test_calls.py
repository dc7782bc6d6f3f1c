"""The same calls over a Unix socket, TCP with and without a key, and Jetties."""

import math
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from unittest import mock

import pytest
from support.keys import KeyFile
from support.processes import MAX_WAIT

import softub
from softub._coord import (
    Connection,
    Envelope,
    Gone,
    JettyServer,
    TcpConnection,
    answer_timeout,
    call_over_jetty,
    call_over_tcp,
    in_background,
)
from softub._coord._unix import PacketConnection
from softub._core import Key, Trust
from softub.memory import LeaseExpired, PoolExhausted

TOY = Envelope("toy", version=1, max_request=2000, max_answer=4000)
NO_KEY = Trust(Key(), trusted=False)
ERRORS = [LeaseExpired, PoolExhausted, softub.Timeout, softub.InvalidTicket, ValueError]


@pytest.fixture
def key(tmp_path):
    return Key.read(KeyFile(tmp_path / "fabric.key"))


def over_unix(stack, kind, connection, handle):
    def serve(end):
        with connection(end, TOY, "the caller", calling=False) as callee, suppress(softub.Error):
            callee.answer(lambda request: handle(**request["fields"]), math.inf)

    def call(envelope, request, timeout):
        ours, theirs = socket.socketpair(type=kind)
        in_background(serve, theirs)
        with connection(ours, envelope, "the callee") as caller:
            return caller.call(request, timeout)

    return call


def over_tcp(stack, key, handle):
    def serve(accepted):
        with TcpConnection(accepted, TOY, "it", calling=False) as callee, suppress(softub.Error):
            callee.authenticate(trust)
            callee.answer(lambda request: handle(**request["fields"]))

    def call(envelope, request, timeout):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            in_background(lambda: serve(listener.accept()[0]))
            deadline = time.monotonic() + timeout
            return call_over_tcp(listener.getsockname(), envelope, trust, request, deadline)

    trust = Trust(key, trusted=False)
    return call


def over_jetties(stack, handle):
    ours, theirs = (stack.enter_context(softub.open(timeout=MAX_WAIT)) for _ in range(2))
    server = stack.enter_context(closing(JettyServer(theirs, TOY, {"do": handle})))
    return lambda envelope, request, timeout: call_over_jetty(
        ours, lambda: server.ticket, envelope, "the callee", request, timeout
    )


@pytest.fixture(params=["lines", "packets", "tcp", "sealed", "jetties"])
def call(request):
    over = threading.Event()

    def handle(text="", times=1, error=None, hang=False):
        if hang:
            over.wait()
        if error is not None:
            raise [*ERRORS, ZeroDivisionError][error]("as asked")
        return {"text": text * times}

    with ExitStack() as stack:
        match request.param:
            case "lines":
                send = over_unix(stack, socket.SOCK_STREAM, Connection, handle)
            case "packets":
                send = over_unix(stack, socket.SOCK_SEQPACKET, PacketConnection, handle)
            case "tcp":
                send = over_tcp(stack, Key(), handle)
            case "sealed":
                send = over_tcp(stack, request.getfixturevalue("key"), handle)
            case "jetties":
                send = over_jetties(stack, handle)
        stack.callback(over.set)
        yield lambda envelope=TOY, timeout=MAX_WAIT, **fields: send(
            envelope, {"op": "do", "fields": fields}, timeout
        )


def test_calls_at_once_each_get_their_own_answer(call):
    texts = [f"é\n{number}" for number in range(12)]
    with ThreadPoolExecutor(12) as threads:
        answers = list(threads.map(lambda text: call(text=text, times=200)["text"], texts))
    assert answers == [text * 200 for text in texts]


def test_an_exception_comes_back_as_its_own_type(call):
    for number, kind in enumerate(ERRORS):
        with pytest.raises(kind, match=r"as asked$") as raised:
            call(error=number)
        assert type(raised.value) is kind


def test_a_bug_in_a_handler_is_an_error_for_the_caller_and_a_traceback_in_the_log(call, caplog):
    with pytest.raises(softub.Error, match="ZeroDivisionError"):
        call(error=-1)
    assert "in handle" in caplog.text


def test_another_version_is_refused(call):
    with pytest.raises(softub.InvalidSetting, match=r"version [12] of softub's toy protocol"):
        call(TOY._replace(version=2))


def test_a_message_that_is_too_long_is_refused_by_its_sender(call):
    with pytest.raises(softub.LimitReached, match="holds 2,000 bytes"):
        call(text="x" * 2000)
    with pytest.raises(softub.LimitReached, match="holds 4,000 bytes"):
        call(text="x", times=4000)


def test_a_request_that_is_too_long_never_reaches_the_handler(call):
    with pytest.raises(softub.Error) as raised:
        call(TOY._replace(max_request=9000), text="x" * 5000, error=0)
    assert not isinstance(raised.value, LeaseExpired)
    assert call(text="still there")["text"] == "still there"


def test_a_callee_that_hangs_holds_up_one_caller_until_its_timeout(call):
    with pytest.raises((softub.Timeout, softub.PeerLost), match=r"no answer|not answered"):
        call(hang=True, timeout=0.05)
    assert call(text="still there")["text"] == "still there"


def test_a_closed_port_means_that_the_peer_has_gone():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(Gone, match="nothing listens"):
            call_over_tcp(closed.getsockname(), TOY, NO_KEY, {}, time.monotonic() + MAX_WAIT)


@pytest.fixture
def ends():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ours = socket.create_connection(listener.getsockname())
        with (
            TcpConnection(ours, TOY, "the callee") as caller,
            TcpConnection(listener.accept()[0], TOY, "the caller", calling=False) as callee,
        ):
            yield caller, callee


def test_a_greeting_is_good_only_in_its_direction(ends, key):
    caller, mirror = ends
    in_background(lambda: mirror.socket.sendall(mirror.socket.recv(999)))
    with pytest.raises(softub.KeyMismatch):
        caller.authenticate(Trust(key, trusted=False), MAX_WAIT)


def test_a_sealed_line_is_good_only_in_its_turn_and_direction(ends, key):
    caller, callee = ends
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda end: end.authenticate(Trust(key, trusted=False), MAX_WAIT), ends))
    caller.send({"op": "secret"})
    line = callee.socket.recv(999, socket.MSG_PEEK)
    assert b"secret" not in line
    assert callee.receive() == {"op": "secret"}
    for sender, receiver in (ends, ends[::-1]):
        sender.socket.sendall(line)
        with pytest.raises(softub.KeyMismatch):
            receiver.receive()


def test_a_connection_waits_for_longer_than_the_grace(ends, monkeypatch):
    with softub.open() as device:
        assert all(end.timeout > device.timeout for end in ends)
    monkeypatch.setenv("SOFTUB_TIMEOUT", "4000s")
    assert answer_timeout() > 4000


def call_at(location, timeout):
    with TcpConnection(socket.create_connection(location), TOY, "the callee") as caller:
        return caller.call({"op": "do"}, timeout)


@pytest.mark.slow
def test_a_callers_own_pause_is_not_held_against_the_callee(spawn):
    caller = spawn()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        caller.start(call_at, listener.getsockname(), 3)
        with TcpConnection(listener.accept()[0], TOY, "the caller", calling=False) as callee:
            callee.receive()
            time.sleep(0.1)
            caller.stop()
            time.sleep(3.1)
            caller.resume()
            time.sleep(0.2)
            callee.send({"late": True})
            assert caller.result() == {"late": True}


def test_a_one_way_request_is_not_waited_for_and_is_handled_before_a_later_call():
    handled, returned = [], threading.Event()

    def handle(text):
        if text == "first":
            assert returned.wait(MAX_WAIT)
            time.sleep(0.05)
        handled.append(text)
        return {"handled": handled}

    with ExitStack() as stack, mock.patch("softub._coord._jetty._ORDER_WAIT", MAX_WAIT):
        send = over_jetties(stack, handle)
        for text in "first", "second":
            assert send(TOY, {"op": "do", "fields": {"text": text}, "one_way": True}, 1) == {}
        returned.set()
        answer = send(TOY, {"op": "do", "fields": {"text": "third"}}, MAX_WAIT)
    assert answer["handled"] == ["first", "second", "third"]
