"""Memory shared between hosts, and what is left when a process or a host goes."""

import errno
import os
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from support import keepers, obmm
from support.live import PAUSE
from support.obmm import NONE, PAGE, READ, UNIT, WRITE, keeper_of
from support.processes import stop, wait_until
from support.urma_programs import on_both_paths

import softub
from softub._coord import _keeper
from softub._obmm._cache import Cache

slow = pytest.mark.slow


@contextmanager
def fails(error):
    with pytest.raises(OSError, match=os.strerror(error)):
        yield


def take_turns(a, b):
    number, desc = a.export(2 * UNIT)
    home, away = a.view(number, WRITE, 2 * UNIT), b.view(b.import_(*desc), NONE, 2 * UNIT)
    assert home.is_zero()
    for seed, (writer, reader) in enumerate([(home, away), (away, home), (home, away)]):
        writer.own(WRITE)
        writer.fill(seed)
        writer.own(READ)
        reader.own(READ)
        assert reader.holds(seed)
        assert not reader.holds(seed + 1)
        writer.own(NONE)
        reader.own(NONE)
    assert a.said() == b.said() == ""


@pytest.mark.parametrize("path", ["direct", pytest.param("wire", marks=slow)])
def test_hosts_take_turns(on, path):
    take_turns(on("a", path=path), on("b", path=path))


@slow
def test_over_a_lossy_wire(on):
    take_turns(on("a", faults="loss=0.02,seed=1"), on("b", faults="loss=0.02,reorder=0.05,seed=2"))


@slow
@pytest.mark.parametrize("strict", [0, 1])
def test_across_two_network_namespaces(hosts, on, spawn, strict):
    def start(host):
        run = [*host.prefix, *obmm.SOFTUB_RUN, "--address", host.address, "--trusted", "--"]
        return on("default", run, obmm_strict=strict)

    try:
        take_turns(*map(start, hosts))
    finally:
        for host in hosts:
            host.adopt(spawn()).call(keepers.end_all)


@slow
def test_across_the_switches_of_a_managed_fabric(on):
    with softub.fabric.start("clos:hosts=4,leaves=2,spines=2") as fabric:
        nodes = [{"fabric": fabric.name, "node": f"host{n}", "obmm_strict": 1} for n in (0, 3)]
        # A host is named for its node.
        take_turns(on("", **nodes[0]), on("", **nodes[1]))
        assert keepers.names() == ["obmm-host0", "obmm-host3"]
        keepers.end_all()


@pytest.mark.parametrize("path", [pytest.param("direct", marks=slow), "wire"])
def test_hosts_that_change_different_bytes_of_a_page_keep_their_changes(on, path):
    a, b = on("a", path=path), on("b", path=path)
    number, desc = a.export()
    views = [a.view(number, WRITE), *(p.view(p.import_(*desc), WRITE) for p in (a, b))]
    for start, view in enumerate(views):
        view.fill(start, start, step=3)
    for view in views:
        view.own(NONE)
    for view in views:
        view.own(READ)
        assert all(view.holds(start, start, step=3) for start in range(3))


@slow
@on_both_paths
def test_part_of_an_export_is_found_by_its_address_alone(on, path):
    a, b = on("a", path=path), on("b", path=path)
    number, desc = a.export(5 * UNIT)
    home = a.view(number, WRITE, 5 * UNIT)
    home.store(3 * UNIT + 1, 7)
    part = b.view(b.import_(desc.addr + 3 * UNIT, UNIT, 0x2A, 0), WRITE)
    assert part.load(1) == 7
    part.store(PAGE, 9)
    part.close()
    assert home.load(3 * UNIT + PAGE) == 9


def test_a_cache_may_be_far_larger_than_its_machine():
    with softub.open() as device:
        segment = device.alloc(UNIT)
        segment.buffer[:2] = b"ab"
        cache = Cache(device, device.import_segment(segment.grant()), 0, 1 << 40)
        cache.fetch(0, PAGE)
        cache.make_twin(0, PAGE)
        os.pwrite(cache.fileno(), b"!", 1)
        cache.write_back(0, PAGE)
        cache.close()
        assert segment.buffer[:2] == b"a!"


@slow
def test_a_host_writes_back_when_its_last_writer_gives_up_or_ends(on):
    a, first, second, third = (on(host, path="wire") for host in "abbb")
    number, desc = a.export()
    home, imported = a.view(number, READ), first.import_(*desc)
    one, two = first.view(imported, WRITE), second.view(imported, WRITE)
    one.store(0, 1)
    one.own(READ)
    two.store(1, 2)
    assert (two.load(0), one.load(1), home.load(0)) == (1, 2, 0)
    # Its child has the descriptor, which holds no right.
    second.fork()
    second.kill()
    wait_until(lambda: home.load(1) == 2)
    assert home.load(0) == 1

    third.view(imported, WRITE).store(2, 3)
    third.process.stdin.close()
    assert third.process.wait() == 0
    assert home.load(2) == 3


def test_regions_outlive_a_killed_holder_and_the_keeper_exits_when_empty(on, tmp_path):
    first, second = on("a"), on("a")
    number, _ = first.export()
    first.view(number, WRITE).fill(4)
    with fails(errno.EBUSY):
        second.unexport(number)
    first.kill()
    view = second.view(number, READ)
    assert view.holds(4)
    view.close()
    second.unexport(number)
    assert list(tmp_path.glob("softub-obmm-*"))
    second.kill()
    wait_until(lambda: not keepers.names())
    assert not list(tmp_path.glob("softub-obmm-*"))


@slow
@on_both_paths
@pytest.mark.parametrize("how", ["unexported", "killed"])
def test_an_export_that_is_gone_gives_errors_and_no_other_tenants_bytes(on, path, how):
    a, b = on("a", path=path), on("b", path=path, timeout=1)
    number, desc = a.export()
    imported = b.import_(*desc)
    view = b.view(imported)
    view.own(WRITE, 0, PAGE)
    view.store(0, 1)
    if how == "killed":
        keepers.end(keeper_of("a"), signal.SIGKILL)
    else:
        a.unexport(number)
    successor, _ = a.export()
    assert successor == number
    tenant = a.view(successor, WRITE)
    tenant.fill(5)

    view.store(1, 2)
    assert b.nonzero(view.address, PAGE) == 2
    with fails(errno.EIO):
        view.own(READ, PAGE)
    assert "exporter is gone" in b.said()
    with fails(errno.ENOTRECOVERABLE):
        view.own(NONE)
    assert "its exporter" in b.said()
    view.store(2, 3)
    view.close()
    assert "munmap: stores to import 1" in b.said()
    b.unimport(imported)
    with fails(errno.ENODEV):
        b.import_(*desc)
    assert tenant.holds(5)


@slow
@pytest.mark.parametrize(("path", "strict"), [("direct", 0), ("direct", 1), ("wire", 0)])
@pytest.mark.parametrize("how", ["unexported", "killed"])
def test_an_export_that_is_gone_leaves_its_own_bytes_or_none(on, path, strict, how):
    a, b = on("a"), on("b", path=path, obmm_strict=strict)
    number, desc = a.export(2 * UNIT)
    home = a.view(number, WRITE, 2 * UNIT)
    home.fill(4)
    home.close()
    # None of its pages has been touched.
    held = b.view(b.import_(*desc), READ)
    if how == "killed":
        keepers.end(keeper_of("a"), signal.SIGKILL)
    else:
        a.unexport(number)
    assert held.holds(4)
    with fails(errno.EIO):
        b.mmap(held.fd, UNIT, READ, UNIT)
    held.own(NONE)
    with fails(errno.EIO):
        held.own(READ)
    with pytest.raises(EOFError):
        held.load()
    assert b.process.returncode == -signal.SIGSEGV


@slow
def test_a_write_back_that_timed_out_can_be_tried_again(on):
    a, b = on("a", path="wire"), on("b", path="wire", timeout=1)
    number, desc = a.export()
    view = b.view(b.import_(*desc), WRITE)
    view.fill(6)
    pid = keeper_of("a")
    stop(pid)
    try:
        with fails(errno.ENOTRECOVERABLE):
            view.own(NONE)
    finally:
        os.kill(pid, signal.SIGCONT)
    view.own(NONE)
    assert a.view(number, READ).holds(6)


@slow
@pytest.mark.parametrize("paused", ["a", "b"])
def test_a_write_back_outlasts_a_pause_of_either_keeper(on, paused):
    a, b = on("a", path="wire"), on("b", path="wire", timeout="")  # the default grace
    number, desc = a.export()
    view = b.view(b.import_(*desc), WRITE)
    view.fill(6)
    pid = keeper_of(paused)
    stop(pid)
    threading.Timer(PAUSE, os.kill, (pid, signal.SIGCONT)).start()
    view.own(NONE)
    assert a.view(number, READ).holds(6)


@slow
def test_mappings_of_a_keeper_that_was_killed(on):
    a = on("a")
    view = a.view(a.export()[0], WRITE)
    view.store(0, 8)
    keepers.end(keeper_of("a"), signal.SIGKILL)
    with fails(errno.EIO):
        view.own(READ)
    fresh = a.view(a.export()[0], READ)
    with fails(errno.EIO):
        view.own(READ)
    assert (view.load(), fresh.is_zero()) == (8, True)


@slow
def test_programs_that_start_together_share_one_host(on):
    with ThreadPoolExecutor() as threads:
        exports = threads.map(obmm.Puppet.export, [on("a") for _ in range(4)])
    assert sorted(number for number, _ in exports) == [1, 2, 3, 4]


@slow
def test_a_host_keeps_its_settings_while_it_has_regions(on):
    first, second = on("a", path="direct"), on("a", path="wire")
    number, _ = first.export()
    with fails(errno.ENODEV):
        second.export()
    assert "SOFTUB_PATH is 'wire'" in second.said()
    first.unexport(number)
    second.export()


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"python": ""}, errno.ENODEV, "use `softub run`"),
        ({"python": "/missing"}, errno.ENODEV, "cannot run SOFTUB_PYTHON"),
        ({"python": "/bin/false"}, errno.ENODEV, "died at its start"),
        ({"keeper": 'a"b'}, errno.EINVAL, "SOFTUB_KEEPER takes"),
        pytest.param({"path": "radio"}, errno.ENODEV, "radio", marks=slow),
    ],
)
def test_bad_settings_are_explained(on, settings, error, words):
    host = on("a", **settings)
    with fails(error):
        host.export()
    assert words in host.said()


def test_a_host_that_crashes_leaves_a_trace(on, tmp_path):
    on("a", log_dir=str(tmp_path)).export()
    pid = keeper_of("a")
    resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))
    keepers.end(pid, signal.SIGSEGV)
    log = tmp_path / f"softub-keeper-{_keeper.namespace()}-obmm-a.log"
    assert "Segmentation fault" in log.read_text()
