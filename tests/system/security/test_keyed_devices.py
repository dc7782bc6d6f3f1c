"""Devices with a key, and peers that have another or none."""

import secrets
import socket
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.homes import Home, pattern
from support.keys import CHALLENGE, GRANT, PROOF, REFUSAL, REQUEST, kind_of, with_crc
from support.processes import MAX_WAIT, wait_until
from support.users import User

import softub

SIZE = 1 << 20


class Stranger:
    """A socket that takes part in a key exchange by the documented format."""

    def __init__(self, connection, home, key):
        self._socket, self._key = connection, key
        host, port = home.address().split(":")
        self._socket.bind(("127.0.0.1", 0))
        self._socket.connect((host, int(port)))
        self._socket.settimeout(MAX_WAIT)

    def message(self, kind, nonce, answer=bytes(16), key=None):
        ends = self._socket.getsockname(), self._socket.getpeername()
        return (key or self._key).message(*ends, kind, nonce, answer, 7)

    def ask(self, datagram):
        self._socket.send(datagram)
        return self._socket.recv(1 << 16)

    def proof(self):
        nonce = secrets.token_bytes(16)
        challenge = self.ask(self.message(REQUEST, nonce))
        assert (kind_of(challenge), challenge[4:20]) == (CHALLENGE, nonce)
        return self.message(PROOF, nonce, challenge[20:36])


@pytest.fixture
def home(key):
    home = Home(key=key)
    with home.device:
        yield home


@pytest.fixture
def stranger(home, key):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as connection:
        yield Stranger(connection, home, key)


def state_of(home):
    return [home.counters()[name] for name in ("key_exchanges", "channels_opened")]


@pytest.mark.parametrize("path", ["auto", "wire"])
def test_a_ticket_is_nothing_without_the_key(mismatch, path):
    theirs, ours, cause = mismatch
    home = Home(key=theirs)
    with home.device, softub.open(key=ours, path=path, timeout=MAX_WAIT) as user:
        with pytest.raises(softub.KeyMismatch, match=f"import of a segment on 127.*{cause}"):
            user.import_segment(home.grant())
        with pytest.raises(softub.KeyMismatch, match=cause):
            user.ping(home.device.eid)
        assert state_of(home) == [0, 0]
        assert home.counters()["packets_received"] == user.counters()["packets_received"] == 0
        assert min(home.counters()["key_mismatches"], user.counters()["key_mismatches"]) >= 2


def test_the_direct_path_needs_the_same_key(home, key, other_key):
    with softub.open(key=key) as user:
        assert user.import_segment(home.grant()).path == "direct"
    with (
        softub.open(key=other_key, path="direct") as user,
        pytest.raises(softub.PathUnavailable, match="another fabric key"),
    ):
        user.import_segment(home.grant())


def test_only_a_proof_with_its_cookie_makes_state(home, stranger, other_key):
    for _ in range(200):
        nonce = secrets.token_bytes(16)
        for kind in (REQUEST, PROOF):
            refusal = stranger.ask(stranger.message(kind, nonce, key=other_key))
            assert refusal == with_crc(bytes([0x7F, 1, REFUSAL, 14]) + nonce)
            assert kind_of(stranger.ask(stranger.message(kind, nonce))) == CHALLENGE
    assert state_of(home) == [0, 0]
    assert home.counters()["auth_failures"] == home.counters()["key_mismatches"] == 400

    first = stranger.proof()
    grant = stranger.ask(first)
    assert (kind_of(grant), stranger.ask(first)) == (GRANT, grant)
    assert state_of(home) == [1, 0]
    assert kind_of(stranger.ask(stranger.proof())) == GRANT
    assert kind_of(stranger.ask(first)) == CHALLENGE
    assert state_of(home) == [2, 0]


@pytest.mark.slow
def test_a_proof_that_was_held_back_is_no_good(home, stranger):
    proof = stranger.proof()
    time.sleep(10)
    assert kind_of(stranger.ask(proof)) == CHALLENGE
    assert (state_of(home), home.counters()["replays"]) == ([0, 0], 1)


def test_a_proof_is_no_good_from_another_address(home, stranger, key):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as connection:
        assert kind_of(Stranger(connection, home, key).ask(stranger.proof())) == REFUSAL
    assert state_of(home) == [0, 0]


def test_another_version_gets_a_refusal_that_it_can_read(stranger):
    nonce = secrets.token_bytes(16)
    refusal = stranger.ask(with_crc(bytes([0x7F, 2, REQUEST, 0]) + nonce + bytes(100)))
    assert refusal == with_crc(bytes([0x7F, 1, REFUSAL, 7]) + nonce)


@pytest.mark.parametrize("seed", range(4))
def test_faults_are_not_taken_for_a_wrong_key(key, seed):
    faults = f"loss=0.1,reorder=0.1,duplicate=0.1,corrupt=0.1,seed={seed}"
    home = Home(key=key, faults=faults, timeout=MAX_WAIT)
    user = User(home.grant(), key=key, faults=faults)
    with home.device, user.device:
        assert user.write_and_read_back(SIZE // 2, 8) == zlib.crc32(pattern(SIZE // 2))
        assert user.count(10) == list(range(10))
        counters = home.counters()
        assert min(counters["auth_failures"], counters["replays"]) > 0
        assert counters["key_mismatches"] == user.counters()["key_mismatches"] == 0


def test_both_ends_may_begin_at_once(key):
    homes = [Home(key=key, faults="delay=5ms", timeout=MAX_WAIT) for _ in range(2)]

    def write(n):
        homes[n].device.import_segment(homes[1 - n].grant()).write(bytes([n + 1]))

    with homes[0].device, homes[1].device, ThreadPoolExecutor(2) as threads:
        list(threads.map(write, range(2)))
        assert [home.peek(1) for home in homes] == [b"\2", b"\1"]


def test_a_device_reaches_itself(key):
    with softub.open(key=key, path="wire", timeout=MAX_WAIT) as device:
        segment = device.alloc(8)
        device.import_segment(segment.grant()).write(b"own")
        assert segment.buffer[:3] == b"own"


@pytest.mark.parametrize("then", ["key", "other_key", None])
def test_a_home_that_restarts_at_its_address_is_met_anew(request, home, key, then):
    with softub.open(key=key, path="wire", timeout=MAX_WAIT) as user:
        user.import_segment(home.grant()).write(b"one")
        address = home.address()
        home.close()
        wait_until(lambda: user.counters()["channels_closed"])
        again = Home(address=address, key=then and request.getfixturevalue(then))
        with again.device:
            if then == "key":
                user.import_segment(again.grant()).write(b"two")
                assert (again.peek(3), user.counters()["key_exchanges"]) == (b"two", 2)
            else:
                with pytest.raises(softub.KeyMismatch, match="another" if then else "has no"):
                    user.import_segment(again.grant())


def test_beyond_loopback_takes_a_key_and_works_with_one(hosts, spawn, key, other_key):
    def open_on(host, kind, *args, **settings):
        return host.adopt(spawn()).make(kind, *args, address=host.address, **settings)

    with pytest.raises(softub.InvalidSetting, match=r"beyond loopback.*softub keygen"):
        open_on(hosts[0], Home)
    home = open_on(hosts[0], Home, key=str(key))
    with pytest.raises(softub.KeyMismatch):
        open_on(hosts[1], User, home.grant(), key=str(other_key))
    for host in hosts:
        host.drop_udp(percent=3)
    user = open_on(hosts[1], User, home.grant(), key=str(key))
    assert user.write_and_read_back(SIZE) == home.checksum() == zlib.crc32(pattern(SIZE))
    assert user.counters()["send_errors"] == 0
