"""A target that runs out of room has requests sent again, and loses none."""

from support.bench import US
from support.virtual_pair import MTU, finish


def test_more_waiting_so_data_than_a_rot_target_holds(make_pair):
    size = 20 << 20
    pair = make_pair(size=size)
    inbox, target = pair.inbox()
    jetty = pair.jetty("rot")
    jetty.post_write(pair.remote, b"")
    jetty.post_send(target, b"x")
    jetty.post_write(pair.remote, b"\1" * size)
    jetty.post_atomic(pair.remote, "swap", size - 1, 2, width=1)
    # The refusal of the Send would stop the write, so it must not be heard yet.
    pair.drop(lambda frame: frame.kind == "taack" and frame["transaction.response.status"] != 0)
    pair.network.run_for(1000 * US)
    assert pair.user.counters()["bytes_sent"] > size
    assert pair.memory.find(b"\1") == -1

    pair.heal()
    inbox.post_recv(bytearray(1))
    assert finish(jetty, 4)[-1].value == 1
    assert pair.memory[:] == b"\1" * (size - 1) + b"\2"
    assert pair.user.counters()["bytes_sent"] > size + (4 << 20)


def test_more_reads_than_a_target_has_room_to_answer(make_pair):
    pair = make_pair(delays=[1 * US], window=8 * MTU, tapped=False)
    out = bytearray(MTU)
    jetties = [pair.jetty(mode) for mode in ("roi", "rot", "rol") * 6]
    for jetty in jetties:  # so that ROT has its contexts
        jetty.post_write(pair.remote, b"")
        finish(jetty)
    for jetty in jetties:
        for _ in range(63):
            jetty.post_atomic(pair.remote, "add", 0, 1, order="ro")
            for _ in range(64):
                jetty.post_read(pair.remote, out, order="ro")
    done = [completion for jetty in jetties for completion in finish(jetty, 63 * 65)]
    counted = sorted(completion.value for completion in done if completion.operation == "atomic")
    assert counted == [*range(63 * len(jetties))]
    assert pair.user.counters()["retransmits"] > 0  # the fake packets that follow refusals
