"""Each request takes effect once, whatever the wire does and whoever else is at work."""

import zlib

import pytest
from support.homes import Home, pattern
from support.processes import MAX_WAIT
from support.users import User

import softub

FAULTS = "loss=0.05,reorder=0.05,duplicate=0.05,corrupt=0.02"
INJECTED = ("faults_lost", "faults_reordered", "faults_duplicated", "faults_corrupted")


def count_together(home, users, times):
    for user in users:
        user.start("count", times)
    seen = [user.process.result() for user in users]
    assert all(values == sorted(values) for values in seen)
    assert sorted(value for values in seen for value in values) == list(range(len(users) * times))
    assert home.word() == len(users) * times


def test_four_processes_count_exactly_on_a_bad_wire(spawn, memory):
    home = spawn().make(Home, memory, faults=f"{FAULTS},seed=9")
    users = [spawn().make(User, home.grant(), faults=f"{FAULTS},seed={n}") for n in range(4)]

    count_together(home, users, 300)

    for end in (home, *users):
        counters = end.counters()
        assert all(counters[name] > 0 for name in INJECTED), counters
        assert counters["icrc_errors"] + counters["malformed"] > 0
        assert counters["retransmits"] > 0
    assert home.counters()["duplicates"] > 0


@pytest.mark.parametrize("paths", [["direct"] * 4, ["direct", "wire"] * 2], ids=["direct", "mixed"])
def test_four_processes_count_exactly(spawn, home, paths):
    count_together(home, [spawn().make(User, home.grant(), path=path) for path in paths], 3000)


def test_data_is_intact_on_a_bad_wire(spawn, memory):
    size = (2 << 20) + 1
    home = spawn().make(Home, memory, 4 * size, faults=f"{FAULTS},seed=9")
    users = [spawn().make(User, home.grant(), faults=f"{FAULTS},seed={n}") for n in range(4)]
    for n, user in enumerate(users):
        user.start("write_and_read_back", size, n * size, seed=n)

    for n, user in enumerate(users):
        assert user.process.result() == zlib.crc32(pattern(size, n))
        assert home.checksum(size, n * size) == zlib.crc32(pattern(size, n))
        assert all(user.counters()[name] > 0 for name in INJECTED)
    assert all(home.counters()[name] > 0 for name in ("icrc_errors", "duplicates", "out_of_order"))


def test_messages_arrive_once_and_in_order_on_a_bad_wire(spawn):
    home = spawn().make(Home, faults=f"{FAULTS},seed=1")
    messages = [bytes(pattern(97 * n, n)) for n in range(200)]
    home.post_recvs(*map(len, messages))
    with softub.open(faults=f"{FAULTS},delay=100us,jitter=1ms", timeout=MAX_WAIT) as device:
        inbox, jetty = device.import_jetty(home.jetty_ticket()), device.create_jetty()
        for n, message in enumerate(messages):
            jetty.post_send(inbox, message, immediate=n)
        assert all(done.ok for done in jetty.wait(200, MAX_WAIT))
        assert all(device.counters()[name] > 0 for name in (*INJECTED, "faults_delayed"))
    assert home.received(200) == [(message, n) for n, message in enumerate(messages)]


def test_total_loss_is_a_lost_peer(spawn):
    home = spawn().make(Home)
    with (
        softub.open(faults="loss=1", timeout=0.2) as device,
        pytest.raises(softub.PeerLost, match=r"did not answer for 0\.2 s"),
    ):
        device.import_segment(home.grant())
    assert home.counters()["packets_received"] == 0
