"""Topology and scenario files with every kind of table that the release documents."""

import json

import pytest

import softub.sim

SHAPED = """
version = 1
name = "pod"
notes = ["The delay is assumed."]
shape = "clos:hosts=4,leaves=2,spines=2"
cables = { rate = "25GB/s", delay = "100ns" }
eids = { prefix = "fd55:4300::", node_bits = 12, entity_bits = 7 }
endpoints.store = { partition = "training", allow = ["trainer*"] }
parts.left = { address = "127.0.0.1:4800", nodes = ["host0", "host1", "leaf0", "spine*"] }
parts.right = { address = "127.0.0.1:4801", nodes = ["host2", "host3", "leaf1"] }

[settings]
scheduler = "dwrr"
weights = [3, 1]
buffer = "300kB"
max_registered = "1GiB"
"""
WIRED = """
nodes = [
  { name = "host0", kind = "host" },
  { name = "host3", kind = "host" },
  { name = "hub", kind = "switch", ports = 8 },
]
links = [{ a = "host0", b = "hub" }, { a = "host3", b = "hub", b_port = 7, rate = "800Gbps" }]
"""
SCENARIO = """
version = 1
name = "rehearsal"
topology = "pod.toml"
seed = 1
profile = "ns-3-ub"
settings.mtu = 1024
model = { spray = true, credits.initial = 2000 }
workloads = [
  { name = "shuffle", kind = "all-to-all", size = "256KiB" },
  { kind = "all-reduce", algorithm = "ring", size = "1MB", after = ["shuffle"], delay = "5us" },
]
tasks = [{ source = "host0", destination = "host3", op = "read", size = 65536, label = "input" }]
faults = [{ at = "10us", link = ["leaf0", "spine0"], rate = "100Gbps" }]
"""


@pytest.mark.parametrize("text", [SHAPED, WIRED], ids=["shaped", "wired"])
def test_a_topology_file_makes_the_same_fabric(release, tmp_path, text):
    file = tmp_path / "pod.toml"
    file.write_text(text)
    old = release(
        """
        with softub.sim.start(file) as fabric, fabric.open("host3", name="store"):
            described = fabric.describe()
        described
        """,
        file=str(file),
    )
    with softub.sim.start(file) as fabric, fabric.open("host3", name="store"):
        new = json.loads(json.dumps(fabric.describe()))

    assert (new["name"], new["routes"]) == (old["name"], old["routes"])
    for table in "nodes", "links", "endpoints":
        for new_row, old_row in zip(new[table], old[table], strict=True):
            assert new_row.items() >= old_row.items()


@pytest.mark.parametrize("mode", ["packet", "flow"])
def test_a_scenario_file_runs_the_same_tasks(release, tmp_path, mode):
    (tmp_path / "pod.toml").write_text(SHAPED)
    file = tmp_path / "scenario.toml"
    file.write_text(SCENARIO)
    fields = "id", "source", "destination", "size", "op", "phase", "label"
    tasks, makespan = release(
        """
        results = softub.sim.run(file, mode=mode)
        [[getattr(task, f) for f in fields] for task in results.tasks], results.makespan_us
        """,
        file=str(file),
        mode=mode,
        fields=fields,
    )
    results = softub.sim.run(file, mode=mode)
    assert [[getattr(task, f) for f in fields] for task in results.tasks] == tasks
    # The model may be refined, but a rate, a delay or a fault that is misread shows here.
    assert results.makespan_us == pytest.approx(makespan, rel=0.01)
