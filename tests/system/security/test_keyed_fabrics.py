"""Managed fabrics with a key: their trunks, the devices that attach, and what is in etcd."""

import base64
import itertools
import re
import socket
import threading
import zlib
from contextlib import ExitStack

import pytest
from support import namespaces
from support.etcd import Etcd, call, encoded, free_ports, stored_in
from support.homes import pattern
from support.keys import GRANT, REQUEST, TRUNK_HEADER, Sealed, kind_of
from support.processes import MAX_WAIT, Process, wait_until
from support.relay import ADDRESSES
from support.topologies import TWO_PARTS, parse

import softub
import softub.fabric
from softub._core import _native
from softub._core._key import Key
from softub._topology._model import Link
from softub._topology._settings import Settings

TEXT = b"the weights of the last layer, "
# NTH16 for enumeration, then a Scan Header for one hop by port 0.
ONE_HOP = bytes(7) + b"\1" + bytes(4) + bytes([0, 1, 1, 0]) + bytes(4)
CABLE = 5


class TrunkEnd:
    """A network of one node, whose trunk leads through the relay."""

    def __init__(self, relay, side, key):
        own, far = (0x7F000001 << 16 | ADDRESSES[n][1] for n in (side, 1 - side))
        self.network = _native.Network(Settings(), live=True)
        relay.callback(self.network.close)
        self.network.add_node(1, 1)
        relay.on(side, self.network.open_trunks, own, 1, Key.read(key).native, True)
        self.network.add_trunk(CABLE, 0, 0, Link(0, 0, 0, 0), far)
        self._arrived = []

    def is_up(self):
        return self.network.port(0, 0)["up"]

    def count(self, name):
        return self.network.key_counters(0, 0)[name]

    def arrived(self):
        self._arrived += [e[3][-32:] for e in self.network.take_events() if e[0] == "management"]
        return self._arrived


def send_over(near, far, count):
    wait_until(lambda: near.is_up() and far.is_up())
    messages = [TEXT + bytes([number]) for number in range(count)]
    for message in messages:
        near.network.send(0, ONE_HOP + message)
    wait_until(lambda: len(far.arrived()) >= count)
    assert far.arrived() == messages


@pytest.mark.parametrize("keyed", [False, True])
def test_a_management_packet_shows_on_a_trunk_only_without_a_key(relay, key, keyed):
    send_over(*(TrunkEnd(relay, side, key if keyed else "") for side in (0, 1)), 1)
    assert relay.shows(TEXT) == (not keyed)
    if keyed:
        # Both ends may have begun an exchange.
        offers = {d[4:20]: (side, d[36:40]) for side, d in relay.seen if kind_of(d) == 1}
        grants = [d for _, d in relay.seen if kind_of(d) == GRANT]
        plain = []
        for packet in (Sealed(d, TRUNK_HEADER) for d in relay.sent_by(0) if kind_of(d) is None):
            assert packet.channel == CABLE
            grant = next(g for g in grants if packet.cip_id in (g[36:40], offers[g[4:20]][1]))
            plain.append(key.decrypt(packet, grant, offers[grant[4:20]][0] == 0))
        assert any(TEXT in each for each in plain)


def test_a_trunk_drops_and_counts_altered_and_replayed_datagrams(relay, key):
    near, far = (TrunkEnd(relay, side, key) for side in (0, 1))
    wait_until(lambda: near.is_up() and far.is_up())
    before, numbers, meddled = far.count("auth_failures"), itertools.count(), []

    def meddle(side, datagram):
        if side == 1 or len(meddled) == 60:
            return [datagram]
        meddled.append(datagram)
        altered = bytearray(datagram)
        altered[next(numbers) % len(altered)] ^= 0x20
        return [altered, datagram, datagram]

    relay.change = meddle
    send_over(near, far, 60)
    wait_until(lambda: far.count("replays") >= 60)
    assert far.count("auth_failures") - before == 60
    assert len(far.arrived()) == 60


def test_a_trunk_stays_down_between_keys_that_differ(relay, mismatch):
    ends = [TrunkEnd(relay, side, mismatch[side]) for side in (0, 1)]
    wait_until(lambda: all(end.count("key_mismatches") >= 3 for end in ends))
    assert not any(end.is_up() or end.count("key_exchanges") for end in ends)


def test_a_trunk_does_not_answer_a_short_datagram_with_a_refusal(relay, key):
    keyed, _ = TrunkEnd(relay, 0, key), TrunkEnd(relay, 1, "")
    wait_until(lambda: keyed.count("auth_failures") >= 3)
    assert min(map(len, relay.sent_by(1))) < 24
    assert set(map(kind_of, relay.sent_by(0))) == {REQUEST}


@pytest.mark.parametrize("trusted", [False, "0", "no"])
def test_a_part_beyond_loopback_takes_a_key_or_trust(tmp_path, monkeypatch, trusted):
    monkeypatch.setenv("SOFTUB_TRUSTED", "1")
    (file := tmp_path / "fabric.toml").write_text(TWO_PARTS)
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with Process() as apart:
        apart.call(namespaces.unshare, namespaces.NETWORK)
        with pytest.raises(softub.InvalidSetting, match="beyond loopback"):
            apart.call(softub.fabric.start, file, part="a", etcd="127.0.0.1:1", trusted=trusted)


def test_a_trunk_comes_back_when_one_end_restarts(relay, key):
    near, far = (TrunkEnd(relay, side, key) for side in (0, 1))
    send_over(near, far, 1)
    downs = near.network.counters(0)[0]["link_downs"]
    far.network.close()
    far = TrunkEnd(relay, 1, key)
    wait_until(lambda: near.network.counters(0)[0]["link_downs"] > downs)
    send_over(near, far, 2)


def test_a_device_needs_the_fabrics_key_to_attach(key, other_key):
    with softub.fabric.start("clos:hosts=2,leaves=1,spines=1", key=key) as fabric:
        segment = fabric.open("host0").alloc(8)
        for wrong, cause in ((other_key, "another fabric key"), ("", "this end has none")):
            with pytest.raises(softub.KeyMismatch, match=f"on the fabric .*{cause}"):
                softub.open(fabric=fabric.name, node="host1", key=wrong)
        assert len(fabric.describe()["endpoints"]) == 1
        with softub.open(fabric=fabric.name, node="host1", key=key) as user:
            user.import_segment(segment.grant()).write(b"in")
        assert segment.buffer[:2] == b"in"


class Site:
    def __init__(self, part, url, key):
        topology = parse(TWO_PARTS)
        self.fabric = softub.fabric.start(topology, part=part, etcd=url, key=key, trusted=not key)
        self._node = f"host{'ab'.index(part)}"

    def lend(self):
        self.device = self.fabric.open(self._node, name="secretive")
        self.segment = self.device.alloc(1 << 20)
        self.fabric.publish(self.device, "weights", ticket := self.segment.grant())
        return ticket.token_value

    def write_by_every_transport(self):
        device = self.fabric.open(self._node)
        remote = device.import_segment(self.fabric.fetch(device, "weights"))
        remote.write(pattern(1 << 20))
        for number, transport in enumerate(("rtp", "ctp", "bypass")):
            jetty = device.create_jetty(mode="roi", transport=transport)
            jetty.post_write(remote, transport.encode().ljust(64, b"~"), 64 * number)
            assert jetty.wait(timeout=MAX_WAIT)[0].ok
        return self.fabric.counters("leaf1")["ports"]

    def held(self):
        return bytes(self.segment.buffer[:192]), zlib.crc32(self.segment.buffer[192:])

    def close(self):
        self.fabric.close()


class Tap:
    """Keeps every frame of its own host's link."""

    def __init__(self):
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
        # Room for the whole run, since a frame that is dropped here would look like a hidden one.
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 20)
        self._socket.bind(("eth0", 0))
        self._frames = []
        threading.Thread(target=self._keep, daemon=True).start()

    def _keep(self):
        while True:
            self._frames.append(self._socket.recv(1 << 17))

    def shows(self, texts):
        udp = [frame for frame in list(self._frames) if frame[23] == socket.IPPROTO_UDP]
        return [any(text in frame[42:] for frame in udp) for text in texts]


@pytest.mark.slow
@pytest.mark.parametrize("keyed", [False, True])
def test_across_hosts_nothing_shows_on_the_network_or_in_etcd(tmp_path, key, keyed):
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with ExitStack() as stack:
        hub, *hosts = stack.enter_context(namespaces.bridged_hosts(2))
        etcd = stack.enter_context(Etcd(tmp_path, hub))
        on_hub, on_a, on_b, beside_b = (
            host.adopt(stack.enter_context(Process())) for host in (hub, *hosts, hosts[1])
        )
        tap, sites = beside_b.make(Tap), []
        for process, part in ((on_a, "a"), (on_b, "b")):
            sites.append(process.make(Site, part, etcd.url, str(key) if keyed else ""))
            stack.callback(sites[-1].close)
        token = sites[0].lend().to_bytes(4)
        ports = sites[1].write_by_every_transport()

        texts = [transport.ljust(64, b"~") for transport in (b"rtp", b"ctp", b"bypass")]
        assert sites[0].held() == (b"".join(texts), zlib.crc32(pattern(1 << 20)[192:]))
        (trunk,) = (port for port in ports if "key_exchanges" in port)
        assert (trunk["to"], trunk["key_exchanges"] > 0) == ("spine0", keyed)
        if not keyed:
            wait_until(lambda: all(tap.shows([*texts, token])))
        assert any(tap.shows(texts)) == (not keyed)
        values = on_hub.call(stored_in, etcd.url).values()
        assert any(b"secretive" in value for value in values) == (not keyed)


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path) as etcd:
        yield etcd


@pytest.fixture
def topology():
    ports = iter(free_ports(2))
    return parse(re.sub(r"192.0.2.\d:4800", lambda _: f"127.0.0.1:{next(ports)}", TWO_PARTS))


@pytest.mark.slow
def test_a_part_with_another_key_is_refused(etcd, topology, mismatch):
    theirs, ours, cause = mismatch

    def start(part, key):
        return softub.fabric.start(topology, name=f"pod@{part}", part=part, etcd=etcd.url, key=key)

    with start("a", theirs) as first:
        with pytest.raises(softub.KeyMismatch, match=f"fabric pod in etcd.*{cause}"):
            start("b", ours)
        first.open("host0")
    # The state that it has left is no more open than it was.
    with pytest.raises(softub.KeyMismatch, match=cause):
        start("b", ours)


@pytest.mark.slow
def test_a_message_that_is_forged_or_put_back_is_not_delivered(etcd, topology, key):
    from softub.fabric._live._mailbox import Mailbox
    from softub.fabric._live._plan import Plan

    plan = Plan(topology=topology, name="pod", starter=1, store=etcd.url)
    a, b = (Mailbox(plan, part, Key.read(key)) for part in "ab")
    outsider = Mailbox(plan, "a", Key())
    b.join()
    a.send("b", b.address, {"n": 1})
    ((place, sealed),) = (each for each in stored_in(etcd.url).items() if "/mail/" in each[0])
    outsider.send("b", b.address, {"n": "forged"})
    altered = sealed[:16] + base64.b64encode(base64.b64decode(sealed[16:])[:-1] + b"?!")
    for suffix, value in (("again", sealed), ("altered", altered)):
        call(etcd.url, "kv/put", key=encoded(place + suffix), value=encoded(value.decode()))
    a.send("b", b.address, {"n": 2})

    delivered = []

    def deliver(message):
        delivered.append(message["n"])
        if message["n"] == 2:
            raise StopIteration

    with pytest.raises(StopIteration):
        b.listen(deliver)
    assert delivered == [1, 2]


@pytest.mark.slow
def test_a_part_forgets_old_senders_only_with_their_mailbox(etcd, topology, key, monkeypatch):
    from softub.fabric._live import _mailbox
    from softub.fabric._live._plan import Plan

    monkeypatch.setattr(_mailbox, "MAX_SENDERS", 2)
    plan = Plan(topology=topology, name="pod", starter=1, store=etcd.url)
    mailbox = _mailbox.Mailbox(plan, "b", Key.read(key))
    mailbox.join()
    messages = [{"to": mailbox.address, "serial": [run, 0]} for run in "xyz"]
    assert all(map(mailbox._is_new, messages))
    mailbox.renew()
    assert not mailbox._delivered
    assert not any(map(mailbox._is_new, messages))
