"""Captures of devices on the flat fabric."""

import fcntl
import os
import resource
import signal
import stat
import time

import pytest
from support.captures import INBOUND, OUTBOUND, Pcapng
from support.processes import wait_until

import softub
from softub._capture._file import capture_totals

PAYLOAD = b"the quick brown fox, in a packet"


def write(ticket, data=PAYLOAD, times=1, **settings):
    with softub.open(**settings) as device:
        remote = device.import_segment(ticket)
        for _ in range(times):
            remote.write(data)
        return device.address


@pytest.fixture
def ticket():
    with softub.open() as home:
        yield home.alloc(1 << 20).grant()


def test_what_one_end_sends_the_other_receives(file):
    with softub.open(capture=file) as home, softub.open(capture=file) as user:
        before = time.time_ns()
        user.import_segment(home.alloc(1 << 16).grant()).write(os.urandom(1 << 16))
        after = time.time_ns()
    found = Pcapng(file)
    assert found.interfaces == [home.address, user.address]
    sent, received = found.on(user.address, OUTBOUND), found.on(home.address, INBOUND)
    assert sum(packet.size for packet in received) > 1 << 16
    assert [p.bytes for p in sent[:9]] == [p.bytes for p in received[:9]]
    assert before < sent[0].nanoseconds < received[0].nanoseconds < after
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


@pytest.mark.parametrize("end", ["home", "user"])
def test_either_end_brings_the_traffic_onto_the_wire(file, end):
    with (
        softub.open(capture=file if end == "home" else None) as home,
        softub.open(capture=file if end == "user" else None) as user,
    ):
        remote = user.import_segment(home.alloc(64).grant())
        remote.write(PAYLOAD)
        assert remote.path == "wire"
    assert PAYLOAD in file.read_bytes()


@pytest.mark.parametrize("keyed", [False, True])
def test_a_key_keeps_payload_and_token_value_off_the_wire(file, key, keyed):
    settings = {"capture": file, "key": key if keyed else ""}
    with softub.open(**settings) as home, softub.open(**settings) as user:
        ticket = home.alloc(64).grant()
        remote = user.import_segment(ticket)
        remote.write(PAYLOAD)
        assert remote.read(len(PAYLOAD)) == PAYLOAD
    packets = Pcapng(file).packets
    assert len(packets) >= 12
    assert all(len(packet.bytes) == packet.size for packet in packets)
    for secret in (PAYLOAD[:8], ticket.token_value.to_bytes(4)):
        assert (secret in file.read_bytes()) != keyed


def test_several_processes_share_one_file(file, ticket, spawn):
    processes = [spawn() for _ in range(3)]
    for number, process in enumerate(processes):
        process.start(write, ticket, PAYLOAD + bytes([number]), 200, capture=file)
    addresses = [process.result() for process in processes]
    found = Pcapng(file)
    assert sorted(found.interfaces) == sorted(addresses)
    for number, address in enumerate(addresses):
        writes = {p.bytes for p in found.on(address, OUTBOUND) if PAYLOAD in p.bytes}
        assert len(writes) >= 200
        assert all(PAYLOAD + bytes([number]) in each for each in writes)
    assert capture_totals(file)["packets"] == len(found.packets)


def test_the_limits_are_the_whole_files(file, ticket):
    for _ in range(2):
        write(ticket, bytes(500), times=6, capture=file, capture_limits="Count = 20, snaplen=60")
    packets = Pcapng(file).packets
    assert (len(packets), capture_totals(file)["full"], capture_totals(file)["dropped"]) == (
        20,
        True,
        0,
    )
    assert all(len(packet.bytes) == min(packet.size, 60) for packet in packets)
    assert max(packet.size for packet in packets) > 500


def test_a_file_stops_at_its_size(file, ticket):
    write(ticket, bytes(1 << 20), capture=file, capture_limits="size=100KiB")
    assert (100 << 10) - 8400 < file.stat().st_size <= 100 << 10
    assert capture_totals(file)["packets"] == len(Pcapng(file).packets)


def test_a_stalled_file_costs_packets_and_not_time(file, ticket):
    with softub.open(capture=file) as device, file.open("rb") as lock:
        remote = device.import_segment(ticket)
        fcntl.flock(lock, fcntl.LOCK_EX)
        for _ in range(70):
            remote.write(bytes(1 << 20))
    found, counted = Pcapng(file), capture_totals(file)
    assert counted["dropped"] == found.dropped[device.address] > 0
    assert counted["dropped"] + len(found.packets) > 70 * 128


def write_to_a_small_disk(ticket, file):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with softub.open(capture=file) as device:
        remote = device.import_segment(ticket)
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        remote.write(bytes(1 << 20))


def test_a_full_disk_leaves_a_whole_file_and_a_count(file, ticket, spawn):
    spawn().call(write_to_a_small_disk, ticket, file)
    found = Pcapng(file)
    assert capture_totals(file)["dropped"] >= 128 - len(found.packets) > 100


def test_a_killed_process_leaves_what_it_had_written(file, ticket, spawn):
    process = spawn()
    process.start(write, ticket, times=10**9, capture=file)
    wait_until(lambda: file.exists() and file.stat().st_size > 20_000)
    os.kill(process.pid, signal.SIGKILL)
    assert capture_totals(file)["packets"] == len(Pcapng(file).packets) > 50


def test_the_next_writer_removes_half_a_block(file, ticket):
    first = write(ticket, capture=file)
    with file.open("ab") as out:
        out.write(b"\6\0\0\0\0\1\0\0" + bytes(99))
    second = write(ticket, capture=file)
    assert Pcapng(file).interfaces == [first, second]


def test_a_file_that_others_could_read_becomes_private(file, ticket):
    file.touch()
    file.chmod(0o644)
    write(ticket, capture=file)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_a_file_that_is_no_capture_is_left_alone(file):
    file.write_text("my thesis\n" * 100)
    mode = file.stat().st_mode
    with pytest.raises(softub.InvalidSetting, match="cannot add a capture to"):
        softub.open(capture=file)
    assert (file.read_text(), file.stat().st_mode) == ("my thesis\n" * 100, mode)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": "direct"}, "cannot be had with the direct path"),
        ({"fabric": "any", "node": "host0"}, "softub capture --fabric"),
        ({"capture_limits": "snaplen=0"}, "snaplen must be from 1 to 65535"),
        ({"capture_limits": "count=many"}, "count must be a whole number"),
        ({"capture_limits": "size=12"}, "at least 4KiB"),
        ({"capture_limits": "age=1"}, "use snaplen, count or size"),
    ],
)
def test_refused_settings(file, settings, message):
    with pytest.raises(softub.InvalidSetting, match=message):
        softub.open(capture=file, **settings)
    assert not file.exists()


def test_refused_places(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in {"no/folder": "No such file", "": "directory", "pipe": "regular"}.items():
        with pytest.raises(softub.InvalidSetting, match=f"cannot capture to .*{cause}"):
            softub.open(capture=tmp_path / name)
