import dataclasses
import pickle

import pytest
from support.cases import EXAMPLES, ROOT
from support.manual import examples

from softub import InvalidScenario
from softub.sim._model import NS3_UB, FrameSizes, Model
from softub.sim._run import find
from softub.sim._scenario import Fault
from softub.sim._scenario_file._keys import ModelSection

STAR = 'topology = "star:hosts=4,ports=2"\n'
INCAST = 'workload = { kind = "incast", size = "8KiB" }\n'
TASK = 'tasks = [{ source = "host0", destination = "host1", size = 1%s }]\n'
FAULT = 'faults = [{ at = "1us", %s }]\n'


@pytest.fixture
def load(tmp_path):
    def load(text, changes=None):
        (tmp_path / "s.toml").write_text(text)
        return pickle.loads(pickle.dumps(find(tmp_path / "s.toml", changes or {}))).load()

    return load


def test_every_field_of_the_model_has_a_key_and_is_documented():
    fields = {field.name for field in dataclasses.fields(Model)}
    assert set(ModelSection.model_fields) == fields
    manual = (ROOT / "docs/guides/simulator.md").read_text()
    assert {field for field in fields if f"`{field}`" not in manual} == set()


def test_single_fields_replace_those_of_the_profile(load):
    model = 'model = { ack_every = 4, frame_sizes.tpack = 9, pfc = { pause = "2KiB", resume = 5 } }'
    scenario = load(f'{STAR}{INCAST}profile = "ns-3-ub"\n{model}')
    assert scenario.model == dataclasses.replace(
        NS3_UB, ack_every=4, frame_sizes=FrameSizes(tpack=9), pfc=(2048, 5)
    )


def test_a_topology_file_lies_beside_the_scenario_and_keeps_its_other_settings(load, tmp_path):
    (tmp_path / "pod.toml").write_text('shape = "star:hosts=3,mtu=1024,congestion=ldcp"')
    topology = load(f'topology = "pod.toml"\n{INCAST}settings.congestion = "caqm"').topology
    assert (topology.name, topology.settings.mtu) == ("pod", 1024)
    assert topology.settings.congestion == "caqm"


def test_workloads_follow_the_tasks_and_wait_for_each_other(load):
    workloads = """workloads = [
      { kind = "incast", size = 1, ranks = 2, repeat = 2, name = "a" },
      { kind = "incast", size = 1, ranks = 2, after = ["a"], delay = "3ns" },
      { kind = "incast", size = 1, ranks = 2 },
    ]"""
    tasks = load(STAR + TASK % ", phase = 6" + workloads).tasks
    assert [(task.id, task.phase, task.after, task.delay) for task in tasks] == [
        (0, 6, (), 0),
        (1, 7, (), 0),
        (2, 8, (7,), 0),
        (3, 9, (8,), 3000),
        (4, 10, (), 0),
    ]


def test_a_fault_changes_every_cable_or_the_one_on_a_port(load):
    link = 'link = ["switch0", "host1"]'
    assert load(STAR + INCAST + FAULT % f'{link}, state = "down"').faults == [
        Fault(1_000_000, 2, "down"),
        Fault(1_000_000, 3, "down"),
    ]
    one = load(STAR + INCAST + FAULT % f'{link}, port = 3, rate = "1Gbps"')
    assert one.faults == [Fault(1_000_000, 3, "rate", 1e9)]


def test_changes_reach_tables_lists_and_short_forms(load):
    changes = {"topology.size": "2x3", "tasks.0.size": "2KiB", "model.spray": True, "seed": "7"}
    scenario = load('topology = "mesh:4,rate=1Gbps"\n' + TASK % "", changes)
    assert (len(scenario.topology.nodes), scenario.topology.links[0].rate) == (6, 1e9)
    assert (scenario.tasks[0].size, scenario.model.spray, scenario.seed) == (2048, True, 7)
    with pytest.raises(InvalidScenario, match="the list has 1 entries"):
        load(STAR + TASK % "", {"tasks.1.size": 1})


def test_a_setting_with_no_effect_is_reported(load):
    text = (
        'profile = "ns-3-ub"\nsettings = { eid_cache = 2, buffer = "1MiB", balancing = "packet" }'
    )
    cache, buffer, spray = load(STAR + INCAST + text).warnings
    assert "settings.eid_cache" in cache
    assert "model.credits" in buffer
    assert "model.spray" in spray


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("version = 2\nnew = 1", "version: is 2, and this softub reads 1"),
        (STAR + "seed = ", "not valid TOML"),
        (INCAST, "topology: is required"),
        (STAR, "there is nothing to run"),
        ('topology = "ub-mesh-46"\n' + INCAST, "did you mean ub-mesh-64?"),
        ("topology = 4\n" + INCAST, "topology: must be text in quotes or a table"),
        ('topology.shap = "x"\n' + INCAST, "in topology, shap: there is no key"),
        ('topology = "ub-mesh-64"\nsettings.layers = 1\n' + INCAST, "need at least 2"),
        (STAR + INCAST + 'failed = ["host0"]', "failed: only the ub-mesh presets"),
        (STAR + INCAST + 'mode = "fluid"', "mode: must be 'packet' or 'flow'"),
        (STAR + INCAST + "model.credits.inital = 1", "model.credits.inital: there is no key"),
        (STAR + INCAST + "model.pfc = { pause = 1, resume = 2 }", "model.pfc: resume (2)"),
        (STAR + INCAST + 'settings.buffer = "1KiB"', "buffer: must be at least"),
        (STAR + INCAST + "workload.x = 1", "not valid TOML"),
        (STAR + INCAST.replace("}", ", ranks = 9 }"), "workload: workload incast needs 9 ranks"),
        (STAR + INCAST.replace("}", ', after = ["a"] }'), "workload.after: no earlier workload"),
        (STAR + TASK % ", after = [3]", "tasks[0].after: there is no phase '3'; choose from 0"),
        (STAR + TASK.replace("host1", "switch0") % "", "destination: there is no host 'switch0'"),
        (STAR + TASK % ', op = "compute"', "tasks[0]: a compute task has a delay"),
        (STAR + INCAST + FAULT % 'link = ["host0", "switch0"]', "exactly one of state"),
        (STAR + INCAST + FAULT % 'link = ["host0", "host1"], state = "up"', "choose from switch0"),
        (STAR + INCAST + FAULT % 'link = ["host0", "switch0"], port = 5, state = "up"', "(0, 1)"),
    ],
)
def test_a_mistake_is_reported_by_its_key(load, text, words):
    with pytest.raises(InvalidScenario, match=r"^cannot load scenario .*s\.toml") as caught:
        load(text)
    assert words in str(caught.value)


def test_links_too_fast_for_their_allocators_are_reported(load):
    (warning,) = load(f'topology = "star:hosts=2,rate=8Tbps"\n{INCAST}').warnings
    assert warning.startswith("links of 8 Tbps carry at most 3.28 Tbps")


@pytest.mark.parametrize(
    ("last", "words"),
    [
        ('source = "host9"\ndestination = "host1"\nsize = 1', "line 7, tasks[1].source: "),
        ('source = "host0"\ndestination = "host1"\nsize = 1\nafter = [4]', "line 10, tasks[1].af"),
        ('source = "host0"', "line 6, tasks[1]: a write needs"),
    ],
)
def test_a_mistake_in_a_list_of_tables_has_its_line(load, last, words):
    first = '[[tasks]]\nsource = "host0"\nop = "compute"\n\n'
    with pytest.raises(InvalidScenario) as caught:
        load(f"{STAR}{first}[[ tasks ]]  # the second\n{last}")
    assert words in str(caught.value)


def test_the_examples_and_the_scenarios_of_the_manual_load(load):
    texts = examples("docs/guides/simulator.md", "toml")
    assert texts
    for text in texts + [path.read_text() for path in EXAMPLES.glob("*.toml")]:
        scenario = load(text)
        assert scenario.tasks
        assert scenario.warnings == []
