"""Training, credits and link retry."""

import pytest
from support.managed import assert_bytes_move, total
from support.traffic import Stream, measure, port

import softub.sim
from softub._topology._loading._load import load_topology
from softub.fabric._node import _hardware

NS = 1000


def states_over_time(network, duration):
    seen = []
    for _ in range(duration // NS):
        state = network.port(0, 0)
        if (state["lmsm"], state["dll"]) not in seen:
            seen.append((state["lmsm"], state["dll"]))
        network.run_for(NS)
    return seen


def test_a_link_trains_exchanges_parameters_and_learns_its_neighbour():
    topology = load_topology("star:hosts=2")
    network = _hardware.build(topology)
    seen = states_over_time(network, 500 * NS)
    assert [lmsm for lmsm, _ in seen[:2]] == ["Probe", "Discovery"]
    assert [dll for lmsm, dll in seen if lmsm == "Link_Active"] == [
        "DLL_Param_Init",
        "DLL_Credit_Init",
        "DLL_Normal",
    ]
    state = network.port(1, 0)
    assert (state["neighbour"], state["neighbour_port"]) == (_hardware.guid_of(topology, 2), 1)
    # 0.8 of 256 KiB in cells of 160 bytes, in whole grains of 4.
    assert state["credits"] == 1308


def test_a_pulled_cable_forgets_everything_and_trains_again():
    network = _hardware.build(load_topology("star:hosts=2"))
    network.run_for(1000 * NS)
    before = network.port(0, 0)
    network.take_events()
    network.plug(0, 0, False)
    after = network.port(0, 0)
    assert (after["lmsm"], after["dll"]) == ("Link_Idle", "DLL_Disabled")
    assert (after["neighbour"], after["credits"]) == (0, 0)

    network.plug(0, 0, True)
    network.run_for(1000 * NS)
    assert network.port(0, 0) == before
    changes = [event[3] for event in network.take_events() if event[1] == 0]
    assert changes == [False, True]


@pytest.mark.parametrize("gap", range(0, 400, 23))
def test_a_cable_may_be_pulled_at_any_stage_of_training(gap):
    network = _hardware.build(load_topology("star:hosts=2"))
    for _ in range(3):
        network.run_for(gap * NS)
        network.plug(0, 0, False)
        network.plug(0, 0, True)
    network.run_for(2000 * NS)
    assert [network.port(node, 0)["credits"] for node in (0, 2)] == [1308, 1308]


def test_a_packet_takes_the_time_of_its_flits():
    with softub.sim.start("star:hosts=2", trace=True) as fabric:
        Stream(fabric.open("host0"), fabric.open("host1"), 1).start().finish()
        full = [frame for frame in fabric.trace() if frame[1] == "host0" and frame[3] > 4096]
    # 4096 bytes, 94 of headers and the ICRC make 212 flits.
    assert {size for _, _, _, size, _ in full} == {212 * 20}
    assert full[101][0] - full[100][0] == pytest.approx(212 * 20 * 8 / 400e9)


def rate_over_a_long_link(settings):
    with softub.sim.start(f"star:hosts=2,delay=4us,{settings}") as fabric:
        stream = Stream(fabric.open("host0"), fabric.open("host1"), 64)
        measured = measure(fabric, [stream], "host0", "switch0", warm_up=2e-4, span=4e-4, samples=1)
        return measured.carried, fabric.counters("host0")["credit_stalls"]


def test_credit_limits_a_link_to_what_it_covers_in_a_round_trip():
    round_trip = 8.1e-6
    for share in (0.4, 0.8):
        rate, stalls = rate_over_a_long_link(f"credit_share={share}")
        assert rate == pytest.approx(share * (256 << 10) * 8 / round_trip, rel=0.15)
        assert stalls > 0


@pytest.mark.parametrize("settings", ["buffer=640KiB", "flow_control=shared"])
def test_enough_credit_fills_a_long_link(settings):
    rate, stalls = rate_over_a_long_link(settings)
    assert rate > 0.98 * 400e9
    assert stalls == 0


@pytest.mark.parametrize("settings", ["buffer=12KiB", "buffer=24KiB,mtu=8192", "mtu=1024"])
@pytest.mark.parametrize("flow_control", ["credits", "shared"])
def test_the_smallest_buffers_lose_nothing(settings, flow_control):
    with softub.sim.start(f"star:hosts=3,flow_control={flow_control},{settings}") as fabric:
        home = fabric.open("host0")
        streams = [Stream(fabric.open(f"host{n}"), home, 2).start() for n in (1, 2)]
        for stream in streams:
            stream.finish()
        assert total(fabric, "dropped") == 0


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("error_rate", [1e-6, 2e-5])
def test_link_retry_hides_bit_errors_even_from_ctp(seed, error_rate):
    with softub.sim.start(f"star:hosts=2,error_rate={error_rate}", seed=seed) as fabric:
        a, b = fabric.open("host0"), fabric.open("host1")
        streams = [Stream(a, b, 2, transport="ctp").start(), Stream(b, a, 2).start()]
        for stream in streams:
            stream.finish()
        assert port(fabric, "switch0", "host0")["link_retries"] > 5
        assert total(fabric, "link_downs") == total(fabric, "dropped") == 0
        for device in (a, b):
            assert device.counters()["out_of_order"] == device.counters()["unexpected"] == 0


def test_a_link_too_noisy_for_its_packets_goes_down_and_comes_back():
    with softub.sim.start("star:hosts=2,error_rate=3e-4,timeout=2ms") as fabric:
        user, home = fabric.open("host0"), fabric.open("host1")
        with pytest.raises(softub.PeerLost):
            assert_bytes_move(user, home, 100_000)
        assert total(fabric, "link_downs") > 0
        fabric.sleep(0.01)
        fabric.settle()
        assert_bytes_move(user, home, 8)
