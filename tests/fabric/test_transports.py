"""CTP, TP bypass and UNO on lossless links."""

import pytest
from support.managed import CLOS, assert_bytes_move
from support.traffic import pattern

import softub.sim


@pytest.fixture
def fabric():
    with softub.sim.start(CLOS, trace=True) as fabric:
        yield fabric


def lend(fabric, **home):
    user, home = fabric.open("host0"), fabric.open("host3", **home)
    segment = home.alloc(1 << 20)
    return user, segment, user.import_segment(segment.grant())


@pytest.mark.parametrize("transport", ["ctp", "bypass"])
@pytest.mark.parametrize("mode", ["roi", "rol"])
def test_jetties_share_a_peer_without_acks(fabric, transport, mode):
    user, segment, remote = lend(fabric)
    jetties = [user.create_jetty(mode=mode, transport=transport) for _ in range(3)]
    size = 5 * 4096 + 3 * 64
    data = [pattern(size, n) for n in range(3)]
    outs = [bytearray(size) for _ in jetties]
    fabric.sleep(1e-3)
    before = user.counters()
    for n, jetty in enumerate(jetties):
        jetty.post_write(remote, data[n], n * size)
        jetty.post_read(remote, outs[n], n * size)
    assert all(done.ok for jetty in jetties for done in jetty.wait(2))
    assert outs == data
    assert segment.buffer[: 3 * size] == b"".join(data)
    # One answer for each request and nothing else, though CTP may put TAACKs together.
    sent, received = (
        user.counters()[name] - before[name] for name in ("packets_sent", "packets_received")
    )
    assert sent == {"ctp": 6, "bypass": 7}[transport] * 6
    assert received <= sent


def test_a_bypass_store_has_only_compact_headers(fabric):
    user, _, remote = lend(fabric)
    jetty = user.create_jetty(transport="bypass")
    fabric.sleep(1e-3)
    earlier = len(fabric.trace())
    jetty.post_write(remote, bytes(64))
    assert jetty.wait()[0].ok
    sizes = [size for _, node, _, size, _ in fabric.trace()[earlier:] if node.startswith("host")]
    # LPH, NTH16, BTAH, MAETAH, TVETAH, the line and a BCRC; then LPH, NTH16, ATAH and a BCRC.
    assert sizes == [4 + 8 + 4 + 12 + 4 + 64 + 4, 4 + 8 + 4 + 4]


def test_bypass_takes_byte_enables_but_no_messages(fabric):
    user, segment, remote = lend(fabric)
    inbox = user.import_jetty(segment._device.create_jetty().grant())
    jetty = user.create_jetty(transport="bypass")
    jetty.post_write(remote, b"x" * 128, 64, mask=0b101 | 1 << 127)
    jetty.post_write(remote, b"y" * 64, 8, mask=1)
    jetty.post_send(inbox, b"hello")
    jetty.post_write(remote, b"z" * 64, 192, mask=0b1001 << 9)
    masked, astride, message, one_line = jetty.wait(4)
    assert (masked.ok, one_line.ok) == (True, True)
    assert "must start at a multiple of 64" in str(astride.error)
    assert "only plain reads, plain and masked writes and atomics" in str(message.error)
    assert segment.buffer[:192] == bytes(64) + b"x\0x" + bytes(124) + b"x"
    assert segment.buffer[192:256] == bytes(9) + b"z\0\0z" + bytes(51)


def test_the_home_checks_a_bypass_token(fabric):
    user, segment, _ = lend(fabric)
    ticket = segment.grant()
    remote, jetty = user.import_segment(ticket), user.create_jetty(transport="bypass")
    segment.revoke(ticket)
    jetty.post_write(remote, b"x" * 64)
    assert isinstance(jetty.wait()[0].error, softub.AccessDenied)
    assert not any(segment.buffer[:64])


@pytest.mark.parametrize("transport", ["rtp", "ctp", "bypass"])
def test_an_access_list_stops_every_transport(fabric, transport):
    user, segment, remote = lend(fabric, name="home")
    fabric.allow("home", "nobody")
    jetty = user.create_jetty(transport=transport)
    jetty.post_write(remote, b"x" * 64)
    assert isinstance(jetty.wait()[0].error, softub.PeerLost)
    assert not any(segment.buffer[:64])
    assert fabric.counters("host3")["not_allowed"] > 0


@pytest.mark.parametrize("transport", ["rtp", "ctp", "bypass"])
def test_a_partition_stops_every_transport(fabric, transport):
    user, segment, remote = lend(fabric)
    # Moved behind the device's back, since an import could not have been made from there.
    network, home = fabric._backend.network, segment._device
    network.set_entity(3, int(home.address, 16) % 64, int(home.eid.replace(":", ""), 16), 99)
    jetty = user.create_jetty(transport=transport)
    jetty.post_write(remote, b"x" * 64)
    assert isinstance(jetty.wait()[0].error, softub.PeerLost)
    assert not any(segment.buffer[:64])
    assert fabric.counters("host3")["wrong_partition"] > 0


def test_uno_messages_travel_unanswered(fabric):
    user, home = fabric.open("host0"), fabric.open("host3")
    inbox, jetty = home.create_jetty(), user.create_jetty(mode="uno")
    target, out = user.import_jetty(inbox.grant()), bytearray(5)
    inbox.post_recv(out)
    fabric.sleep(1e-3)
    answers = home.counters()["packets_sent"]
    jetty.post_send(target, b"hello")
    assert inbox.wait()[0].ok
    fabric.sleep(1e-3)
    assert (out, home.counters()["packets_sent"]) == (b"hello", answers)


def test_entities_of_one_node_use_no_cable(fabric):
    user, home = fabric.open("host0"), fabric.open("host0")
    fabric.sleep(1e-3)
    sent = fabric.counters("host0")["bytes_sent"]
    assert_bytes_move(user, home, 1 << 20)
    assert_bytes_move(user, user, 1 << 20)
    assert fabric.counters("host0")["bytes_sent"] == sent


def test_a_transport_must_suit_its_mode_and_its_fabric(fabric):
    device = fabric.open("host0")
    with pytest.raises(ValueError, match="transport of mode 'rot' must be one of rtp, ctp"):
        device.create_jetty(mode="rot", transport="bypass")
    with pytest.raises(ValueError, match="service_level must be from 0 to 15"):
        device.create_jetty(service_level=16)
    with softub.open() as flat:
        with pytest.raises(ValueError, match="only a managed fabric"):
            flat.create_jetty(transport="ctp")
        for user, home in ((flat, device), (device, flat)):
            with pytest.raises(softub.PathUnavailable, match="is on a managed fabric"):
                user.import_segment(home.alloc(8).grant())
