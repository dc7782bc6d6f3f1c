"""Coherent windows beside each other, beside requests, and beside nodes that stop or die."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from support.homes import pattern
from support.processes import wait_until
from support.windows import MIB, PAGE, Mapper, as_array, assert_bus_error

import softub

paths = pytest.mark.parametrize("path", ["direct", "wire"])


def test_windows_on_every_path_and_the_homes_own_see_each_store(home, connect):
    windows = [connect(home.grant(), kind).map() for kind in ("shared", "paged", "paged")]
    windows.append(home.segment.map())
    assert all(window.coherent for window in windows)
    expected = bytearray(pattern(MIB))
    for n, writer in enumerate(windows * 2):
        writer.buffer[n : 3 * PAGE : 7] = expected[n : 3 * PAGE : 7] = bytes([n]) * len(
            range(n, 3 * PAGE, 7)
        )
        assert all(window.buffer[: 4 * PAGE] == expected[: 4 * PAGE] for window in windows)


def test_taking_turns_leaves_the_last_value_even_if_the_homes_buffer_had_one(home, connect):
    first, second = (connect(home.grant()).map() for _ in range(2))
    for buffer, value in [(first, 1), (second, 0.1), (first, 2), (home, 0.1), (first, 4)]:
        np.frombuffer(buffer.buffer, np.float32)[:] = value
        first.flush(), second.flush()
        assert (np.frombuffer(home.buffer, np.float32) == np.float32(value)).all()


@paths
@pytest.mark.parametrize("memory", ["alloc", "register"])
def test_requests_take_part(new_home, connect, path, memory):
    home = new_home(MIB, memory)
    remote = connect(home.grant(), path=path)
    remote.read(8)
    words = as_array(connect(home.grant()).map(), np.uint64)

    words[:] = 5
    assert remote.fetch_add(8, 2) == 5
    assert words[:3].tolist() == [5, 7, 5]
    words[:] += 1
    assert remote.read(MIB) == words.tobytes()
    remote.write(np.arange(len(words), dtype=np.uint64))
    assert np.array_equal(words, np.arange(len(words)))
    words[::2] = 0
    remote.write_reduce(np.ones(len(words), np.int64))
    assert words[:4].tolist() == [1, 2, 1, 4]
    assert words.sum() == len(words) + np.arange(len(words))[1::2].sum()
    remote.write_many([(0, b"a" * 8), (MIB - 8, b"z" * 8)])
    assert words[[0, -1]].tobytes() == b"a" * 8 + b"z" * 8


def test_a_request_that_is_refused_recalls_nothing(home, connect):
    window = connect(home.grant()).map()
    window.prefetch()
    remote = connect(ticket := home.grant())
    home.revoke(ticket)
    with pytest.raises(softub.AccessDenied):
        remote.write(bytes(MIB))
    assert window.counters()["resident"] == MIB


def test_a_request_may_name_the_very_page_that_its_buffer_is_in(home, connect):
    remote = connect(home.grant())
    buffer = remote.map().buffer
    buffer[:4] = b"abcd"
    remote.write(buffer[:4], 4)
    remote.read_into(buffer[8:16], 0)
    assert buffer[:16] == b"abcd" * 4


def test_a_request_cannot_send_what_an_earlier_one_has_yet_to_bring(home, connect):
    remote = connect(home.grant())
    buffer, jetty = remote.map().buffer, remote._device.create_jetty()
    jetty.post_read(remote, buffer[:8], PAGE)
    with pytest.raises(ValueError, match="collect that first"):
        jetty.post_write(remote, buffer[4:12], 2 * PAGE, fence=True)
    assert jetty.wait()[0].ok
    remote.write(buffer[:8], 2 * PAGE)
    assert remote.read(8, 2 * PAGE) == pattern(MIB)[PAGE : PAGE + 8]


def test_one_host_shares_the_homes_pages_before_and_after_another_has_a_window(home, connect):
    remote = connect(home.grant(), "shared")
    near = remote.map()
    array = as_array(near)

    def is_direct():
        before = remote._device.counters()["bytes_sent"]
        remote.write(bytes(PAGE), PAGE)
        return remote._device.counters()["bytes_sent"] - before < PAGE

    for value in (1, 2):
        array[0] = value
        assert (near.kind, home.peek(1)[0], is_direct()) == ("shared", value, True)
        with connect(home.grant()).map() as far:
            assert far.buffer[0] == value
            array[0] = 9
            assert (near.kind, far.buffer[0], is_direct()) == ("paged", 9, False)
            array[1] = value
        wait_until(lambda: near.kind == "shared")
        assert array[:2].tolist() == [9, value]


def test_a_buffer_that_is_posted_keeps_a_shared_window_shared(home, connect, spawn):
    remote = connect(home.grant(), "shared")
    near, jetty = remote.map(), remote._device.create_jetty()
    jetty.post_recv(near.buffer[:7])
    far = spawn().make(Mapper, home.grant(), path="wire", timeout=30)
    far.start("load", 7)
    home.jetty.post_send(home.device.import_jetty(jetty.grant()), b"message")
    assert jetty.wait()[0].ok
    assert far.process.result() == b"message"


def test_a_shared_window_can_be_registered(home, connect):
    window = connect(home.grant(), "shared").map()
    with home.device.register(window.buffer[PAGE:]) as segment:
        assert connect(segment.grant()).read(8) == pattern(MIB)[PAGE : PAGE + 8]


def test_a_stopped_writer_holds_up_only_its_own_pages_and_loses_nothing(home, connect, spawn):
    writer, reader = (spawn().make(Mapper, home.grant(), path="wire", timeout=30) for _ in "ab")
    remote = connect(home.grant())
    writer.prefetch(0, 1, write=True)
    writer.store(b"late")
    with writer.process.stopped():
        reader.start("load", 4)
        assert remote.read(8, PAGE) == remote.map().buffer[PAGE : PAGE + 8]
        with pytest.raises(AssertionError, match="no result"):
            reader.process.result(0.3)
    assert reader.process.result() == remote.read(4) == b"late"


@pytest.mark.parametrize("end", ["home", "user"])
def test_a_port_that_goes_down_and_comes_back_loses_nothing(home, connect, end):
    remote = connect(home.grant())
    window, device = remote.map(), home.device if end == "home" else remote._device
    window.buffer[:4] = b"kept"
    device.inject("event=port_down")
    with ThreadPoolExecutor(1) as thread:
        flushed = thread.submit(window.flush)
        assert not wait([flushed], 0.1).done
        device.inject("event=port_active")
    flushed.result()
    assert home.peek(4) == b"kept"


def test_revocation_does_not_wait_for_a_stopped_reader(new_home, connect, spawn):
    home = new_home(timeout=30)
    reader = spawn().make(Mapper, ticket := home.grant(), path="wire", timeout=30)
    reader.load(8)
    with reader.process.stopped():
        home.revoke(ticket)
        connect(home.grant()).write(b"new")
    with pytest.raises(softub.AccessDenied):
        reader.flush()


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_what_a_lost_writer_held_is_poisoned_until_it_is_overwritten_or_healed(
    new_home, connect, spawn, capfd, end
):
    home = new_home(timeout=1)
    writer, reader = (spawn().make(Mapper, home.grant(), path="wire", timeout=30) for _ in "ab")
    near = connect(home.grant(), "shared")
    writer.store(b"flushed", 5 * PAGE)
    writer.flush()
    writer.prefetch(0, 2 * PAGE, write=True)
    writer.store(b"lost")
    getattr(writer.process, end)()

    assert_bus_error(reader, "load", 4)
    assert "are poisoned" in capfd.readouterr().err
    window = near.map()
    for use in (lambda: near.read(4), lambda: near.fetch_add(8, 1), window.prefetch):
        with pytest.raises(softub.RequestFailed, match=r"poisoned.*heal\(\)"):
            use()
    assert window.buffer[5 * PAGE :][:7] == b"flushed"
    with pytest.raises(softub.AccessDenied):
        connect(home.grant("r")).heal()

    near.write(b"w" * PAGE)
    assert window.buffer[:PAGE] == b"w" * PAGE
    near.heal(PAGE, PAGE)
    assert window.buffer[PAGE : 2 * PAGE] == pattern(MIB)[PAGE : 2 * PAGE]
    wait_until(lambda: window.kind == "shared")
    if end == "stop":
        writer.process.resume()
        with pytest.raises(softub.AccessDenied):
            writer.flush()
        assert home.peek(4) == b"wwww"


def test_a_writer_that_is_killed_after_a_flush_of_what_it_stored_poisons_nothing(
    home, connect, spawn
):
    writer = spawn().make(Mapper, home.grant(), path="wire", timeout=30)
    for page in range(40):
        writer.store(b"x", page * PAGE)
    writer.flush(0, 40 * PAGE)
    writer.process.kill()
    assert connect(home.grant()).read(MIB)[: 40 * PAGE : PAGE] == b"x" * 40


@pytest.mark.slow
def test_stores_go_home_unasked_and_then_outlive_their_process(home, connect, spawn):
    writer = spawn().make(Mapper, home.grant(), path="wire", timeout=30)
    writer.store(b"kept")
    wait_until(lambda: home.peek(4) == b"kept")
    writer.process.kill()
    assert connect(home.grant()).read(4) == b"kept"


def test_a_home_that_closes_gets_the_stores_that_were_made(home, connect):
    window = connect(home.grant()).map()
    window.buffer[:4] = b"last"
    buffer = home.buffer
    home.device.close()
    assert buffer[:4] == b"last"
    window.close()


def test_nodes_that_keep_to_their_own_parts_stop_taking_each_others_pages(home, connect):
    windows = [connect(home.grant()).map() for _ in range(3)]
    bounds = [0, 70 * PAGE, 170 * PAGE, MIB]

    def faults_of_a_round():
        before = sum(window.counters()["faults"] for window in windows)
        for n, window in enumerate(windows):
            as_array(window)[bounds[n] : bounds[n + 1]] += 1
        return sum(window.counters()["faults"] for window in windows) - before

    assert 0 in [faults_of_a_round() for _ in range(8)]
