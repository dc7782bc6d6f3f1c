"""Real tshark on real traffic, against what the program did."""

import os
import signal
import subprocess
import sys
import time
from ipaddress import IPv6Address

import numpy as np
import pytest
from support.captures import RAW_IP, Pcapng, decode, needs_tshark, tshark, write_pcap
from support.keys import Sealed, kind_of
from support.processes import MAX_WAIT

import softub
import softub.fabric
import softub.sim
from softub.hostdev import Model, Register, scan

pytestmark = needs_tshark

TOPOLOGY = "clos:hosts=4,leaves=2,spines=1"
SENT = "frame.packet_flags_direction == 2"
WRONG = "ub.malformed || ub.cut || ub.bad_icrc || _ws.malformed || !ub"
GOOD = 1


def exercise(user, home):
    """Do one of everything, and return the fields that some packet must have for each."""
    ticket, inbox = home.alloc(1 << 16).grant(), home.create_jetty()
    for _ in range(3):
        inbox.post_recv(bytearray(64))
    remote, far = user.import_segment(ticket), user.import_jetty(inbox.grant())
    jetty, wanted = user.create_jetty(), []

    def expect(opcode, offset=None, **fields):
        fields = {f"ub.{name.replace('__', '.')}": value for name, value in fields.items()}
        if offset is not None:
            fields["ub.maetah.address"] = ticket.address + offset
            fields |= {"ub.maetah.token_id": ticket.id, "ub.tvetah.token": ticket.token_value}
        wanted.append({"ub.ta.opcode": opcode, "ub.icrc.status": GOOD, **fields})

    remote.write(b"hello, wire", 100)
    expect(0x03, 100, maetah__length=11, payload=b"hello, wire")
    remote.read(5, 100)
    expect(0x06, 100, maetah__length=5)
    expect(0x12, payload=b"hello")
    remote.fetch_add(8, 41)
    expect(0x0B, 8, maetah__length=8)
    remote.compare_swap(8, 41, 7)
    expect(0x07, 8, payload=(7).to_bytes(8, "little") + (41).to_bytes(8, "little"))
    expect(0x13, payload=(41).to_bytes(8, "little"))
    remote.write_reduce(np.ones(2, np.float32), 256, "max")
    expect(0x03, 256, udetah__reduce=3, udetah__element=11, payload=np.ones(2, "f4").tobytes())
    jetty.post_send(far, b"a letter")
    expect(0x00, mtetah__jetty=inbox.id, payload=b"a letter")
    jetty.post_send(far, b"sealed", immediate=2**63 + 5)
    expect(0x01, immetah__data=2**63 + 5, payload=b"sealed")
    jetty.post_write(remote, b"abc", 300, immediate=(far, 77))
    expect(0x04, 300, immetah__data=77, immetah__length=3, mtetah__jetty=inbox.id)
    jetty.post_write(remote, b"def", 400, notify=(remote, 16, 88))
    expect(0x05, 400, ntfetah__address=ticket.address + 16, ntfetah__data=88)
    jetty.post_write(remote, b"ghi", 500, add=(remote, 24, 99))
    expect(0x19, 500, ntfetah__address=ticket.address + 24, ntfetah__data=99)
    jetty.post_write(remote, bytes(range(64)), 1024, mask=0x105)
    expect(0x14, 1024, beetah=(0x105).to_bytes(8), payload=bytes(range(64)))
    assert [done.ok for done in jetty.wait(6, MAX_WAIT)] == [True] * 6
    remote.uncached.write(b"a store", 2050)
    assert remote.uncached.read(7, 2050) == b"a store"
    return wanted


def flap(fabric):
    """Have a link trained, and a host discovered."""
    fabric.link_down("host1", "leaf0")
    fabric.settle()
    fabric.link_up("host1", "leaf0")


def assert_shows(file, wanted):
    rows = decode(file, [name for fields in wanted for name in fields], SENT)
    for fields in wanted:
        assert any(row.items() >= fields.items() for row in rows), fields
    assert decode(file, [], WRONG) == []
    return "\n".join(row["info"] for row in rows)


def test_the_flat_fabric(file):
    with softub.open(capture=file) as home, softub.open(capture=file) as user:
        wanted = exercise(user, home)
        segment = home.alloc(8)
        remote = user.import_segment(ticket := segment.grant())
        segment.revoke(ticket)
        with pytest.raises(softub.AccessDenied):
            remote.write(b"too late")
    wanted[0] |= {"frame.interface_name": user.address, "udp.dstport": int(home.address[10:])}
    wanted.append({"ub.setup.kind": 1, "ub.setup.mtu": 8192, "ub.setup.selective": 1})
    wanted[-1]["ub.eidh.dst"] = str(IPv6Address(home.eid))
    info = assert_shows(file, wanted)
    address = wanted[0]["ub.maetah.address"]
    for words in (f"Write Addr={address:#x} Len=11", "Reduce=max(float32)", "[remote abort]"):
        assert words in info
    assert "Channel set-up welcome" in info


@pytest.mark.parametrize("start", [softub.fabric.start, softub.sim.start])
def test_a_managed_fabric(file, start):
    options = {"name": f"capture-{os.getpid()}"} if start is softub.fabric.start else {}
    with start(TOPOLOGY, **options) as fabric, fabric.capture(file):
        flap(fabric)
        user, home = fabric.open("host0"), fabric.open("host3")
        wanted = exercise(user, home)
        wanted[0] |= {"ub.nth.src": user._native.cna, "ub.nth.dst": home._native.cna}
    wanted[0] |= {"frame.interface_name": "spine0:1", "ub.eidh.src": str(IPv6Address(user.eid))}
    wanted += [{"ub.lph.cfg": 9, "ub.ta.opcode": opcode} for opcode in (0x11, 0x12, 0x14)]
    line = wanted[0]["ub.maetah.address"] - 100 + 2048
    wanted += [{"ub.maetah.address": line, "ub.udetah.first": 2, "ub.udetah.count": 7}]
    wanted += [{"ub.block.kind": kind} for kind in (0x24, 0x30, 0xC8)]
    wanted += [{"ub.scan_pdu.command": 0, "ub.scan.step": 1, "ub.icrc.status": GOOD}]
    wanted += [{"ub.mgmtetah.code": 6, "ub.mgmtetah.response": 1, "ub.icrc.status": GOOD}]
    assert "Management register request" in assert_shows(file, wanted)


class Card(Model):
    vendor_id, device_id = 0x534F, 0x0CA9
    scratch = Register(0x08, 8)


def test_a_host_and_its_device(file):
    with softub.sim.start("star:hosts=2") as fabric, fabric.capture(file):
        Card().serve(fabric.open("host1"))
        host = fabric.open("host0")
        (function,) = scan(host, vendor_id=Card.vendor_id, device_id=Card.device_id)
        with function.claim() as card:
            card.write(Card.scratch, 0xC0FFEE)
    mmio = {"ub.ta.opcode": 0x03, "ub.payload": (0xC0FFEE).to_bytes(8, "little")}
    mmio |= {"ub.lph.cfg": 6, "ub.eidh.short_src": int(IPv6Address(host.eid)) & 0xFFFFF}
    assert "Management read response" in assert_shows(file, [mmio | {"ub.icrc.status": GOOD}])


def test_a_keyed_managed_fabric(file, key):
    name = f"capture-{os.getpid()}"
    with softub.fabric.start(TOPOLOGY, name=name, key=key) as fabric, fabric.capture(file):
        flap(fabric)
        first = exercise(fabric.open("host0"), fabric.open("host3"))[0]
    del first["ub.payload"]
    assert_shows(file, [first | {"ub.tvetah.token": 0, "ub.icrc.status": 2}, {"ub.scan.step": 1}])
    assert decode(file, [], "ub.payload && !ub.block || ub.tvetah.token != 0") == []


def test_a_keyed_flat_fabric(file, key):
    with softub.open(capture=file, key=key) as home, softub.open(key=key) as user:
        exercise(user, home)
    names = ["ub.ciph.id", "ub.ciph.nlp", "ub.ciph.epoch", "ub.ciph.sn"]
    rows = decode(file, [*names, "ub.exchange.kind", "ub.icrc.status"])
    for packet, row in zip(Pcapng(file).packets, rows, strict=True):
        if kind := kind_of(packet.bytes[28:]):
            assert (row["ub.exchange.kind"], row["ub.icrc.status"]) == (kind, GOOD)
        else:
            ciph = Sealed(packet.bytes[28:])
            numbers = [int.from_bytes(ciph.cip_id), ciph.nlp, ciph.epoch, ciph.sn]
            assert [row[name] for name in names] == numbers
    assert rows[0]["info"] == "Key exchange request"
    assert decode(file, [], f"{WRONG} || ub.ta") == []


def test_damage_on_the_wire_is_what_the_device_counts(file):
    with softub.open(capture=file) as home, softub.open(faults="corrupt=0.1,seed=1") as user:
        user.import_segment(home.alloc(1 << 20).grant()).write(bytes(1 << 20))
        counted = home.counters()["icrc_errors"]
    assert len(decode(file, [], "ub.icrc.status == 0")) >= counted > 3
    assert any("TPSACK" in row["info"] for row in decode(file, [], "ub.saetph"))


def test_a_scenario(file, tmp_path, monkeypatch):
    scenario = tmp_path / "incast.toml"
    scenario.write_text(
        f'version = 1\ntopology = "{TOPOLOGY}"\n[workload]\nkind = "incast"\nsize = "256KiB"\n'
        '[settings]\ncongestion = "caqm"\n'
    )
    monkeypatch.setenv("SOFTUB_CAPTURE", str(file))
    softub.sim.run(scenario)
    writes = f'{SENT} && frame.interface_name contains "host" && ub.ta.opcode == 3'
    rows = decode(file, ["ub.payload_length"], writes)
    assert sum(row["ub.payload_length"] for row in rows) == 3 * (256 << 10)
    assert decode(file, [], WRONG) == []
    assert decode(file, [], "ub.cetph") != []


def bulk_write(data, key):
    with softub.open(path="wire", key=key) as home, softub.open(key=key) as user:
        user.import_segment(home.alloc(len(data)).grant()).write(data)


@pytest.mark.parametrize("keyed", [False, True])
def test_a_capture_of_loopback_by_dumpcap(file, hosts, spawn, key, keyed):
    host, data = hosts[0], os.urandom(200_000)
    command = [*host.prefix, "dumpcap", "-q", "-i", "lo", "-f", "udp", "-w", "-"]
    with file.open("wb") as out, subprocess.Popen(command, stdout=out) as dumpcap:
        try:
            process, deadline = host.adopt(spawn()), time.monotonic() + MAX_WAIT
            # It is listening once it has written a packet, and has all that precede a later one.
            while file.stat().st_size < 2 * len(data):
                assert time.monotonic() < deadline
                process.call(bulk_write, data, key if keyed else "")
                time.sleep(0.3)
        finally:
            dumpcap.send_signal(signal.SIGINT)
    rows = decode(file, ["ub.payload", "ub.ciph.sn", "frame.len"], "udp && !icmp")
    runs = [row for row in rows if row["frame.len"] > 20_000]
    assert runs, "segmentation offload shows a run of packets as one"
    for row in runs:
        if keyed:
            first = row["ub.ciph.sn"][0]
            assert row["ub.ciph.sn"] == list(range(first, first + len(row["ub.ciph.sn"])))
        else:
            assert all(piece in data for piece in row["ub.payload"])
            assert sum(map(len, row["ub.payload"])) > 0.98 * row["frame.len"]
    assert decode(file, [], f"udp && !icmp && ({WRONG})") == []


def test_wireshark_finds_the_installed_dissector(file, tmp_path):
    with softub.open(capture=file) as home, softub.open() as user:
        user.import_segment(home.alloc(8).grant()).write(b"x")
    variables = os.environ | {"HOME": str(tmp_path)}
    assert "Write Addr" not in tshark(file, load=False)
    command = [sys.executable, "-m", "softub", "dissector", "--install"]
    subprocess.run(command, env=variables, check=True)
    assert "Write Addr" in tshark(file, load=False)


def test_decode_as_reads_a_foreign_capture_with_no_icrcs(file, tmp_path):
    with softub.open(capture=file) as home, softub.open() as user:
        user.import_segment(home.alloc(4096).grant()).write(bytes(4096))
    cut = [(p.bytes[:160], p.size) for p in Pcapng(file).packets if p.size > 4096]
    path = write_pcap(tmp_path / "snapped.pcap", RAW_IP, cut)
    assert "Write" not in tshark(path)
    assert "Len=4096" in tshark(path, "-d", f"udp.port=={home.address.partition(':')[2]},uboe")


def test_bit_errors_are_flagged_and_resent(file, tmp_path):
    topology = tmp_path / "noisy.toml"
    topology.write_text(
        'version = 1\n[[nodes]]\nname = "a"\nkind = "host"\n[[nodes]]\nname = "b"\nkind = "host"\n'
        '[[links]]\na = "a"\nb = "b"\nerror_rate = 1e-5\n'
    )
    with softub.sim.start(topology) as fabric, fabric.capture(file, "b"):
        user, home = fabric.open("a"), fabric.open("b")
        user.import_segment(home.alloc(1 << 17).grant()).write(bytes(1 << 17))
    rows = decode(file, ["ub.tp.psn", "frame.packet_flags_crc_error"], "ub.ta.opcode == 3")
    hit = {row["ub.tp.psn"] for row in rows if row["frame.packet_flags_crc_error"]}
    assert hit
    assert hit <= {row["ub.tp.psn"] for row in rows if not row["frame.packet_flags_crc_error"]}
    assert any(row["info"].startswith("Retry_Req") for row in decode(file, [], "ub.block"))
