"""A device with too many channels refuses more at once, and keeps those that it has."""

import pytest
from support.bench import US
from support.virtual_pair import HOME, USER, finish

from softub import PeerLost
from softub._core import _native, _opcodes

CHANNELS = 16_384


def crowd(pair):
    """Open channels to the Home until it has all that it accepts."""
    pair.user.import_segment(pair.ticket)
    (hello,) = pair.sent("hello")
    pair.network.tap(lambda sender, frame: True)
    offer = hello["payload"]
    for group in range(CHANNELS):
        pair.inject(HOME, hello.fields | {"payload": offer[:28] + group.to_bytes(8) + offer[36:]})
    pair.network.run_for(1000 * US)


def test_a_full_device_refuses_a_hello_and_still_opens_its_own(make_pair):
    pair = make_pair(connect=False)
    crowd(pair)
    assert pair.home.counters()["channels_opened"] == CHANNELS
    pair.home.import_segment(pair.user.alloc(1).grant()).write(b"x")

    pair.user.close()
    pair.network.run_for(10 * US)
    with pair.network.open(USER) as late, pytest.raises(PeerLost, match="as many channels"):
        late.import_segment(pair.ticket)


def test_a_full_device_still_answers_the_ctp_peers_that_it_has(make_pair):
    pair = make_pair(connect=False)
    remote = pair.user.import_segment(pair.ticket)
    jetty = pair.jetty("roi", "ctp")
    jetty.post_write(remote, b"a")
    finish(jetty)
    crowd(pair)
    out = bytearray(1)
    jetty.post_read(remote, out)
    finish(jetty)
    assert out == b"a"


def test_a_device_opens_only_so_many_channels_itself(make_pair):
    pair = make_pair(connect=False, tapped=False)
    jetties = [pair.jetty(depth=256) for _ in range(2 * CHANNELS // 256)]
    for number in range(2 * CHANNELS):
        pair.network.locate(number + 1, HOME)
        stranger = _native.Remote(pair.user._native, number + 1, 1, 0, 0, 1)
        jetties[number // 256]._post(stranger, _opcodes.WRITE, b"", 0, None, 0, False, True)

    start = pair.network.now
    with pytest.raises(PeerLost, match="as many channels"):
        pair.user.import_segment(pair.ticket)
    assert pair.network.now == start

    pair.network.run_for(2 * pair.profile.timeout)
    pair.user.import_segment(pair.ticket).write(b"x")
