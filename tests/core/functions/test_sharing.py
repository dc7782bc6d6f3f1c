import asyncio

import pytest
from support.observing import is_held

import softub


def test_jetties_draw_on_one_receive_queue(home, send):
    queue = home.create_receive_queue(depth=2)
    a, b = (home.create_jetty(receives=queue) for _ in range(2))
    first, second = bytearray(1), bytearray(1)
    queue.post_recv(first, wr_id=1)
    a.post_recv(second, wr_id=2)
    with pytest.raises(softub.LimitReached, match="receive queue"):
        queue.post_recv(bytearray(1))
    assert send(b, b"b").ok
    assert send(a, b"a").ok
    assert (b.wait()[0].wr_id, a.wait()[0].wr_id, first, second) == (1, 2, b"b", b"a")


def test_low_water_is_reported_once_for_each_arming(home, send):
    queue = home.create_receive_queue(depth=8)
    member = home.create_jetty(receives=queue)
    for _ in range(5):
        queue.post_recv(bytearray(1))
    low = [softub.Event("jfr_limit", queue.id)]
    queue.arm(4)
    assert [send(member).ok and home.events() for _ in range(3)] == [[], low, []]
    queue.arm(4)
    assert send(member).ok
    assert home.events() == low
    with pytest.raises(ValueError, match="low_water"):
        queue.arm(9)


def test_closing_a_jetty_gives_back_only_what_it_never_collected(home, send):
    queue, completions = home.create_receive_queue(depth=3), home.create_completion_queue()
    a, b = (home.create_jetty(receives=queue, completions=completions) for _ in range(2))
    buffers = [bytearray(1) for _ in range(3)]
    for number, buffer in enumerate(buffers):
        queue.post_recv(buffer, wr_id=number)
    assert send(a).ok
    assert send(b).ok
    a.close()
    assert [is_held(buffer) for buffer in buffers] == [False, True, True]
    queue.post_recv(bytearray(1))
    assert [done.wr_id for done in completions.poll()] == [1]

    queue.close()
    assert not is_held(buffers[2])
    for call in (lambda: b.state, lambda: home.create_jetty(receives=queue)):
        with pytest.raises(softub.Closed):
            call()


def test_one_completion_queue_serves_several_jetties(device, remote):
    with device.create_completion_queue() as queue:
        jetties = [device.create_jetty(depth=1, completions=queue) for _ in range(3)]
        for wait in (queue.wait, lambda count: asyncio.run(queue.wait_async(count))):
            for jetty in jetties:
                jetty.post_write(remote, b"x", wr_id=jetty.id)
            assert {(c.jetty_id, c.wr_id) for c in wait(3)} == {(j.id, j.id) for j in jetties}
    for call in (queue.poll, lambda: jetties[0].state):
        with pytest.raises(softub.Closed):
            call()


@pytest.mark.parametrize(("by", "expected"), [("turn", [0, 1, 2, 0]), ("hint", [2, 2, 0, 1])])
def test_a_group_picks_a_member(home, send, by, expected):
    group, queue = home.create_jetty_group(by=by), home.create_completion_queue()
    receives = home.create_receive_queue()
    members = [
        home.create_jetty(group=group, completions=queue, receives=receives) for _ in range(3)
    ]
    for hint in (2, 2, 0, 4):
        receives.post_recv(bytearray(1))
        assert send(group, hint=hint).ok
    assert [done.jetty_id for done in queue.wait(4)] == [members[i].id for i in expected]


def test_a_writes_immediate_follows_the_hint(device, home, jetty, remote):
    group = home.create_jetty_group(by="hint")
    members = [home.create_jetty(group=group) for _ in range(2)]
    members[1].post_recv(bytearray())
    jetty.post_write(remote, b"x", immediate=(device.import_jetty(group.grant()), 7), hint=1)
    assert members[1].wait()[0].immediate == 7


def test_members_leave_and_groups_close(device, home, jetty, send):
    group = home.create_jetty_group()
    gone, left = (home.create_jetty(group=group) for _ in range(2))
    gone.close()
    for _ in range(3):
        left.post_recv(bytearray(1))
    assert send(group).ok
    assert send(group).ok
    target = device.import_jetty(group.grant())
    group.close()
    jetty.post_send(target, b"x")
    assert isinstance(jetty.wait()[0].error, softub.AccessDenied)
    assert send(left).ok
    with pytest.raises(softub.Closed):
        home.create_jetty(group=group)


def test_parts_that_do_not_fit_are_refused(device, home):
    group, queue = home.create_jetty_group(), home.create_receive_queue()
    with pytest.raises(ValueError, match="another device"):
        device.create_jetty(receives=queue)
    with pytest.raises(TypeError, match="must be a CompletionQueue"):
        home.create_jetty(completions=queue)
    kept = [home.create_jetty(receives=queue)]
    with pytest.raises(ValueError, match="a queue of its own"):
        home.create_jetty(receives=queue, group=group)
    kept += [home.create_jetty(group=group) for _ in range(32)]
    with pytest.raises(softub.LimitReached, match="32"):
        home.create_jetty(group=group)
