"""Cases that are generated here take the times that ns-3-UB took, at its commit ca86385."""

import csv
from itertools import product
from typing import NamedTuple

import pytest
from support.cases import RECORDED, needs_recorded_cases, network, write_case

import softub.sim
from softub.sim._ns3ub import load_case

CREDITS = {"UbSwitch::FlowControl": "CBFC"}


class Case(NamedTuple):
    files: dict[str, list[str]]
    attributes: dict[str, object]
    completions_us: list[float]


def star(devices, **options):
    return network(devices, [(n, devices, 400) for n in range(devices)], **options)


def writes(size, flows):
    """One for each `(source, destination, priority)`, all at once."""
    rows = [
        f"{n},{a},{b},{size},URMA_WRITE,{level},10ns,0," for n, (a, b, level) in enumerate(flows)
    ]
    return {"traffic": rows}


def one_at_a_time(operations, sizes):
    steps = enumerate(product(operations, sizes))
    rows = [f"{n},0,1,{size},{op},7,1us,{n},{n - 1 if n else ''}" for n, (op, size) in steps]
    return {"traffic": rows}


# Each has the name of the case that the times were recorded for.
CASES = {
    "star2_op_ladder": Case(
        star(2, forward_delay="10ns")
        | one_at_a_time(
            ["URMA_WRITE", "URMA_READ", "MEM_STORE", "MEM_LOAD"], [64, 4 << 10, 64 << 10, 1 << 20]
        ),
        CREDITS,
        [
            *(1.13850, 2.43828, 4.99026, 27.72744),
            *(28.86464, 30.16472, 32.71700, 55.45448),
            *(56.58752, 57.79344, 60.29936, 83.53160),
            *(84.68696, 85.90568, 88.39152, 111.15256),
        ],
    ),
    "star17_incast16": Case(
        star(17) | writes(4 << 20, [(n, 0, 7) for n in range(1, 17)]),
        CREDITS,
        [
            *(1367.65766, 1367.74114, 1367.82462, 1367.90810, 1367.99158, 1368.07506),
            *(1368.15854, 1368.24202, 1368.32550, 1368.40898, 1368.49246, 1368.57594),
            *(1368.65942, 1368.74290, 1368.82638, 1368.91086),
        ],
    ),
    "2nodes_dwrr": Case(
        star(2) | writes(16_384_000, [(0, 1, level) for level in range(7, 11)]),
        CREDITS | {"UbSwitch::VlScheduler": "DWRR", "UbDwrrAllocator::DefaultQuantum": 6000},
        [1336.84614, 1336.92962, 1337.01310, 1337.09658],
    ),
    "2nodes_multiple-tp": Case(
        network(2, product([0, 1], [2, 3, 4], [400])) | writes(4_000_000, [(0, 1, 7)]),
        CREDITS | {"UbApp::EnableMultiPath": "true"},
        [28.25562],
    ),
    "2nodes_packet-spray": Case(
        network(2, [(0, 2, 1200), (1, 3, 1200), *product([2, 3], [4, 5, 6], [400])])
        | writes(4_000_000, [(0, 1, 7)]),
        CREDITS | {"UbTransportChannel::UsePacketSpray": "true"},
        [27.626089],
    ),
    "clos_32hosts-4leafs-8spines_pod2pod_routing-adaptive": Case(
        network(
            32,
            [
                *((host, 32 + host // 8, 400) for host in range(32)),
                *product(range(32, 36), range(36, 44), [400]),
            ],
        )
        | writes(400_000, [(n, n + 16, 7) for n in range(8)]),
        CREDITS | {"UbRoutingProcess::RoutingAlgorithm": "ADAPTIVE"},
        [8.59406] * 8,
    ),
}


@pytest.fixture(params=CASES)
def name(request):
    return request.param


@pytest.fixture
def generated(name, tmp_path):
    return write_case(tmp_path, CASES[name].attributes, **CASES[name].files)


def test_a_generated_case_has_the_recorded_times(name, generated):
    completions = [task.completion_us for task in softub.sim.run(generated).tasks]
    assert completions == pytest.approx(CASES[name].completions_us, rel=1e-5)


@needs_recorded_cases
def test_the_times_and_the_case_are_those_that_were_recorded(name, generated):
    with (RECORDED / name / "expected.csv").open() as file:
        completions = [float(row["completion_us"]) for row in csv.DictReader(file)]
    assert completions == CASES[name].completions_us

    ours, theirs = load_case(generated), load_case(RECORDED / name)
    assert ours.topology.nodes == theirs.topology.nodes
    assert ours.topology.links == theirs.topology.links
    assert ours.topology.settings == theirs.topology.settings
    assert list(ours.tasks) == list(theirs.tasks)
    assert softub.sim.run(generated).ports == softub.sim.run(RECORDED / name).ports
