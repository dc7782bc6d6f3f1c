"""Once revoke or close returns, a writer that is still at it changes nothing."""

import pytest
from support.homes import Home
from support.processes import wait_until
from support.users import User

import softub

SIZE = 8 << 20


class Revoker(Home):
    def cut_off(self, how, ticket):
        """Wait for the stream to start, end its access, and at once zero all that it wrote."""
        wait_until(lambda: self.buffer[0] != 0)
        blank = bytes(len(self.buffer))
        if how == "revoke":
            self.revoke(ticket)
        else:
            self.close(how)
        self.buffer[:] = blank

    def is_blank(self):
        return self.peek() == bytes(len(self.buffer))

    def revoked_in_time(self, ticket):
        try:
            self.revoke(ticket)
        except softub.Timeout as error:
            return str(error)
        return True


@pytest.mark.parametrize("how", ["revoke", "segment", "device"])
def test_a_writer_in_mid_stream(spawn, path, memory, how):
    lender, writer = spawn(), spawn()
    for _ in range(3):
        home = lender.make(Revoker, memory, SIZE)
        ticket = home.grant()
        writer.make(User, ticket, path=path).start("stream")

        home.cut_off(how, ticket)

        # A closing device refuses requests for a moment before it says goodbye.
        with pytest.raises((softub.AccessDenied, softub.PeerLost)) as raised:
            writer.result()
        assert raised.type is softub.AccessDenied or how == "device"
        assert home.is_blank()


def stop_in_mid_copy(spawn, memory):
    """A Home whose revoke has timed out, with its ticket and the stopped writer."""
    home, writer = spawn().make(Revoker, memory, SIZE, timeout=0.2), spawn()
    # Nearly all of a writer's time goes on copying, but a stop can fall between two copies.
    for _ in range(30):
        ticket = home.grant()
        home.poke(b"\0")
        writer.make(User, ticket, path="direct").start("stream")
        wait_until(lambda: home.peek(1) != b"\0")
        writer.stop()
        if (message := home.revoked_in_time(ticket)) is not True:
            assert "stopped in mid-copy for 0.2 s" in message
            return home, ticket, writer
        writer.resume()
        with pytest.raises(softub.AccessDenied):
            writer.result()
    pytest.fail("revoke never waited for the stopped writer")


def test_revoke_times_out_until_a_stopped_writer_resumes(spawn, memory):
    home, ticket, writer = stop_in_mid_copy(spawn, memory)
    with pytest.raises(softub.Timeout):
        home.close("segment")

    writer.resume()

    with pytest.raises(softub.AccessDenied):
        writer.result()
    home.revoke(ticket)
    home.close("segment")


def test_revoke_succeeds_once_a_stopped_writer_is_killed(spawn, memory):
    home, ticket, writer = stop_in_mid_copy(spawn, memory)
    writer.kill()
    home.revoke(ticket)


def test_a_device_closes_in_spite_of_a_stopped_writer(spawn, memory):
    home, _, writer = stop_in_mid_copy(spawn, memory)
    with pytest.raises(softub.Timeout, match="memory stays alive"):
        home.close()
    home.close()
    writer.resume()
    with pytest.raises(softub.PeerLost):
        writer.result()


def test_a_stopped_writer_on_the_wire_holds_nothing_up(spawn, memory):
    home, writer = spawn().make(Revoker, memory, SIZE), spawn()
    ticket = home.grant()
    writer.make(User, ticket, path="wire").start("stream")
    wait_until(lambda: home.peek(1) != b"\0")
    writer.stop()

    home.cut_off("revoke", ticket)

    writer.resume()
    with pytest.raises(softub.AccessDenied):
        writer.result()
    assert home.is_blank()
