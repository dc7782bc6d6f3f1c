"""softub.sim.start and Fabric, as a program sees them."""

import gc
import subprocess
import sys

import pytest
from support.managed import CLOS, assert_bytes_move

import softub
import softub.sim


@pytest.fixture(scope="module")
def fabric():
    with softub.sim.start(CLOS) as fabric:
        yield fabric


def trace_of(seed):
    with softub.sim.start(f"{CLOS},error_rate=1e-6", seed=seed, trace=True) as fabric:
        devices = [fabric.open(f"host{n}") for n in range(4)]
        for user, home in zip(devices, reversed(devices), strict=True):
            assert_bytes_move(user, home, 300_000)
        fabric.link_down("leaf0", "spine0")
        assert_bytes_move(devices[0], devices[3])
        return fabric.trace()


def test_a_seed_gives_one_trace_and_another_seed_another():
    trace = trace_of(1)
    assert trace == trace_of(1) != trace_of(2)
    assert {node for _, node, *_ in trace} >= {"host0", "leaf1", "spine1"}


def test_time_passes_only_in_waits(fabric):
    before = fabric.now
    fabric.counters()
    fabric.describe()
    fabric.link_down("leaf0", "spine0")
    fabric.link_up("leaf0", "spine0")
    assert fabric.now == before
    fabric.sleep(2.5)
    assert fabric.now == pytest.approx(before + 2.5, abs=1e-12)


def test_open_works_right_after_link_up(fabric):
    fabric.link_down("host3", "leaf1")
    fabric.settle()
    fabric.link_up("host3", "leaf1")
    assert_bytes_move(fabric.open("host3"), fabric.open("host0"))


def test_a_settle_that_runs_out_of_time_names_the_links(fabric):
    fabric.link_down("host3", "leaf1")
    fabric.settle()
    fabric.link_up("host3", "leaf1")
    with pytest.raises(softub.Timeout, match="host3:0, leaf1:1"):
        fabric.settle(0)
    fabric.settle()
    with pytest.raises(softub.Timeout, match="manager did not answer"):
        fabric.settle(0)


def test_counters_total_the_ports_and_name_their_neighbours(fabric):
    assert_bytes_move(fabric.open("host0"), fabric.open("host3"), 100_000)
    leaf = fabric.counters("leaf0")
    assert [port["to"] for port in leaf["ports"]] == ["host0", "host1", "spine0", "spine1"]
    assert leaf["bytes_sent"] == sum(port["bytes_sent"] for port in leaf["ports"]) > 200_000
    assert fabric.counters()["leaf0"] == leaf


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f.open("host9"), "no node 'host9'; its nodes are host0, host1, .*spine1"),
        (lambda f: f.open(0), "no node 0"),
        (lambda f: f.open("leaf0"), "the hosts are host0, host1, host2, host3$"),
        (lambda f: f.open("host0", name="a b"), "an endpoint's name must be"),
        (lambda f: f.open("host0", partition=""), "a partition's name must be"),
        (lambda f: f.link_down("host0", "spine0"), "host0 has cables to leaf0"),
        (lambda f: f.link_up("leaf0", "spine"), "no node 'spine'"),
        (lambda f: f.unplug("rack"), "no node 'rack'"),
        (lambda f: f.counters("rack"), "no node 'rack'"),
        (lambda f: f.allow("store", ["a,b"]), "perhaps with"),
        (lambda f: f.allow("st*re", []), "an endpoint's name must be"),
        (lambda f: f.fetch(f.open("host0"), ""), "a label must be"),
        (lambda f: f.publish(f.open("host0"), "weights", "nonsense"), "not a ticket"),
        (lambda f: f.sleep(-1), "seconds must be from 0"),
        (lambda f: f.settle(float("nan")), "timeout must be from 0"),
        (lambda f: f.trace(), "trace=True"),
        (lambda f: softub.sim.start(CLOS, seed=-1), "seed must be"),
    ],
)
def test_a_mistake_says_what_is_valid(fabric, call, message):
    with pytest.raises(ValueError, match=message):
        call(fabric)


def test_open_passes_settings_to_the_device(fabric):
    device = fabric.open("host0", timeout=0.25, max_registered=4096)
    assert device.timeout == 0.25
    with pytest.raises(softub.Error, match="max_registered"):
        device.alloc(8192)


def test_a_device_of_another_fabric_is_refused(fabric):
    with fabric.open("host0") as ours, softub.sim.start(CLOS) as other:
        namesake = other.open("host0")
        with pytest.raises(softub.InvalidSetting, match="was not opened by this fabric"):
            fabric.fetch(namesake, "weights")
        with pytest.raises(TypeError, match="expected a Device"):
            fabric.fetch(ours.eid, "weights")


def test_close_is_repeatable_and_closes_the_devices():
    with softub.sim.start("star:hosts=2") as fabric:
        device = fabric.open("host0")
    fabric.close()
    assert repr(fabric) == "<Fabric star:hosts=2, closed>"
    for call in (lambda: device.alloc(1), lambda: fabric.open("host0"), fabric.describe):
        with pytest.raises(softub.Closed):
            call()


def test_devices_outlive_a_fabric_that_is_dropped():
    fabric = softub.sim.start("star:hosts=2")
    a, b, c = fabric.open("host0"), fabric.open("host1"), fabric.open("host1")
    del fabric
    gc.collect()
    c.close()
    assert_bytes_move(a, b)


def test_the_fabric_package_loads_nothing_heavy():
    check = "import sys, softub.fabric; print({'pydantic', 'rustworkx', 'rich'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], timeout=60).strip() == b"set()"
