"""What a relay between two devices sees, and what becomes of the packets that it changes."""

import os
import random
from collections import Counter

import pytest
from support.homes import Home, pattern
from support.keys import GRANT, PROOF, REFUSAL, REQUEST, KeyFile, Sealed, kind_of, with_crc
from support.processes import MAX_WAIT, wait_until

import softub

HOME, USER = 0, 1
TEXT = b"the weights of the last layer, "
DATA, ACKS = 1, (2, 5)


def open_home(relay, key, size=1 << 20):
    home = relay.on(
        HOME,
        Home,
        "alloc",
        size,
        address=relay.address(HOME),
        path="wire",
        key=key,
        timeout=MAX_WAIT,
    )
    relay.callback(home.close)
    return home


def open_user(relay, key):
    settings = {"address": relay.address(USER), "path": "wire", "timeout": MAX_WAIT / 2}
    return relay.enter_context(relay.on(USER, softub.open, key=key, **settings))


def connect(relay, key, size=1 << 20):
    home, user = open_home(relay, key, size), open_user(relay, key)
    ticket = home.grant()
    return home, user, user.import_segment(ticket), ticket.token_value.to_bytes(4)


def sealed_by(relay, side):
    return [Sealed(each) for each in relay.sent_by(side) if kind_of(each) is None]


def grants(relay):
    return list(dict.fromkeys(each for each in relay.sent_by(HOME) if kind_of(each) == GRANT))


def send_and_await(relay, side, datagrams, count):
    """In small batches, so that the kernel has room for them all."""
    expected = count()
    for start in range(0, len(datagrams), 16):
        for datagram in datagrams[start : start + 16]:
            relay.send_from(side, datagram)
            expected += 1
        wait_until(lambda expected=expected: count() >= expected)


@pytest.mark.parametrize("keyed", [False, True])
def test_payload_and_token_show_only_without_a_key(relay, key, keyed):
    home, user, remote, token = connect(relay, key if keyed else "")
    home.post_recvs(100)
    remote.write(TEXT * 1000)
    assert remote.read(len(TEXT), len(TEXT)) == TEXT
    jetty = user.create_jetty()
    jetty.post_send(user.import_jetty(home.jetty_ticket()), TEXT)
    assert home.received() == [(TEXT, None)]

    assert relay.shows(TEXT) == relay.shows(token) == (not keyed)
    assert not relay.shows(key.secret)


def test_another_implementation_decrypts_every_packet(relay, key):
    home, _, remote, token = connect(relay, key)
    remote.write(TEXT, 64)
    home.poke(TEXT[::-1], 128)
    remote.read(len(TEXT), 128)

    (grant,) = grants(relay)
    up = [(p, key.decrypt(p, grant, True)) for p in sealed_by(relay, USER)]
    down = [(p, key.decrypt(p, grant, False)) for p in sealed_by(relay, HOME)]
    write, plain = next((packet, plain) for packet, plain in up if TEXT in plain)
    # A BTAH for a Write, a MAETAH, a TVETAH, the payload, and a byte of padding.
    assert (write.bytes[1] & 15, write.nlp, write.cip_id) == (3, 2, grant[36:40])
    assert (plain[0], int.from_bytes(plain[20:24]), plain[24:]) == (3, 31, token + TEXT + b"\0")
    assert any(TEXT[::-1] in plain for _, plain in down)
    assert any(packet.bytes[0] & 0x7F in ACKS for packet, _ in down)


def test_a_change_to_any_byte_of_a_packet_or_an_ack_is_counted(relay, key):
    home, user, remote, _ = connect(relay, key)
    remote.write(TEXT)
    home.poke(bytes(len(TEXT)))
    write = max(sealed_by(relay, USER), key=lambda p: (p.bytes[0] & 0x7F == DATA, len(p.bytes)))
    ack = next(p for p in sealed_by(relay, HOME) if p.bytes[0] & 0x7F in ACKS)

    for side, target, packet in ((USER, home, write.bytes), (HOME, user, ack.bytes)):
        forged = [packet[:n] + bytes([packet[n] ^ 4]) + packet[n + 1 :] for n in range(len(packet))]
        forged += [packet[:n] for n in range(len(packet))] + [packet + b"\0"]
        send_and_await(relay, side, forged, lambda t=target: t.counters()["auth_failures"])
        assert target.counters()["auth_failures"] == len(forged)
    assert not any(home.peek())
    assert remote.fetch_add(0, 1) == 0


def test_a_transfer_gets_past_a_relay_that_alters_a_tenth_of_it(relay, key):
    home, user, remote, _ = connect(relay, key)
    generator, altered = random.Random(1), Counter()

    def alter(side, datagram):
        changed = bytearray(datagram)
        if kind_of(datagram) is None and generator.random() < 0.1:
            changed[generator.randrange(len(changed))] ^= 1 << generator.randrange(8)
            altered[side] += 1
        return [changed]

    relay.change = alter
    remote.write(pattern(1 << 20))
    assert remote.read(1 << 20) == home.peek() == pattern(1 << 20)
    assert 0 < home.counters()["auth_failures"] <= altered[USER]
    assert 0 < user.counters()["auth_failures"] <= altered[HOME]


@pytest.mark.parametrize("keyed", [False, True])
def test_a_replayed_write_lands_only_without_a_key(relay, key, keyed):
    """An unacknowledged one, which the transport itself cannot tell from a new one."""
    home, user, remote, _ = connect(relay, key if keyed else "")
    user.create_jetty(mode="uno").post_write(remote, TEXT)
    wait_until(lambda: home.peek(len(TEXT)) == TEXT)
    home.poke(bytes(len(TEXT)))

    relay.send_from(USER, [each for each in relay.sent_by(USER) if each[0] & 0x7F == 0][-1])
    wait_until(lambda: home.counters()["replays"] or any(home.peek(len(TEXT))))
    remote.read(1)
    assert home.peek(len(TEXT)) == (bytes(len(TEXT)) if keyed else TEXT)


def test_every_replayed_packet_is_counted_and_none_is_received(relay, key):
    home, user, remote, _ = connect(relay, key)
    for _ in range(20):
        remote.fetch_add(0, 1)
    for side, target in ((USER, home), (HOME, user)):
        packets = [packet.bytes for packet in sealed_by(relay, side)]
        wait_until(lambda t=target, p=packets: t.counters()["packets_received"] >= len(p))
        send_and_await(relay, side, packets, lambda t=target: t.counters()["replays"])
        assert target.counters()["packets_received"] <= len(sealed_by(relay, side))
    assert remote.fetch_add(0, 1) == 20


def test_a_late_packet_passes_unless_the_window_has_left_it_behind(relay, key):
    home, user, remote, _ = connect(relay, key)
    jetty, kept = user.create_jetty(mode="uno"), []
    relay.change = lambda side, d: kept.append(d) or [] if d[0] & 0x7F == 0 else [d]
    jetty.post_write(remote, b"a", 0)
    jetty.post_write(remote, b"b", 1)
    wait_until(lambda: len(kept) == 2)

    def write_a_few_thousand(count):
        reliable = user.create_jetty()
        for _ in range(count):
            for _ in range(1000):
                reliable.post_write(remote, b"x", 64)
            assert all(done.ok for done in reliable.wait(1000, MAX_WAIT))

    write_a_few_thousand(1)
    relay.send_from(USER, kept[0])
    wait_until(lambda: home.peek(1) == b"a")
    write_a_few_thousand(8)
    send_and_await(relay, USER, kept[1:], lambda: home.counters()["replays"])
    assert home.peek(2) == b"a\0"


def test_a_packet_that_is_turned_back_is_refused(relay, key):
    _, user, remote, _ = connect(relay, key)
    remote.write(TEXT)
    own_id = sealed_by(relay, HOME)[0].cip_id
    mine = [p.bytes[:16] + own_id + p.bytes[20:] for p in sealed_by(relay, USER)]
    request = next(each for each in relay.sent_by(USER) if kind_of(each) == REQUEST)
    send_and_await(relay, HOME, [*mine, request], lambda: user.counters()["auth_failures"])


@pytest.mark.parametrize("restarted", [False, True])
def test_a_replayed_set_up_leaves_no_state(relay, key, restarted):
    home, user, remote, _ = connect(relay, key)
    remote.write(TEXT)
    recording = relay.sent_by(USER)
    user.close()
    wait_until(lambda: home.counters()["channels_closed"] == 1)
    if restarted:
        home.close()
        home = open_home(relay, key)
    home.poke(bytes(len(TEXT)))
    before = home.counters()

    def dropped():
        return sum(home.counters()[name] for name in ("replays", "auth_failures"))

    assert {REQUEST, PROOF} <= set(map(kind_of, recording))
    for _ in range(5):
        relay.send_from(USER, recording[0])
        send_and_await(relay, USER, [d for d in recording if kind_of(d) != REQUEST], dropped)
    for name in ("key_exchanges", "channels_opened"):
        assert home.counters()[name] == before[name] == (0 if restarted else 1)
    assert not any(home.peek())


def test_no_iv_comes_twice_through_resends_and_rekeying(relay, tmp_path):
    key = KeyFile(tmp_path / "key", rekey="1MiB")
    home, user, remote, _ = connect(relay, key, 4 << 20)
    generator = random.Random(2)
    relay.change = lambda side, datagram: [datagram] * (generator.random() > 0.05)
    remote.write(pattern(4 << 20))
    assert home.peek() == pattern(4 << 20)

    packets, (grant,) = sealed_by(relay, USER), grants(relay)
    data = [packet for packet in packets if packet.bytes[0] & 0x7F == DATA]
    assert len({packet.bytes[9:12] for packet in data}) < len(data), "no PSN was sent twice"
    assert len({packet.iv for packet in packets}) == len(packets)
    volumes = Counter()
    for packet in packets:
        key.decrypt(packet, grant, True)
        volumes[packet.epoch] += len(packet.bytes)
    assert max(volumes.values()) < (1 << 20) + 9000
    assert 4 <= max(volumes) <= user.counters()["rekeys"]


def test_each_channel_and_direction_has_a_key_of_its_own(relay, key):
    home, user, remote, _ = connect(relay, key)
    remote.write(TEXT)
    home.device.import_segment(user.alloc(64).grant()).write(TEXT)

    (grant,) = grants(relay)
    keys = set()
    for side in (HOME, USER):
        for packet in sealed_by(relay, side):
            key.decrypt(packet, grant, side == USER)
            keys.add(key.packet_key(grant, side == USER, packet.channel, packet.epoch))
    # Two channels and set-up, each way.
    assert len(keys) == 6


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.unsanitized
def test_forked_children_share_no_nonce_or_key(relay, key):
    home = open_home(relay, key)
    ticket = home.grant()

    def count():
        with softub.open(address=relay.address(USER), path="wire", key=key, timeout=30) as user:
            user.import_segment(ticket).fetch_add(0, 1)

    def count_in_a_child():
        if (child := os.fork()) == 0:
            try:
                count()
            finally:
                os._exit(0)
        os.waitpid(child, 0)

    for work in (count, count_in_a_child, count_in_a_child, count):
        relay.on(USER, work)
    assert home.word() == 4
    assert len({grant[4:20] for grant in grants(relay)}) == 4
    assert len({grant[20:36] for grant in grants(relay)}) == 4


def test_a_forged_refusal_ends_nothing(relay, key):
    _, user, remote, _ = connect(relay, key)
    nonce = relay.sent_by(USER)[0][4:20]
    forged = [with_crc(bytes([0x7F, 1, REFUSAL, reason]) + nonce) for reason in (3, 14, 15, 16)]
    send_and_await(relay, HOME, forged, lambda: user.counters()["unexpected"])
    assert remote.fetch_add(0, 1) == 0
    assert (user.counters()["channels_opened"], user.counters()["key_mismatches"]) == (1, 0)
