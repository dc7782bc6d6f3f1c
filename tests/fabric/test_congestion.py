"""DCQCN, CAQM and LDCP, against no congestion control."""

import functools

import pytest
from support.managed import total
from support.traffic import Stream, jain, measure

import softub.sim

ALGORITHMS = ["dcqcn", "caqm", "ldcp"]
INCASTS = [("star:hosts=17", "switch0"), ("clos:hosts=17,leaves=4,spines=2", "leaf0")]


@functools.cache
def incast(spec, switch, algorithm, senders=16, transport="rtp", after=0):
    """One millisecond: by default the first, with the surge that begins it."""
    with softub.sim.start(f"{spec},congestion={algorithm}") as fabric:
        home = fabric.open("host0")
        streams = [
            Stream(fabric.open(f"host{n + 1}"), home, 64, transport=transport)
            for n in range(senders)
        ]
        measured = measure(fabric, streams, switch, "host0", warm_up=after, span=1e-3)
        signals = sum(stream.user.counters()["congestion_signals"] for stream in streams)
        assert (total(fabric, "marked") > 0) == (signals > 0)
        assert total(fabric, "dropped") == 0
        return measured, signals


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("spec", "switch"), INCASTS)
@pytest.mark.parametrize("senders", [2, 16])
def test_each_keeps_queues_short_and_the_link_busy(spec, switch, algorithm, senders):
    plain, no_signals = incast(spec, switch, "none", senders)
    controlled, signals = incast(spec, switch, algorithm, senders)
    assert no_signals == 0 < signals
    assert controlled.mean_queue < plain.mean_queue / 3
    assert controlled.carried >= 0.85 * 400e9


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("spec", "switch"), INCASTS)
def test_each_settles_on_fair_shares(spec, switch, algorithm):
    assert jain(incast(spec, switch, algorithm, after=5e-3)[0].rates) >= 0.95


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_lone_sender_keeps_the_line_rate(algorithm):
    assert incast(*INCASTS[0], algorithm, 1)[0].carried > 0.98 * 400e9


def test_dcqcn_also_slows_ctp():
    plain, _ = incast(*INCASTS[0], "none", 4, "ctp")
    controlled, _ = incast(*INCASTS[0], "dcqcn", 4, "ctp")
    assert controlled.mean_queue < plain.mean_queue / 3
    assert controlled.carried >= 0.85 * 400e9


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_sender_speeds_up_again_when_the_others_have_finished(algorithm):
    with softub.sim.start(f"star:hosts=3,congestion={algorithm}") as fabric:
        home = fabric.open("host0")
        brief, lasting = (
            Stream(fabric.open("host1"), home, 4),
            Stream(fabric.open("host2"), home, 1000),
        )
        measured = measure(
            fabric, [brief, lasting], "switch0", "host0", warm_up=4e-3, span=1e-4, samples=1
        )
        brief.finish()
        assert measured.rates[1] > 0.85 * 400e9


def test_a_cnp_slows_every_ctp_channel_to_its_sender():
    with softub.sim.start("star:hosts=5,ports=4,congestion=dcqcn") as fabric:
        home = fabric.open("host0")
        streams = [
            Stream(fabric.open(f"host{n}"), home, 1, 16 << 20, transport="ctp")
            for n in (1, 2, 3, 4)
        ]
        for stream in [stream.start() for stream in streams]:
            stream.finish()
        assert jain([port["bytes_sent"] for port in fabric.counters("host1")["ports"]]) > 0.99
