import csv
import io

import pytest
from support.cases import HEADERS, ROWS, write_case

from softub import InvalidScenario
from softub._topology._model import Link
from softub._topology._tables import Ways, cna_of
from softub.sim._model import NS3_UB, Credits
from softub.sim._ns3ub import load_case
from softub.sim._scenario import Channels, Fault, Task

CHANNEL = "UbTransportChannel::"


@pytest.fixture
def load(tmp_path):
    def load(attributes=None, seed=0, **files):
        return load_case(write_case(tmp_path / "case", attributes, **files), seed=seed)

    return load


def test_a_case_with_no_attributes_has_the_defaults(load):
    case = load()
    assert (case.name, case.model, case.warnings) == ("case", NS3_UB, [])
    assert [node.kind for node in case.topology.nodes] == ["host", "host", "switch", "switch"]
    assert case.allocation_times == {0: 2000, 1: 2000}
    assert case.topology.links[2] == Link(0, 1, 3, 0, 200e9, 500_000)
    assert case.tasks == [
        Task(2, 1, 0, 700, "read", 3, 0, 2, (1,), channels=0),
        Task(5, 0, 1, 30000, "write", 3, 40_000, 1, (), channels=0),
    ]


def test_routing_rows_merge_by_destination(load):
    tables = load().routes.tables
    assert tables[0].exact == {cna_of(2): Ways((0, 1))}
    assert tables[1].exact == {cna_of(1): Ways((0,), (1,))}
    assert not tables[0].prefixes


def test_loads_and_stores_also_get_the_routes_to_port_0(load):
    case = load(traffic=["0,0,1,64,MEM_STORE,1,,0,"])
    assert case.routes.tables[0].prefixes == {(cna_of(2) + 2, 24): Ways((0,))}
    assert (case.tasks[0].channels, case.channels) == (-1, [])


def test_channels_come_from_the_routes_of_the_first_task(load):
    assert load({"UbApp::EnableMultiPath": "true"}).channels == [
        Channels(0, 1, 3, ((0, 0), (1, 1)))
    ]
    picked = {load(seed=seed).channels[0].ports for seed in range(8)}
    assert picked == {((0, 0),), ((1, 1),)}


@pytest.mark.parametrize(("shortest", "ports"), [("true", ((1, 0),)), ("false", ((0, 1), (1, 0)))])
def test_listed_channels_are_kept_by_priority_and_metric(load, shortest, ports):
    case = load(
        {"UbApp::EnableMultiPath": "true", "UbApp::UseShortestPaths": shortest},
        transport_channel=["0,0,0,1,1,0,3,", "1,0,1,0,1,1,3,9", "0,0,2,1,0,2,4,1"],
    )
    assert case.channels == [Channels(0, 1, 3, ports)]


def test_attributes_become_settings_and_a_model(load):
    case = load(
        {
            "UbSwitch::FlowControl": "CBFC_SHARED",
            "UbPort::CbfcFlitsPerCell": 4,
            "UbPort::CbfcSharedInitCreditCell": 99,
            "UbSwitch::VlScheduler": "DWRR",
            "UbDwrrAllocator::VlQuantums": "1:600, 3:900",
            "UbRoutingProcess::RoutingAlgorithm": "ADAPTIVE",
            f"{CHANNEL}UseShortestPaths": "false",
            f"{CHANNEL}EnableRetrans": "true",
            f"{CHANNEL}InitialRTO": "+9us",
            "UbLdstThread::StoreRequestSize": 129,
            "UB_CC_ENABLED": "true",
        }
    )
    settings, model = case.topology.settings, case.model
    assert (settings.flow_control, settings.congestion) == ("shared", "caqm")
    assert (settings.scheduler, settings.balancing, settings.paths) == ("dwrr", "adaptive", "all")
    assert model.credits == Credits(cell_size=80, shared=99)
    assert model.quanta[:4] == (1500, 600, 1500, 900)
    assert (model.retransmission, model.retransmit_after) == ("go_back_n", 9_000_000)
    assert (model.store_size, case.warnings) == (256, [])
    pfc = load({"UbSwitch::FlowControl": "PFC_FIXED", "UbPort::PfcLowThld": 5})
    assert (pfc.model.pfc, pfc.warnings) == ((819200, 5), [])


@pytest.mark.parametrize(
    ("attributes", "files", "words"),
    [
        ({"UB_CC_ENABLED": "true", "UbCaqm::UbCaqmBeta": 0.7}, {}, "txt:2: UbCaqm::UbCaqmBeta is"),
        ({"UB_CC_ENABLED": "true", "UB_CC_ALGO": "DCQCN"}, {}, "txt:2: DCQCN's LineRate"),
        ({"UbSwitch::FlowControl": "PFC_DYNAMIC"}, {}, "txt:1: PFC_DYNAMIC is not modelled"),
        ({"UbJetty::UbInflightMax": 2}, {}, "UbInflightMax is not modelled"),
        ({"UbQueueManager::ReservePerQueueBytes": 9}, {}, "credit (1,048,480 bytes) is more"),
        ({"UB_NEW": 1}, {}, "the global 'UB_NEW' is not known"),
        ({"UB_FAULT_ENABLE": "true"}, {"fault": ["5,0,10"]}, "fault.csv:2: type 0 (steady drop)"),
        ({}, {"retrans_fault": ["0,false", "1,true"]}, "retrans_fault.csv:3: dropping"),
        ({}, {"traffic": ["0,0,1..3,9,URMA_WRITE,1,,0,"]}, "csv:2: destNode (a node of node.csv)"),
        ({}, {"traffic": ["0,0,1,9,URMA_WRITE,1,,0,7"]}, "csv:2: task 0 depends on phase 7"),
        ({}, {"traffic": ["0,0,1,9,URMA_WRITE,1,,0,,4"]}, "csv:2: '4' after the last column"),
    ],
)
def test_what_is_not_modelled_is_reported(load, attributes, files, words):
    (warning,) = load(attributes, **files).warnings
    assert words in warning


def test_what_is_switched_off_gives_no_warning(load):
    off = {"UbCaqm::UbCaqmBeta": 0.7, f"{CHANNEL}MaxRetransAttempts": 1, "UB_TRACE_ENABLE": "false"}
    assert load(off, fault=["5,0,10"]).warnings == []


def test_a_lowered_rate_becomes_a_fault(load):
    case = load({"UB_FAULT_ENABLE": "true"}, fault=["5,2,0,0,3 1 2500,0 0,0"])
    assert case.faults == [Fault(0, 3, "rate", 2.5e9, (1,))]
    assert case.warnings == []


@pytest.mark.parametrize(
    ("name", "row", "words"),
    [
        ("node", "3,SWITCH,2", "node 3 is listed twice"),
        ("node", "4,ROUTER,2", "nodeType must be one of DEVICE, SWITCH"),
        ("node", "4,SWITCH,2,10", "forwardDelay must be a number and a unit"),
        ("topology", "0,3,1,2,1Gbps,1ns", "node 0 has no port 3"),
        ("topology", "0,2,1,0,1Gbps,1ns", "port 0 of node 1 already has a link"),
        ("topology", "0,2,1,2,400,1ns", "bandwidth must be from 1Mbps"),
        ("routing_table", "0,4,0,0,1", "from 0 to 3, not '4'"),
        ("routing_table", "0,1,0,2,1", "port 2 of node 0 has no link"),
        ("routing_table", "0,1,3,0,1", "node 1 has no port 3"),
        ("routing_table", "0,1,0,0 1,1", "outPorts has 2 entries and metrics has 1"),
        ("routing_table", "0;1;0;0;1", "separated by semicolons"),
        ("routing_table", HEADERS["routing_table"], "the header must be the first line"),
        ("traffic", "5,0,1,9,URMA_WRITE,1,,0,", "taskId 5 is also on line 2"),
        ("traffic", "9,0,2,9,URMA_WRITE,1,,0,", "destNode 2 is a SWITCH"),
        ("traffic", "9,0,0,9,URMA_WRITE,1,,0,", "from node 0 to itself"),
        ("traffic", "9,0,1,1.6E+07,URMA_WRITE,1,,0,", "write plain digits"),
        ("traffic", "9,0,1,9,URMA_WRITE,0,,0,", "priority must be a whole number from 1 to 15"),
        ("traffic", "9,0,1,9,URMA_WRITE,1,,x,", "a phase must be a whole number"),
        ("traffic", "#REF!,0,1,9,URMA_WRITE,1,,0,", "a spreadsheet's error"),
        ("traffic", "9,0,1,9", "expected 8 fields"),
    ],
)
def test_a_mistake_is_reported_with_its_file_and_line(load, name, row, words):
    with pytest.raises(InvalidScenario) as caught:
        load(**{name: [*ROWS[name], "", "# a remark", row]})
    assert f"{name}.csv:{len(ROWS[name]) + 4}: " in str(caught.value)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("attributes", "files", "words"),
    [
        ({"UbPort::PfcUpThreshold": 1}, {}, r"txt:1: .*did you mean UbPort::PfcUpThld"),
        ({"UbLink::Delay": "5 parsecs"}, {}, r"txt:1: UbLink::Delay must be a number and a unit"),
        ({"UbSwitch::FlowControl": "PFC_FIXED", "UbPort::PfcUpThld": 9}, {}, "txt:2: PfcLowThld"),
        ({}, {"node": ["0..1,DEVICE,2", "3,SWITCH,2"]}, "node 2 is missing"),
        ({}, {"routing_table": ["1,0,0,0,2"]}, r"traffic.csv:2: task 5 has no route"),
        ({}, {"transport_channel": ["0,0,0,1,0,0,3,1", "0,1,0,1,1,1,3,1"]}, "csv:3: .* tpn 0"),
        ({}, {"traffic": []}, "there are no tasks"),
    ],
)
def test_a_case_that_cannot_run_is_refused(load, attributes, files, words):
    with pytest.raises(InvalidScenario, match=words):
        load(attributes, **files)


def test_files_from_a_spreadsheet_read_the_same(load, tmp_path):
    plain = load()
    for name, rows in ROWS.items():
        text = io.StringIO()
        padded = ([*row.split(","), "", ""] for row in [HEADERS[name], *rows, ""])
        csv.writer(text, quoting=csv.QUOTE_ALL).writerows(padded)
        (tmp_path / "case" / f"{name}.csv").write_bytes(text.getvalue().encode("utf-8-sig"))
    assert load_case(tmp_path / "case") == plain


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (HEADERS["node"].encode("utf-16"), "save it as UTF-8"),
        (b"nodeId,portNum,nodeType\n", "columns go by position"),
    ],
)
def test_a_file_in_another_form_names_the_cause(tmp_path, content, words):
    (write_case(tmp_path) / "node.csv").write_bytes(content)
    with pytest.raises(InvalidScenario, match=words):
        load_case(tmp_path)


def test_a_missing_header_is_reported(tmp_path):
    (write_case(tmp_path) / "traffic.csv").write_text("\n".join(ROWS["traffic"]))
    assert "looks like data" in load_case(tmp_path).warnings[0]


def test_an_empty_file_is_reported(tmp_path):
    (write_case(tmp_path) / "transport_channel.csv").touch()
    assert load_case(tmp_path).warnings == ["transport_channel.csv:1: the file is empty"]


def test_a_misnamed_file_is_pointed_out(tmp_path):
    (write_case(tmp_path) / "traffic.csv").rename(tmp_path / "Traffic.csv.txt")
    with pytest.raises(InvalidScenario, match=r"needs traffic\.csv; 'Traffic\.csv\.txt' is not"):
        load_case(tmp_path)
