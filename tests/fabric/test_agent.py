"""An agent on a real network, spoken to as a UBFM would."""

import random

import pytest

from softub._management import _images, _tlvs
from softub._management import _messages as msg
from softub._management import _registers as reg
from softub._management._images import Block
from softub._management._messages import Command, Kind, Pdu, Vendor
from softub._management._packets import Config, Scan, Status, encode
from softub._topology._loading._load import load_topology
from softub._topology._model import guid_of
from softub._topology._tables import Table, Ways
from softub.fabric._node._agent import REPORT_TRIES
from softub.sim._backend import VirtualBackend

HOSTS = 34
STAR = load_topology(f"star:hosts={HOSTS}")
GUID = guid_of(STAR, HOSTS)
TABLE = Table({}, {0x40: Ways((0,), (), (1,)), 0x80: Ways((1, 33))}, None, {})


@pytest.fixture
def backend():
    backend = VirtualBackend(STAR)
    assert backend.await_links(10**12) == []
    return backend


@pytest.fixture
def agent(backend):
    return backend.part.agents[HOSTS]


def scan(agent, *fields, **more):
    return agent.receive(Scan(*fields, **{"guid": GUID, "back": ()} | more))


def status(agent, pdu, **fields):
    return agent.receive(Config(*pdu, **fields)).status


def read(agent, address, entity=0):
    response = agent.receive(Config(*msg.read(address, entity)))
    assert response.status == Status.SUCCESS
    return msg.ACCESS_RESPONSE.unpack(response.body)[0]


def read_wide(agent, address, entity=0):
    return int.from_bytes(b"".join(read(agent, address + n, entity).to_bytes(4) for n in range(4)))


def stage(agent, block, content):
    for pdu in msg.write_words(block.image, _images.image_of(content)):
        assert status(agent, pdu) == Status.SUCCESS
    return msg.write(block.commit, _images.checksum(content))


def route_entry(agent, cna):
    address = reg.ROUTE_ENTRIES + (cna + 1) * 2
    return read(agent, address), read(agent, address + 1)


def test_a_topology_query_comes_in_slices(agent):
    slices = [_tlvs.decode(scan(agent, Command.TOPOLOGY, msg.QUERY, n).body) for n in (0, 1)]
    assert [(s.total, s.port_count, len(s.ports)) for s in slices] == [(2, 34, 28), (2, 34, 6)]
    assert [*slices[0].ports, *slices[1].ports] == [
        _tlvs.Port(n, True, guid_of(STAR, n), 0, "Link_Active", "DLL_Normal") for n in range(HOSTS)
    ]
    assert scan(agent, Command.TOPOLOGY, msg.QUERY, 2).status == Status.BAD_PARAMETER


def test_a_cna_is_set_and_read_back(agent):
    def get():
        return scan(agent, Command.GET_CNA, msg.PRIMARY, body=bytes(4)).body

    def put(cna, **more):
        body = msg.SET_CNA.pack(0, cna)
        return scan(agent, Command.SET_CNA, msg.PRIMARY, body=body, **more).status

    assert get() == bytes(4)
    assert put(0x140) == Status.SUCCESS
    assert put(0x141) == Status.BAD_PARAMETER
    assert put(0x180, guid=GUID + 1) == Status.NO_SUCH_TARGET
    assert put(0x180, management=False) == put(0x180, upi=1) == Status.NOT_AUTHORISED
    assert get() == bytes.fromhex("00000140")
    assert read(agent, reg.CNA) == 0x140


def test_registers_describe_the_node_and_follow_its_ports(backend, agent):
    assert read(agent, reg.COUNTS) == 64 << 16 | HOSTS
    assert read_wide(agent, reg.GUID) == GUID
    port = reg.PORTS + 3 * reg.PORT_STRIDE
    assert read(agent, port + reg.PORT_INDEX) == 3
    assert read_wide(agent, port + reg.NEIGHBOUR_GUID) == guid_of(STAR, 3)
    backend.set_link(3, HOSTS, False)
    backend.await_links(10**12)
    assert read_wide(agent, port + reg.NEIGHBOUR_GUID) == 0


@pytest.mark.parametrize("address", [0x99, reg.GUID, reg.PORTS + HOSTS * reg.PORT_STRIDE + 9])
def test_undefined_and_fixed_locations_ignore_writes(agent, address):
    before = read(agent, address)
    assert status(agent, msg.write(address, 0x1234)) == Status.SUCCESS
    assert read(agent, address) == before != 0x1234


def test_byte_enables_choose_what_is_written(agent):
    status(agent, msg.write(reg.EID, 0x11223344))
    status(agent, Pdu(Kind.WRITE, msg.ACCESS.pack(0, 0b0101 << 4, reg.EID, 0xAABBCCDD)))
    assert read(agent, reg.EID) == 0x11BB33DD


@pytest.mark.parametrize("sender", [{"management": False}, {"upi": 5}])
def test_only_the_ubfm_writes(backend, agent, sender):
    entity = backend.part.reserve(HOSTS)
    for pdu in (
        msg.write(reg.UBFM_CNA, 0x40),
        *msg.write_words(reg.UBFM_CNA, (0x40).to_bytes(4)),
        msg.register(entity, 1, 5, GUID, 0),
        msg.vendor(Vendor.FETCH_TICKET, entity),
    ):
        assert status(agent, pdu, **sender) == Status.NOT_AUTHORISED
    assert read(agent, reg.UBFM_CNA) == read(agent, reg.ENTITIES + 1) == 0


def test_an_entity_is_registered_read_by_its_partition_and_deregistered(backend):
    agent = backend.part.agents[0]
    assert status(agent, msg.register(1, 0xABC, 5, 0, 0)) == Status.NO_SUCH_OBJECT
    assert backend.part.reserve(0) == 1
    assert status(agent, msg.register(1, 0xABC, 0x7FFF, 0, 0)) == Status.BAD_PARAMETER
    assert status(agent, msg.register(1, 0xABC, 5, 0, 0)) == Status.SUCCESS
    assert (read_wide(agent, reg.EID, 1), read(agent, reg.ENTITIES + 1)) == (0xABC, 0b10)
    assert status(agent, msg.read(reg.UPI, 1), management=False, upi=5) == Status.SUCCESS
    assert status(agent, msg.read(reg.UPI, 1), management=False, upi=6) == Status.NOT_AUTHORISED
    assert status(agent, msg.deregister(0xABC)) == Status.SUCCESS
    assert status(agent, msg.deregister(0xABC)) == Status.NO_SUCH_OBJECT
    assert read_wide(agent, reg.EID, 1) == 0


def test_a_table_changes_only_at_its_commit(agent):
    commit = stage(agent, Block.ROUTES, _images.encode_routes(TABLE))
    assert status(agent, msg.write(Block.ROUTES.commit, 1)) == Status.EXECUTION_FAILED
    assert route_entry(agent, 0x80) == (0, 0)
    # The second is what the UBFM sends when the answer to the first is lost.
    assert status(agent, commit) == status(agent, commit) == Status.SUCCESS
    assert route_entry(agent, 0x80) == route_entry(agent, 0x85) == (0b10, 0b10)


@pytest.mark.parametrize("block", Block)
def test_a_senseless_table_is_refused(agent, block):
    assert status(agent, stage(agent, block, b"nonsense!")) == Status.BAD_PARAMETER
    assert read(agent, block.commit) == _images.checksum(b"")


def test_the_specified_route_registers_steer_packets(backend, agent):
    def arrivals():
        backend.network.send(HOSTS, encode(Config(*msg.read(0), destination=0x40)))
        backend.sleep(10**7)
        return backend.counters(0)["packets_received"]

    assert arrivals() == 0
    assert status(agent, msg.write(reg.ROUTE_ENTRIES + (0x40 + 1) * 2, 0b1)) == Status.SUCCESS
    assert arrivals() == 1
    assert status(agent, msg.write(reg.ROUTE_ENTRIES + 1, 0b100)) == Status.BAD_PARAMETER


def test_a_link_event_is_reported_until_it_is_answered_or_given_up(agent):
    scan(agent, Command.TOPOLOGY, msg.QUERY)
    agent.link_changed(2, up=False)
    assert (agent.deadline, agent.reports(0)) == (None, [])

    status(agent, msg.write(reg.UBFM_CNA, 0x40))
    sent = []
    while agent.deadline is not None:
        sent += agent.reports(agent.deadline)
    assert sent == [sent[0]] * REPORT_TRIES
    assert (sent[0].kind, sent[0].destination, sent[0].body[-1]) == (Kind.LINK_DOWN, 0x40, 2)

    status(agent, msg.write(reg.UBFM_CNA, 0x80))
    (again,) = agent.reports(0)
    assert again.destination == 0x80
    agent.receive(again.answer(Status.SUCCESS, again.body))
    assert agent.deadline is None


@pytest.mark.parametrize(
    ("pdu", "expected"),
    [
        ((0x22, bytes(16)), Status.BAD_CODE),
        ((Kind.READ, bytes(12)), Status.BAD_LENGTH),
        ((Kind.REGISTER, bytes(88)), Status.BAD_LENGTH),
        ((Kind.VENDOR, b"\x01"), Status.BAD_LENGTH),
        (msg.vendor(99), Status.BAD_CODE),
        (msg.read(0, entity=64), Status.NO_SUCH_TARGET),
        (msg.vendor(Vendor.FETCH_TICKET, 1), Status.NO_SUCH_OBJECT),
        (
            msg.write_words(Block.ACCESS.image + _images.MAX_IMAGE // 4 - 1, bytes(8))[0],
            Status.OUT_OF_RESOURCES,
        ),
    ],
)
def test_a_wrong_request_gets_its_status(agent, pdu, expected):
    assert status(agent, pdu) == expected


def test_random_requests_are_answered_and_garbled_packets_dropped(backend, agent):
    generator = random.Random(2)
    for _ in range(1000):
        kind = generator.choice([*Kind, 0x7F])
        body = generator.randbytes(generator.choice([0, 4, 8, 16, 20, 92]))
        assert scan(agent, generator.choice([*Command]), 1, kind, body=body).is_response
    packet = encode(Scan(Command.TOPOLOGY, msg.QUERY, back=()))
    backend.network.send(HOSTS, packet[:-1] + bytes([packet[-1] ^ 1]))
    backend.sleep(10**7)
    assert backend.part.garbled == 1
