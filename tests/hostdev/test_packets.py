"""What the mode puts on the wire, read by the specification's offsets, and who may send it."""

import zlib
from ipaddress import IPv6Address
from types import SimpleNamespace

import pytest
from support import managed
from support.models import Probe
from support.topologies import parse

import softub
import softub.sim
from softub._core import _native, _testing
from softub.hostdev import DeviceFailed, _layout, _wire, scan
from softub.hostdev._target import Target

WRITE, READ, MANAGEMENT, TAACK, READ_RESPONSE = 0x03, 0x06, 0x10, 0x11, 0x12
# After the LPH, NTH16, CTPH, UPIH16 and EIDH40, and a BTAH or ATAH.
EXTENSIONS = 4 + 8 + 1 + 2 + 5 + 8


def dissect(frame):
    def bits(at, offset, width):
        return int.from_bytes(frame[at : at + 8]) >> 64 - offset - width & (1 << width) - 1

    covered = frame[4:8] + b"\xff\xff\xff" + frame[11:-4]
    assert frame[-4:] == zlib.crc32(covered).to_bytes(4, "little")
    # CFG 6, not from the UBFM, CTP data, and then the short UPIH and EIDH.
    assert (bits(0, 12, 4), bits(4, 60, 4), bits(12, 0, 2), bits(12, 4, 4)) == (6, 0, 0, 2)
    return SimpleNamespace(
        source=(bits(4, 0, 16), bits(15, 0, 20)),
        destination=(bits(4, 16, 16), bits(15, 20, 20)),
        upi=bits(13, 1, 15),
        opcode=frame[20],
        tassn=bits(20, 16, 16),
        rest=frame[EXTENSIONS : len(frame) - 4 - bits(12, 2, 2)],
    )


def addresses(device):
    return int(device.address, 16), int(IPv6Address(device.eid)) & 0xF_FFFF


def memory_access(packet):
    """The address, TokenID and length of a MAETAH."""
    fields = packet.rest[:8], packet.rest[8:11], packet.rest[12:16]
    return tuple(int.from_bytes(field) for field in fields)


@pytest.fixture
def rig():
    fabric, backend = managed.start(managed.CLOS)
    with fabric:
        rig = SimpleNamespace(fabric=fabric, frames=[], lose=0)
        rig.host, rig.device = fabric.open("host0", name="cpu"), fabric.open("host3", name="card")
        rig.model = Probe().serve(rig.device)

        def tap(node, frame):
            rig.frames.append(frame)
            lost = rig.lose > 0 and node == rig.device_node
            rig.lose -= lost
            return not lost

        def packets():
            frames, rig.frames = rig.frames, []
            return [dissect(frame) for frame in frames]

        rig.device_node = [node.name for node in fabric._topology.nodes].index("host3")
        rig.packets = packets
        _testing.set_tap(backend.network, tap)
        yield rig
        _testing.set_tap(backend.network, None)


def test_everything_goes_over_ctp_with_16_bit_cnas_and_20_bit_eids(rig):
    there = addresses(rig.host), addresses(rig.device)
    back = there[::-1]
    upi = managed.endpoints(rig.fabric)["cpu"]["upi"]

    def exchange(*opcodes, way):
        request, response = packets = rig.packets()
        assert [(p.source, p.destination) for p in packets] == [way, way[::-1]]
        assert [(p.opcode, p.upi) for p in packets] == [(opcode, upi) for opcode in opcodes]
        assert request.tassn == response.tassn
        return packets

    card = scan(rig.host)[0].claim()
    assert {packet.opcode for packet in rig.packets()} == {MANAGEMENT}

    card.function.read_config(0x1_0029)
    request, response = exchange(MANAGEMENT, MANAGEMENT, way=there)
    # Sub-code 2 of code 2, with 16 bytes.
    assert request.rest.hex(" ", 4) == "24000010 000000f0 00010029 00000000 00000000"
    assert response.rest.hex(" ", 4) == "25000010 00000204 00000000 00000000 00000000"

    card.write(Probe.half, 0xBEEF)
    request, _ = exchange(WRITE, TAACK, way=there)
    assert (memory_access(request)[::2], request.rest[20:]) == ((0x0A, 2), b"\xef\xbe")

    card.read(Probe.half)
    _, response = exchange(READ, READ_RESPONSE, way=there)
    assert response.rest[4:] == b"\xef\xbe"

    token_id, interrupt_id = map(card.function.read_config, (0x1_002D, 0x1_0303))
    rig.packets()
    mapping = card.map(bytearray(5))
    rig.model.dma_write(mapping.address, b"hello")
    request, _ = exchange(WRITE, TAACK, way=back)
    assert (memory_access(request), request.rest[20:]) == ((mapping.address, token_id, 5), b"hello")

    rig.model.interrupt(3)
    request, _ = exchange(WRITE, TAACK, way=back)
    assert request.rest[20:] == interrupt_id.to_bytes(4, "little") + b"\3\0\0\0"


def test_a_claim_whose_answer_is_lost_is_repeated_and_resets_once(rig):
    (function,) = scan(rig.host)
    rig.lose = 2
    assert function.claim().read(Probe.counter) == 1
    assert (rig.lose, rig.model.resets) == (0, 1)


def test_an_access_whose_answer_is_lost_fails_and_is_not_repeated(rig):
    card = scan(rig.host)[0].claim()
    rig.lose = 1
    with pytest.raises(softub.PeerLost, match="read of counter"):
        card.read(Probe.counter)
    assert card.read(Probe.counter) == 2


def test_only_the_user_with_its_token_reaches_registers_and_cfg1(rig):
    card = scan(rig.host)[0].claim()
    other, eid = rig.fabric.open("host1"), rig.device._native.eid
    user = rig.model._Model__server._config.user
    for device, value in (other, user.token_value), (rig.host, user.token_value ^ 1):
        space = _wire.Space(device, eid, card._space._ticket.id, value)
        assert space.call(READ, bytearray(4), Probe.counter.offset).status == "rem_access_abort"
    with pytest.raises(softub.AccessDenied):
        Target(other, eid, None).write("write", 0x1_002F, 0)
    assert card.read(Probe.counter) == 1

    # An interrupt with another TokenValue.
    card._target.write("write", 0x1_F000, 1)
    with pytest.raises(DeviceFailed, match="AccessDenied: interrupt 0"):
        card.write(Probe.signal, 0)
    with pytest.raises(softub.Timeout):
        card.wait(timeout=0.01)


def test_partitions_hold(fabric, model):
    with fabric.open("host0", partition="other", timeout=0.2) as stranger:
        assert scan(stranger) == []
        before = fabric.counters("host1")["wrong_partition"]
        with pytest.raises(softub.PeerLost):
            Target(stranger, model.device._native.eid, None).read(0x0E)
        assert fabric.counters("host1")["wrong_partition"] > before


def test_access_lists_hold_in_both_directions(rig):
    fabric = rig.fabric
    fabric.allow("card", "cpu")
    card = scan(rig.host)[0].claim()
    assert scan(fabric.open("host1", name="guest")) == []

    # Answers pass a list. The model's own requests do not.
    fabric.allow("cpu", [])
    memory = bytearray(4)
    assert (card.read(Probe.counter), card.function.read_config(0x1_0029)) == (1, 0x0204)
    with pytest.raises(softub.PeerLost, match="access list admits this device"):
        rig.model.dma_write(card.map(memory).address, b"nope")
    assert memory == bytes(4)

    fabric.allow("card", "guest")
    for attempt in lambda: card.read(Probe.counter), lambda: card.pending:
        with pytest.raises(softub.PeerLost, match="access list admits this host"):
            attempt()
    assert rig.model.counter == 1
    assert min(fabric.counters(node)["not_allowed"] for node in ("host0", "host3")) > 0


def test_a_request_that_is_marked_as_a_response_is_not_carried_out(rig):
    rig.fabric.allow("card", [])
    pdu = Target(rig.host, rig.device._native.eid, None).claim_pdu(True)
    queue = rig.model._Model__server._mailbox.id
    mailbox = _native.Mailbox(rig.host._native, False, 0)
    mailbox.send(addresses(rig.device), _layout.header(0x52, status=0), queue, 0, pdu)
    rig.fabric.sleep(1e-3)
    assert rig.device.counters()["packets_received"] == 1
    assert rig.model.resets == 0


def test_eids_that_differ_only_beyond_20_bits_are_told_apart():
    topology = parse('shape = "star:hosts=3"\n[eids]\nnode_bits = 16\nentity_bits = 24')
    with softub.sim.start(topology) as fabric:
        host, *devices = (fabric.open(f"host{n}") for n in range(3))
        assert len({addresses(device)[1] for device in (host, *devices)}) == 1
        models = [Probe().serve(device) for device in devices]
        cards = [function.claim() for function in scan(host)]
        for value, card in enumerate(cards, 1):
            card.write(Probe.scratch, value)
            card.write(Probe.signal, value)
        assert [card.wait() for card in cards] == [model.scratch for model in models] == [1, 2]
