import csv
import json

import pytest
from support.cases import HEADERS, ROWS, write_case

import softub
from softub.sim import _csv

NAMED = """
tasks = [{ source = "@a", destination = "-b", size = "1MiB", label = '=cmd("x"),1' }]
topology.nodes = [{ name = "@a", kind = "host" }, { name = "-b", kind = "host" }]
topology.links = [{ a = "@a", b = "-b" }]
topology.notes = ["The delay is assumed."]
"""


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("mode", ["packet", "flow"])
def test_the_objects_and_the_files_agree(tmp_path, mode):
    results = softub.sim.run(write_case(tmp_path / "case"), mode=mode, seed=3)
    read, write = results.tasks
    assert (write.id, write.source, write.destination, write.start_us) == (
        5,
        "host0",
        "host1",
        0.04,
    )
    assert write.completion_us == read.start_us < read.completion_us == results.makespan_us

    results.save(tmp_path / "out", report=False)
    tasks = rows_of(tmp_path / "out/task_statistics.csv")
    assert ",".join(tasks[1]) == (
        f"{HEADERS['traffic']},taskStartTime(us),taskCompletesTime(us),firstPacketSends(us),"
        "lastPacketACKs(us),taskThroughput(Gbps)"
    )
    assert ",".join(tasks[1].values()).startswith(ROWS["traffic"][0] + ",0.040000,")
    assert float(tasks[1]["taskCompletesTime(us)"]) == write.completion_us
    assert float(tasks[1]["taskThroughput(Gbps)"]) == pytest.approx(
        240 / (write.completion_us - 0.04), abs=1e-4
    )
    ports = rows_of(tmp_path / "out/throughput.csv")
    for kind in ("Tx", "Rx"):
        total = sum(int(row["TotalBytes"]) for row in ports if row["type"] == kind)
        assert total == sum(port.bytes for port in results.ports) > 2 * 30_700
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary == results.summary
    assert (summary["version"], summary["mode"], summary["seed"]) == (1, mode, 3)
    assert (summary["packet_hops"] > 0) == (mode == "packet")


def test_names_stay_text_in_a_spreadsheet(tmp_path):
    (tmp_path / "s.toml").write_text(NAMED)
    results = softub.sim.run(tmp_path / "s.toml", mode="flow")
    results.save(tmp_path, report=False)
    (task,) = rows_of(tmp_path / "task_statistics.csv")
    assert (task["sourceName"], task["destName"], task["label"]) == ("'@a", "'-b", '\'=cmd("x"),1')
    assert {row["nodeName"] for row in rows_of(tmp_path / "throughput.csv")} == {"'@a", "'-b"}
    assert results.summary["notes"] == ["The delay is assumed."]


def test_a_save_that_fails_keeps_the_earlier_results(tmp_path, monkeypatch):
    case, out = write_case(tmp_path / "case"), tmp_path / "out"
    softub.sim.run(case, mode="flow").save(out, report=False)
    before = {path: path.read_bytes() for path in out.iterdir()}

    def full(result, path):
        raise OSError("No space left on device")

    monkeypatch.setattr(_csv, "write_ports", full)
    other = write_case(tmp_path / "other", traffic=["0,0,1,9,URMA_WRITE,1,,0,"])
    with pytest.raises(OSError, match="No space"):
        softub.sim.run(other, mode="flow").save(out, report=False)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


@pytest.mark.parametrize("mode", ["packet", "flow"])
def test_a_route_that_ends_early_names_the_task(tmp_path, mode):
    case = write_case(tmp_path, routing_table=ROWS["routing_table"][:3])
    with pytest.raises(softub.SimulationStuck, match=r"(?s)(?=.*route).*tasks? 5"):
        softub.sim.run(case, mode=mode)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"seed": -1}, "seed must be a whole number"),
        ({"mode": "fluid"}, "mode must be"),
        ({"changes": {"UbPort::Speed": 1}}, "cannot set UbPort::Speed"),
    ],
)
def test_a_bad_argument_is_refused(tmp_path, options, words):
    with pytest.raises(softub.InvalidScenario, match=words):
        softub.sim.run(write_case(tmp_path), **options)
