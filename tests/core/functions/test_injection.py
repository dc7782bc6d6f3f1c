import time

import pytest
from support.processes import MAX_WAIT

import softub

ERRORS = {
    "unsupported_opcode": (softub.RequestFailed, "does not support the operation"),
    "loc_len": (softub.RequestFailed, "too long"),
    "loc_operation": (softub.RequestFailed, "this device could not carry"),
    "loc_access": (softub.RequestFailed, "local buffer"),
    "rem_resp_len": (softub.RequestFailed, "wrong length"),
    "rem_unsupported_req": (softub.RequestFailed, "peer does not support"),
    "rem_operation": (softub.RequestFailed, "peer could not carry"),
    "rem_access_abort": (softub.AccessDenied, "ticket"),
    "ack_timeout": (softub.PeerLost, "no acknowledgement"),
    "rnr_retry_cnt_exc": (softub.ReceiverNotReady, "no receive"),
    "wr_flush": (softub.Flushed, "partly run"),
    "wr_suspend_done": (softub.Flushed, "suspended"),
    "wr_flush_err_done": (softub.Flushed, "has failed"),
    "wr_unhandled": (softub.Flushed, "never started"),
    "loc_data_poison": (softub.RequestFailed, "local memory holds poisoned"),
    "rem_data_poison": (softub.RequestFailed, "peer's memory holds poisoned"),
}


def test_every_status_strikes_a_request(device, jetty, remote):
    for status, (kind, words) in ERRORS.items():
        device.inject(f"status={status}")
        jetty.post_write(remote, b"x", wr_id=status)
        (done,) = jetty.wait()
        assert (done.ok, done.status, done.wr_id, done.operation) == (
            False,
            status,
            status,
            "write",
        )
        assert type(done.error) is kind
        assert words in str(done.error)
    assert remote.read(1) == b"\0"


def test_every_status_strikes_a_receive(home, receiver, send):
    for status, (kind, _) in ERRORS.items():
        home.inject(f"status={status},on=recv")
        receiver.post_recv(bytearray(1), wr_id=status)
        assert not send(receiver).ok
        (done,) = receiver.wait()
        assert (done.status, done.wr_id, type(done.error)) == (status, status, kind)
        assert str(done.error).startswith("recv into 1 bytes")


def test_rules_given_to_open_count_blocking_calls_but_not_imports(path, segment):
    with softub.open(path=path, timeout=MAX_WAIT, inject="status=ack_timeout,after=2") as device:
        remote = device.import_segment(segment.grant())
        assert [remote.fetch_add(0, 1) for _ in range(2)] == [0, 1]
        with pytest.raises(softub.PeerLost):
            remote.fetch_add(0, 1)
        assert remote.fetch_add(0, 1) == 2


def test_a_rule_can_pick_a_jetty_and_none_removes_it(device, jetty, remote):
    device.inject(f"status=loc_access,jetty={jetty.id},count=all")
    remote.write(b"x")
    for _ in range(2):
        jetty.post_write(remote, b"x")
    device.inject("none")
    jetty.post_write(remote, b"x")
    assert [done.ok for done in jetty.wait(3)] == [False, False, True]


def test_a_completion_can_be_late(device, remote):
    device.inject("late=50ms")
    start = time.monotonic()
    remote.write(b"x")
    assert time.monotonic() - start >= 0.05


def test_many_long_delays_do_not_add_up_to_none(device, jetty, remote):
    device.inject(";".join(["late=86400s"] * 120))
    jetty.post_write(remote, b"x")
    with pytest.raises(softub.Timeout):
        jetty.wait(timeout=0.1)


def test_the_device_s_own_services_do_not_use_up_a_rule(device, home, segment, receiver, send):
    home.publish("weights", ticket := segment.grant())
    home.inject("status=loc_access,on=recv")
    device.ping(home.eid)
    assert device.fetch(home.eid, "weights") == ticket
    receiver.post_recv(bytearray(1))
    assert not send(receiver).ok


def test_nothing_leaves_while_the_port_is_down(device, remote, segment):
    remote.write(b"a")
    device.inject("event=port_down")
    with pytest.raises(softub.PeerLost, match="port is down"):
        remote.write(b"b")
    assert segment.buffer[:1] == b"a"
    device.inject("event=port_active")
    remote.write(b"c")
    assert segment.buffer[:1] == b"c"


def test_events_name_what_they_are_about(device):
    group, queue = device.create_jetty_group(), device.create_receive_queue()
    jetty = device.create_jetty(group=group, receives=queue)
    about = {"jfc_err": jetty.id, "jetty_err": jetty.id, "jetty_limit": jetty.id}
    about |= {"jfr_err": queue.id, "jfr_limit": queue.id, "jetty_grp_err": group.id}
    about |= dict.fromkeys(["dev_fatal", "eid_change", "elr_err", "elr_done"])
    device.inject(";".join(f"event={name},jetty={jetty.id}" for name in about))
    assert device.events() == [softub.Event(*pair) for pair in about.items()]


def test_an_event_given_to_open_is_kept_for_the_program():
    with softub.open(inject="event=eid_change") as device:
        assert device.events() == [softub.Event("eid_change")]


def test_bad_rules_change_nothing(device, remote):
    for inject in (device.inject, lambda rules: softub.open(inject=rules)):
        with pytest.raises(softub.InvalidSetting, match="no status 'bad'"):
            inject("status=ack_timeout;status=bad")
    remote.write(b"x")
