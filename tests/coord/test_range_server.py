"""The native server that answers engines' handshakes."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
from support.keys import KeyFile
from support.processes import MAX_WAIT

import softub
from softub._coord import Envelope, Gone, RangeServer, TcpConnection, _tcp, call_over_tcp
from softub._core import Key, Trust

TOY = Envelope("toy", version=1, max_request=1 << 20, max_answer=64 << 20)


@pytest.fixture(params=["no key", "key"])
def trust(request, tmp_path):
    return Trust(Key.read(KeyFile(tmp_path / "k")) if request.param == "key" else Key(), False)


@contextmanager
def served(trust, max_callers=4):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = RangeServer([listener], TOY, trust, max_callers=max_callers)
        location = listener.getsockname()

    def ask(request, envelope=TOY):
        request = request if isinstance(request, dict) else RangeServer.request(request)
        return call_over_tcp(location, envelope, trust, request, time.monotonic() + MAX_WAIT)

    with closing(server):
        server.start()
        yield server, location, ask
    with pytest.raises(Gone):
        ask([])


def test_it_gives_each_range_that_holds_an_address_once(trust):
    with served(trust) as (server, _, ask):
        server.describe(name="é")
        for start, length, text in (10, 5, "a"), (15, 1, "b"), (2**64 - 9, 8, "c"):
            server.put(start, length, text)
        before = time.monotonic_ns()

        answer = ask([9, 14, 10, 16, 2**64 - 1, 2**64 - 2, 0])

        assert before <= answer.pop("now") <= time.monotonic_ns()
        assert answer == {"name": "é", "ranges": ["a", "c"]}
        server.erase(10)
        assert ask([10, 15])["ranges"] == ["b"]


def test_long_answers_go_whole_to_more_callers_than_it_has_places(trust):
    texts = [f"{n:0200}" for n in range(30_000)]
    with served(trust) as (server, _, ask), ThreadPoolExecutor(6) as threads:
        for n, text in enumerate(texts):
            server.put(n, 1, text)
        for answer in threads.map(ask, [list(range(len(texts)))] * 6):
            assert answer["ranges"] == texts


@pytest.mark.parametrize("at", [[-1], [2**64], [1.5], ["1"], [[1]], 1, None])
def test_a_malformed_request_is_refused(trust, at):
    with served(trust) as (_, _, ask):
        with pytest.raises(softub.InvalidSetting, match="no request of this softub's toy protocol"):
            ask({"op": "find", "at": at})
        assert ask([])["ranges"] == []


def test_another_version_is_refused(trust):
    with served(trust) as (_, _, ask), pytest.raises(softub.InvalidSetting, match="version 1"):
        ask([], TOY._replace(version=2))


def test_a_request_that_is_cut_short_anywhere_is_refused():
    request = TOY.encode(RangeServer.request([1, 22])).encode()
    with served(Trust(Key(), False)) as (_, location, _):
        for length in range(len(request) + 1):
            with socket.create_connection(location, MAX_WAIT) as connection:
                connection.sendall(request[:length] + b"\n")
                answer = json.loads(connection.makefile().readline())
            assert ("error" in answer) == (length < len(request))


def test_a_silent_caller_keeps_its_place_until_another_needs_it(trust, monkeypatch):
    monkeypatch.setattr(_tcp, "_CROWDED_TIMEOUT", 0.05)
    with served(trust, max_callers=2) as (_, location, _), ExitStack() as stack:

        def connect():
            caller = TcpConnection(socket.create_connection(location), TOY, "it")
            stack.enter_context(caller).authenticate(trust)
            return caller

        first, second = connect(), connect()
        assert first.poll(0.2) is None
        third = connect()
        with pytest.raises(softub.PeerLost):
            first.poll(MAX_WAIT)
        for caller in second, third:
            assert caller.call(RangeServer.request([]))["ranges"] == []
