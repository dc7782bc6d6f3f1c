"""Rules of ns-3-UB's timing that its public cases do not reach. Times are picoseconds."""

import pytest
from support.cases import write_case

from softub.sim import _flow, _packets
from softub.sim._ns3ub import load_case

# Two devices with two cables between them. A byte takes 20 ps, and a round 10 ns.
PAIR = {
    "node": ["0..1,DEVICE,2"],
    "topology": ["0,0,1,0,400Gbps,0ns", "0,1,1,1,400Gbps,1us"],
    "routing_table": ["0,1,0,0,1", "1,0,0,0,1"],
}
BOTH_CABLES = [*PAIR["routing_table"], "0,1,1,1,1", "1,0,1,1,1"]
MULTIPATH = {"UbApp::EnableMultiPath": "true"}
SEGMENT = 65536


@pytest.fixture
def run(tmp_path):
    def run(*traffic, attributes=None, engine=_packets, **files):
        rows = [f"{n},{row},,0," for n, row in enumerate(traffic)]
        case = write_case(tmp_path, attributes, **(PAIR | files), traffic=rows)
        return engine.run(load_case(case))

    return run


def sent(result, node):
    return {port.port: port for port in result.traffic if port.node == node}


def test_the_rest_of_a_store_is_one_packet(run):
    port = sent(run("0,1,2000,MEM_STORE,1"), 0)[0]
    assert (port.frames, port.bytes) == (4, 2000 + 4 * 28)


def test_the_first_channel_takes_a_lone_segment_even_if_its_port_is_busy(run):
    tasks = "0,1,64,URMA_WRITE,1", "0,1,64,URMA_WRITE,7"
    result = run(*tasks, attributes=MULTIPATH, routing_table=BOTH_CABLES)
    assert list(sent(result, 0)) == [0]


def test_a_channel_holds_two_segments_though_its_window_is_shut(run):
    attributes = MULTIPATH | {"UbTransportChannel::DefaultMaxInflightPacketSize": 1}
    result = run(
        f"0,1,{4 * SEGMENT},URMA_WRITE,1", attributes=attributes, routing_table=BOTH_CABLES
    )
    assert sent(result, 0)[1].bytes // SEGMENT == 2


def test_a_round_of_dwrr_moves_a_whole_quantum(run):
    attributes = {"UbSwitch::VlScheduler": "DWRR", "UbLdstThread::StoreRequestSize": 64}
    (end,) = run("0,1,64000,MEM_STORE,1", attributes=attributes).completions
    # At one packet to a round it would take 10 us.
    assert 1000 * 92 * 20 < end < 2_200_000


def test_a_small_quantum_takes_several_rounds_for_a_packet(run):
    attributes = {"UbSwitch::VlScheduler": "DWRR", "UbDwrrAllocator::DefaultQuantum": 100}
    (end,) = run(f"0,1,{16 * SEGMENT},URMA_WRITE,1", attributes=attributes).completions
    assert end == pytest.approx(256 * 42 * 10_000, rel=0.05)


@pytest.mark.parametrize("engine", [_packets, _flow], ids=["packet", "flow"])
@pytest.mark.parametrize("node", [0, 1])
def test_a_lowered_rate_slows_only_what_its_port_sends(run, engine, node):
    case = {"attributes": {"UB_FAULT_ENABLE": "true"}, "fault": [f"0,2,0,0,{node} 0 100000"]}
    (end,) = run(f"0,1,{16 * SEGMENT},URMA_WRITE,1", engine=engine, **case).completions
    assert end == pytest.approx(256 * 4174 * (20 if node else 80), rel=0.02)
