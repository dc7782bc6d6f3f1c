"""Captures of a managed fabric's ports, live and in virtual time."""

import os
import signal
from contextlib import ExitStack, suppress

import pytest
from softub._core._testing import decode_packet
from support.captures import INBOUND, OUTBOUND, Pcapng
from support.processes import MAX_WAIT, wait_until

import softub
import softub.fabric
import softub.sim

TOPOLOGY = "clos:hosts=4,leaves=2,spines=1"
PAYLOAD = b"the quick brown fox, in a packet"


@pytest.fixture(scope="module")
def live():
    with softub.fabric.start(TOPOLOGY, name=f"capture-{os.getpid()}") as fabric:
        yield fabric


@pytest.fixture(params=["live", "virtual"])
def fabric(request):
    if request.param == "live":
        yield request.getfixturevalue("live")
    else:
        with softub.sim.start(TOPOLOGY) as fabric:
            yield fabric


def write(fabric, data=PAYLOAD, source="host0", destination="host3"):
    with fabric.open(source) as user, fabric.open(destination) as home:
        user.import_segment(home.alloc(len(data)).grant()).write(data)


def hops(found, data):
    return [(p.interface, p.flags) for p in found.packets if data in p.bytes]


def test_a_packet_is_seen_at_each_port_on_its_way(fabric, file):
    write(fabric, b"before it began")
    with fabric.capture(file) as capture:
        write(fabric)
        assert capture.running
    write(fabric, b"after it ended")
    found = Pcapng(file)
    way = hops(found, PAYLOAD)
    nodes = ["host0", "leaf0", "leaf0", "spine0", "spine0", "leaf1", "leaf1", "host3"]
    assert [name.partition(":")[0] for name, _ in way] == nodes
    assert [flags for _, flags in way] == [OUTBOUND, INBOUND] * 4
    assert {decode_packet(p.bytes)["payload"] for p in found.packets if PAYLOAD in p.bytes} == {
        PAYLOAD
    }
    assert hops(found, b"before it began") == hops(found, b"after it ended") == []
    assert not capture.running
    assert capture.counters() == {
        "interfaces": len(found.interfaces),
        "packets": len(found.packets),
        "dropped": 0,
        "bytes": file.stat().st_size,
        "full": False,
    }


def test_chosen_ports_in_two_files_at_once(fabric, file, tmp_path):
    other = tmp_path / "other.pcapng"
    with fabric.capture(file, ["spine*", "host3:0"]), fabric.capture(other, "host1"):
        write(fabric)
        write(fabric, b"at home", "host1", "host1")
    assert sorted(Pcapng(file).interfaces) == ["host3:0", "spine0:0", "spine0:1"]
    way = [("spine0:0", INBOUND), ("spine0:1", OUTBOUND), ("host3:0", INBOUND)]
    assert hops(Pcapng(file), PAYLOAD) == way
    assert hops(Pcapng(other), b"at home") == [("host1:local", OUTBOUND)]


def test_a_mistake_keeps_the_earlier_file(fabric, file):
    with fabric.capture(file, count=5):
        write(fabric)
    with pytest.raises(softub.InvalidSetting, match="no node or port 'leaf9'; the ports here are"):
        fabric.capture(file, "leaf9")
    with pytest.raises(softub.InvalidSetting, match="snaplen"):
        fabric.capture(file, snaplen=-1)
    assert len(Pcapng(file).packets) == 5
    file.write_text("my thesis")
    with pytest.raises(softub.InvalidSetting, match="other than a capture"):
        fabric.capture(file)
    assert file.read_text() == "my thesis"


def test_a_part_refuses_a_ninth_capture(live, tmp_path):
    with ExitStack() as stack:
        for number in range(8):
            stack.enter_context(live.capture(tmp_path / str(number)))
        with pytest.raises(softub.LimitReached, match="at most 8"):
            live.capture(tmp_path / "ninth")
    live.capture(tmp_path / "ninth").close()


class Owner:
    def __init__(self, name, file):
        self.capture = softub.fabric.connect(name).capture(file)


def test_a_capture_ends_with_its_owner(live, file, spawn):
    def leads_to_the_file(descriptor):
        with suppress(FileNotFoundError):
            return os.readlink(descriptor) == str(file)

    def is_open():
        with os.scandir(f"/proc/{part}/fd") as descriptors:
            return any(leads_to_the_file(each) for each in descriptors)

    part, process = live.describe()["pid"], spawn()
    process.make(Owner, live.name, file)
    write(live)
    assert is_open()
    os.kill(process.pid, signal.SIGKILL)
    wait_until(lambda: not is_open())
    assert len(hops(Pcapng(file), PAYLOAD)) >= 8


@pytest.mark.parametrize("keyed", [False, True])
def test_a_keyed_fabric_shows_headers_and_no_secret(file, key, keyed):
    name = f"capture-keyed-{os.getpid()}"
    with (
        softub.fabric.start(TOPOLOGY, name=name, key=key if keyed else "") as fabric,
        fabric.capture(file),
        fabric.open("host0", name="user") as user,
        fabric.open("host3", name="home") as home,
    ):
        ticket, flag, inbox = home.alloc(4096).grant(), home.alloc(8).grant(), home.create_jetty()
        address = inbox.grant()
        inbox.post_recv(bytearray(64))
        remote, jetty = user.import_segment(ticket), user.create_jetty()
        remote.write(PAYLOAD)
        assert remote.read(len(PAYLOAD)) == PAYLOAD
        jetty.post_write(remote, b"x", 99, notify=(user.import_segment(flag), 0, 0x1122334455))
        jetty.post_write(remote, b"x", 99, immediate=(user.import_jetty(address), 0x66778899AA))
        assert all(done.ok for done in jetty.wait(2, MAX_WAIT))
        remote.uncached.write(b"bypassed", 64)
        fabric.publish(home, "weights", ticket)
        fabric.fetch(user, "weights")

    content = file.read_bytes()
    secrets = [each.token_value.to_bytes(4) for each in (ticket, flag, address)]
    secrets += [PAYLOAD[:8], b"bypassed", bytes.fromhex("1122334455"), bytes.fromhex("66778899aa")]
    secrets.append(str(ticket)[9:40].encode())
    assert [secret in content for secret in secrets] == [not keyed] * len(secrets)
    with_address = [p for p in Pcapng(file).packets if ticket.address.to_bytes(8) in p.bytes]
    assert len(with_address) >= 16
    # The ICRC of headers with a blank in them would give the TokenValue away.
    assert all((len(packet.bytes) <= packet.size - 4) == keyed for packet in with_address)


def test_virtual_timestamps_are_the_traces_and_capture_changes_none(file):
    traces = []
    for captured in (False, True):
        with softub.sim.start(TOPOLOGY, trace=True) as fabric:
            begun = len(fabric.trace())
            if captured:
                fabric.capture(file)
            write(fabric, bytes(100_000))
            traces.append(fabric.trace()[begun:])
    assert traces[0] == traces[1]
    sent = [(p.interface, p.nanoseconds) for p in Pcapng(file).packets if p.flags == OUTBOUND]
    assert sent == [(f"{n}:{port}", round(t * 1e12) // 1000) for t, n, port, _, _ in traces[1]]


def test_a_scenario_has_headers_and_sizes(file, tmp_path, monkeypatch):
    scenario = tmp_path / "incast.toml"
    scenario.write_text(
        f'version = 1\ntopology = "{TOPOLOGY}"\n[workload]\nkind = "incast"\nsize = "64KiB"\n'
    )
    plain = softub.sim.run(scenario)
    monkeypatch.setenv("SOFTUB_CAPTURE", str(file))
    assert softub.sim.run(scenario).makespan_us == plain.makespan_us
    packets = Pcapng(file).packets
    assert sum(p.flags == OUTBOUND for p in packets) == plain.summary["packet_hops"]
    assert packets[-1].nanoseconds == pytest.approx(plain.makespan_us * 1000, abs=1)
    assert max(len(p.bytes) for p in packets) < 128 < 4096 < max(p.size for p in packets)
