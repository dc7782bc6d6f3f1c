"""Programs that take a window for ordinary memory, wherever its Home is."""

import zlib
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from support.homes import pattern
from support.libraries import compiled
from support.managed import CLOS
from support.windows import MIB, Mapper, as_array, filled_home

import softub

SIZE = 2 * MIB + 400


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compiled(Path(__file__).with_name("triple.c"), tmp_path_factory.mktemp("triple"))


@pytest.fixture(params=["numpy", "c", pytest.param("torch", marks=pytest.mark.slow)])
def compute(request):
    if request.param == "torch" and not find_spec("torch"):
        pytest.skip("needs torch")
    arguments = [request.getfixturevalue("library")] if request.param == "c" else []
    return lambda mapper: getattr(mapper, f"with_{request.param}")(*arguments)


def assert_computes(compute, mapper, home):
    words = np.frombuffer(pattern(SIZE), np.int32)
    assert compute(mapper) == words.sum(dtype=np.int64)
    assert home.checksum() == zlib.crc32(words * 3 + 1)


@pytest.mark.parametrize(
    ("path", "memory", "kind"),
    [("direct", "alloc", "shared"), ("direct", "register", "paged"), ("wire", "alloc", "paged")],
)
def test_on_each_path(compute, spawn, stack, path, memory, kind):
    home = spawn().make(filled_home, SIZE, memory)
    mapper = Mapper(home.grant(), path=path, timeout=30)
    stack.enter_context(mapper.device)
    assert mapper.kind() == kind
    assert_computes(compute, mapper, home)


def test_across_network_namespaces(compute, hosts, spawn):
    there, here = ({"address": host.address, "trusted": True, "timeout": 30} for host in hosts)
    home = hosts[0].adopt(spawn()).make(filled_home, SIZE, **there)
    mapper = hosts[1].adopt(spawn()).make(Mapper, home.grant(), **here)
    assert mapper.kind() == "paged"
    assert_computes(compute, mapper, home)


def test_on_a_link_that_loses_and_reorders(new_home):
    faults = "loss=0.02,reorder=0.05,duplicate=0.02,seed=1"
    home = new_home(SIZE, faults=faults)
    mapper = Mapper(home.grant(), faults=faults, timeout=30)
    with mapper.device:
        assert_computes(Mapper.with_numpy, mapper, home)
        assert mapper.device.counters()["retransmits"] > 0


def assert_works_between(fabric, kind):
    segment = fabric.open("host3").alloc(MIB)
    segment.buffer[:] = pattern(MIB)
    with fabric.open("host0").import_segment(segment.grant()).map() as window:
        assert window.kind == kind
        with window.own("write"):
            as_array(window, np.int32)[:] += 1
        assert segment.buffer == (np.frombuffer(pattern(MIB), np.int32) + 1).tobytes()
        segment.buffer[:4] = b"news"
        with window.own("read", 0, 4):
            assert window.buffer[:4] == b"news"
        return window.reason


@pytest.mark.slow
def test_on_a_live_fabric():
    with softub.fabric.start(CLOS) as fabric:
        assert_works_between(fabric, "paged")


def test_in_virtual_time():
    def elapsed():
        with softub.sim.start(CLOS, seed=1) as fabric:
            before = fabric.now
            assert "virtual" in assert_works_between(fabric, "explicit")
            return fabric.now - before

    assert elapsed() == elapsed() > 2 * MIB * 8 / 400e9
