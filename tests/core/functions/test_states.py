import pytest
from support.observing import is_held
from support.processes import wait_until

import softub


def outcomes(completions):
    return [(done.wr_id, done.status) for done in completions]


def test_suspending_holds_requests_back_until_resume(jetty, remote, segment):
    assert jetty.state == "ready"
    jetty.suspend()
    jetty.post_write(remote, b"late", wr_id=1)
    (marker,) = jetty.wait()
    assert (marker.operation, marker.status, marker.wr_id) == ("marker", "wr_suspend_done", None)
    assert (marker.ok, type(marker.error), marker.jetty_id) == (False, softub.Flushed, jetty.id)
    assert (jetty.state, jetty.poll(), remote.read(4)) == ("suspended", [], bytes(4))

    jetty.resume()
    assert outcomes(jetty.wait()) == [(1, "success")]
    assert (jetty.state, segment.buffer[:4]) == ("ready", b"late")


def test_the_marker_and_flush_wait_for_what_has_started(jetty, inbox, receiver):
    unstarted = bytearray(b"two")
    jetty.post_send(inbox, b"one", wr_id=1)
    jetty.suspend()
    jetty.post_send(inbox, unstarted, wr_id=2, signalled=False)
    assert (jetty.poll(), jetty.flush()) == ([], [])

    receiver.post_recv(bytearray(8))
    assert outcomes(jetty.wait(2)) == [(1, "success"), (None, "wr_suspend_done")]
    (flushed,) = jetty.flush()
    assert (flushed.wr_id, flushed.status, flushed.operation) == (2, "wr_unhandled", "send")
    assert isinstance(flushed.error, softub.Flushed)
    assert not is_held(unstarted)
    assert jetty.flush() == []


def test_failing_cuts_started_requests_short(jetty, inbox, home):
    jetty.post_send(inbox, b"never received", wr_id=1)
    wait_until(lambda: home.counters()["receiver_not_ready"])
    jetty.fail()
    jetty.post_send(inbox, b"never started", wr_id=2)
    assert outcomes(jetty.wait(2)) == [(1, "wr_flush"), (None, "wr_flush_err_done")]
    assert outcomes(jetty.flush()) == [(2, "wr_unhandled")]
    assert jetty.state == "error"


def test_a_failed_jetty_refuses_messages_and_keeps_its_receives(receiver, send):
    out = bytearray(1)
    receiver.post_recv(out, wr_id="kept")
    receiver.fail()
    assert isinstance(send(receiver).error, softub.AccessDenied)
    receiver.reset()
    receiver.resume()
    assert send(receiver, b"y").ok
    assert (outcomes(receiver.wait()), out) == ([("kept", "success")], b"y")


def test_reset_forgets_requests_and_releases_their_buffers(device, remote, inbox):
    jetty = device.create_jetty(depth=3)
    buffers = [bytearray(8) for _ in range(3)]
    jetty.post_write(remote, buffers[0], signalled=False)
    jetty.post_write(remote, buffers[1])
    jetty.post_send(inbox, buffers[2])
    jetty.reset()
    assert (jetty.state, jetty.poll()) == ("reset", [])
    assert not any(map(is_held, buffers))

    jetty.post_write(remote, b"x", wr_id="too early")
    jetty.reset()
    assert outcomes(jetty.wait()) == [("too early", "wr_flush")]
    jetty.resume()
    for number in range(3):
        jetty.post_write(remote, b"x", wr_id=number, signalled=number == 2)
    assert outcomes(jetty.wait()) == [(2, "success")]


@pytest.mark.parametrize(
    ("first", "then", "advice"),
    [("fail", "resume", "reset"), ("suspend", "reset", "resume"), ("reset", "fail", "resume")],
)
def test_a_move_that_does_not_exist_is_refused(jetty, first, then, advice):
    getattr(jetty, first)()
    state = jetty.state
    with pytest.raises(ValueError, match=f"cannot {then} .* state '{state}'; {advice}"):
        getattr(jetty, then)()
    assert jetty.state == state


@pytest.mark.parametrize("suspend", [False, True])
def test_a_failure_suspends_only_if_asked_to(device, remote, suspend):
    jetty = device.create_jetty(suspend_on_error=suspend)
    jetty.post_write(remote, b"x", remote.size, wr_id=1)
    jetty.post_write(remote, b"x", wr_id=2)
    second = (None, "wr_suspend_done") if suspend else (2, "success")
    assert outcomes(jetty.wait(2)) == [(1, "rem_access_abort"), second]
    assert jetty.state == ("suspended" if suspend else "ready")
    assert outcomes(jetty.flush()) == ([(2, "wr_unhandled")] if suspend else [])


def test_a_closed_jetty_has_no_state(jetty):
    jetty.close()
    for call in (lambda: jetty.state, jetty.suspend, jetty.flush, jetty.fileno, jetty.arm):
        with pytest.raises(softub.Closed):
            call()


def test_markers_cannot_pile_up(jetty):
    for _ in range(1023):
        jetty.suspend()
        jetty.resume()
    jetty.suspend()
    with pytest.raises(softub.LimitReached, match="1,024 markers uncollected"):
        jetty.resume()
    assert len(jetty.poll()) == 1024
    jetty.resume()
    assert jetty.state == "ready"
