import pytest
from support.captures import OUTBOUND, Pcapng
from support.homes import pattern

import softub

SIZE = 3 << 20


@pytest.mark.parametrize("path", ["wire", "auto"])
def test_a_device_of_the_release_and_a_current_one_use_each_others_memory(release, key, path):
    first, second = bytes(pattern(SIZE, 1)), bytes(pattern(SIZE, 2))
    their_ticket = release(
        """
        device = softub.open(key=key, path=path)
        segment = device.alloc(len(data) + 8)
        segment.buffer[: len(data)] = data
        str(segment.grant())
        """,
        key=key,
        path=path,
        data=first,
    )
    with softub.open(key=key, path=path) as device:
        remote = device.import_segment(their_ticket)
        assert remote.read(SIZE) == first
        remote.write(second)
        assert remote.fetch_add(SIZE, 7) == 0
        assert release("bytes(segment.buffer)") == second + (7).to_bytes(8, "little")

        segment = device.alloc(SIZE)
        segment.buffer[:] = second
        release("remote = device.import_segment(ticket)", ticket=str(segment.grant()))
        assert release("remote.read(len(data))") == second
        release("remote.write(data)")
        assert segment.buffer == first
        if key and path == "wire":
            assert device.counters()["rekeys"] > 0


def test_wide_atomics_lose_no_add_of_a_direct_user_of_the_release(release):
    with softub.open() as device:
        segment = device.alloc(128)
        release(
            """
            import concurrent.futures
            device = softub.open()
            remote = device.import_segment(ticket)
            def add():
                count = 0
                while not any(remote.read(1, 64)):
                    remote.fetch_add(0, 1)
                    count += 1
                return count
            added = concurrent.futures.ThreadPoolExecutor().submit(add)
            """,
            ticket=str(segment.grant()),
        )
        remote = device.import_segment(segment.grant())
        for width in (16, 32, 64) * 3000:
            remote.atomic("add", 0, 1, width=width)
        segment.buffer[64] = 1
        assert release("added.result()") + 9000 == segment.buffer.cast("Q")[0]
        release("device.close()")


def test_a_capture_is_added_to(release, tmp_path):
    file = str(tmp_path / "job.pcapng")
    old_data, new_data = bytes(pattern(512, 1)), bytes(pattern(512, 2))
    old_address = release(
        """
        with softub.open() as home, softub.open(capture=file) as user:
            segment = home.alloc(4096)
            user.import_segment(segment.grant()).write(data)
            address = user.address
        address
        """,
        file=file,
        data=old_data,
    )
    before = Pcapng(file).packets

    with softub.open() as home, softub.open(capture=file) as user:
        segment = home.alloc(4096)
        user.import_segment(segment.grant()).write(new_data)
        new_address = user.address

    after = Pcapng(file)
    assert after.packets[: len(before)] == before
    for address, data in (old_address, old_data), (new_address, new_data):
        assert any(data in packet.bytes for packet in after.on(address, OUTBOUND))


def test_a_pickled_ticket_passes_between_the_release_and_this_code(release):
    # What goes to the release and comes from it is pickled.
    theirs, text = release(
        "ticket = (device := softub.open()).alloc(64).grant(); ticket, str(ticket)"
    )
    assert (type(theirs), str(theirs)) == (softub.Ticket, text)
    assert release("ours == ticket", ours=theirs)
