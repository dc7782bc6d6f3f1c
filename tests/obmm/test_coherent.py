"""Mappings with O_SYNC, which see one memory on every host."""

import errno
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import keepers, namespaces
from support.keys import KeyFile
from support.obmm import NONE, PAGE, READ, UNIT, WRITE, keeper_of
from support.processes import wait_until
from support.urma_programs import on_both_paths

import softub

slow = pytest.mark.slow
SYNC = os.O_RDWR | os.O_SYNC


@pytest.fixture(params=["1", "0"], ids=["userfaultfd", "protection"], autouse=True)
def _pager(request, monkeypatch):
    monkeypatch.setenv("SOFTUB_USERFAULTFD", request.param)


def share(exporter, *importers):
    """The exporter's mapping of a new export, and then each importer's."""
    number, desc = exporter.export()
    views = [exporter.view(number, WRITE, flags=SYNC)]
    return views + [each.view(each.import_(*desc), WRITE, flags=SYNC) for each in importers]


def contend(views, rounds=100):
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda view: view.puppet.contend(view.address, rounds, len(views)), views))
    for view in views:
        counters = [view.puppet.word(view.address + PAGE + at) for at in (0, 8)]
        assert counters == [rounds * len(views)] * 2
    for seed, view in enumerate(views):
        view.fill(seed, seed, step=len(views))
    for view in views:
        assert all(view.holds(seed, seed, step=len(views)) for seed in range(len(views)))
        assert view.puppet.said() == ""


def maps_of(puppet):
    return Path(f"/proc/{puppet.process.pid}/maps").read_text()


def is_shared_memory(view):
    lines = maps_of(view.puppet).splitlines()
    (line,) = (line for line in lines if line.startswith(f"{view.address:x}-"))
    return " rw-s " in line and "softub-window" not in line


def ends(puppet, how):
    with pytest.raises(EOFError):
        getattr(puppet, how)()
    return puppet.process.returncode


def dies_of_sigbus(view):
    def is_dead():
        try:
            # It may go on with what it has until it hears.
            assert view.load(1) == 7
        except EOFError:
            return True
        return False

    wait_until(is_dead)
    assert view.puppet.process.returncode == -signal.SIGBUS
    (line,) = view.puppet.said().splitlines()
    return line


def test_atomics_and_locks_work_between_direct_and_wire_hosts(on):
    contend(share(on("a"), on("a"), on("b", path="wire")))


@slow
def test_they_work_on_three_keyed_hosts_that_lose_packets(on, spawn, tmp_path):
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    key = KeyFile(tmp_path / "fabric.key")
    with namespaces.bridged_hosts(2) as hosts:
        try:
            for host in hosts:
                host.drop_udp(1)
            puppets = [on("default", host.prefix, address=host.address, key=key) for host in hosts]
            views = share(*puppets)
            contend(views)
            views[2].fill(9)
            assert ends(puppets[2], "exit") == 0
            assert views[0].holds(9)
            assert all(host.dropped() > 0 for host in hosts)
        finally:
            for host in hosts:
                host.adopt(spawn()).call(keepers.end_all)


@slow
def test_they_work_across_a_managed_fabric(on):
    with softub.fabric.start("clos:hosts=4,leaves=2,spines=2") as fabric:
        contend(share(*(on("", fabric=fabric.name, node=f"host{n}") for n in (0, 3))), rounds=20)
        keepers.end_all()


def test_it_is_plain_shared_memory_unless_a_host_maps_it_over_the_wire(on):
    a, b, far = on("a"), on("b"), on("far", path="wire")
    number, desc = a.export(2 * UNIT)
    home = a.view(number, WRITE, 2 * UNIT, SYNC)
    near = b.view(b.import_(*desc), WRITE, 2 * UNIT, SYNC)
    imported = far.import_(desc.addr + UNIT, UNIT, *desc[2:])
    assert (is_shared_memory(home), is_shared_memory(near)) == (True, True)

    home.store(UNIT, 1)
    away = far.view(imported, WRITE, flags=SYNC)
    assert away.load() == 1
    away.store(0, 2)
    assert (near.load(UNIT), is_shared_memory(near)) == (2, False)
    away.close()
    wait_until(lambda: home.load(UNIT) == 2 and is_shared_memory(home))


def test_a_program_without_o_sync_does_not_load_the_core(on):
    a = on("a")
    number, _ = a.export()
    a.view(number, WRITE).close()
    assert "libsoftub.so" not in maps_of(a)
    threads = Path(f"/proc/{a.process.pid}/task")
    a.view(number, WRITE, flags=SYNC).close()
    assert "libsoftub.so" in maps_of(a)
    wait_until(lambda: len(list(threads.iterdir())) == 1)


@pytest.mark.parametrize(
    "how", ["munmap", pytest.param("exit", marks=slow), pytest.param("exit_at_once", marks=slow)]
)
def test_stores_are_home_once_a_mapping_has_ended(on, how):
    a, b = on("a"), on("b", path="wire")
    number, desc = a.export()
    # These loads ask no cache for its pages.
    home = a.view(number, READ)
    away = b.view(b.import_(*desc), WRITE, flags=SYNC)
    away.fill(3)
    if how == "munmap":
        away.close()
    else:
        assert ends(b, how) == 0
    assert home.holds(3)
    assert b.said() == ""


@slow
def test_strict_mode_explains_its_own_faults_only(on):
    a, b = on("a"), on("b", path="wire", obmm_strict=1)
    _, before = share(a, b)
    owned = b.view(b.export()[0], READ)
    home, after = share(a, b)
    for view in (before, after):
        view.fill(2)
    assert (before.holds(2), home.holds(2), b.said()) == (True, True, "")
    before.close()
    after.close()
    with pytest.raises(EOFError, match="where this process holds PROT_READ"):
        owned.store(0, 1)
    assert b.process.returncode == -signal.SIGSEGV


@slow
def test_a_process_exits_cleanly_while_a_thread_keeps_storing(on):
    home, away = share(on("a"), on("b", path="wire"))
    away.puppet.keep_adding(away.address)
    wait_until(lambda: home.puppet.word(home.address) > 0)
    seen = home.puppet.word(home.address)
    assert (ends(away.puppet, "exit"), away.puppet.said()) == (0, "")
    assert home.puppet.word(home.address) >= seen


@slow
@pytest.mark.parametrize("call", ["munmap", "exit"])
def test_stores_that_cannot_be_written_back_are_reported(on, call):
    _, away = share(on("a"), on("b", path="wire"))
    pid = keeper_of("a")
    away.store(0, 1)
    keepers.end(pid, signal.SIGKILL)
    away.close() if call == "munmap" else ends(away.puppet, "exit")
    (line,) = away.puppet.said().splitlines()
    assert f"{call}: stores to /dev/obmm_shmdev1 did not reach its exporter" in line


@slow
@on_both_paths
@pytest.mark.parametrize("how", ["unexported", "killed"])
def test_an_export_that_is_gone_gives_sigbus(on, path, how):
    a, b, late = on("a"), on("b", path=path), on("b", path=path)
    number, desc = a.export()
    home = a.view(number, WRITE)
    home.store(1, 7)
    home.close()
    imported = b.import_(*desc)
    away = b.view(imported, READ, flags=SYNC)
    assert away.load(1) == 7
    if how == "killed":
        keepers.end(keeper_of("a"), signal.SIGKILL)
    else:
        a.unexport(number)
    with pytest.raises(OSError, match="cannot be mapped with O_SYNC") as refusal:
        late.view(imported, READ, flags=SYNC)
    assert refusal.value.errno == errno.EIO
    assert ("has gone" if how == "killed" else "freed the memory") in dies_of_sigbus(away)


@slow
def test_pages_that_a_killed_process_could_store_to_give_sigbus(on):
    home, away = share(on("a"), on("b", path="wire"))
    home.store(UNIT - 1, 5)
    away.store(1, 7)
    away.puppet.kill()
    assert home.load(UNIT - 1) == 5
    assert "poisoned" in dies_of_sigbus(home)


@pytest.mark.parametrize("owner", ["exporter", pytest.param("importer", marks=slow)])
def test_ownership_works_against_o_sync_on_another_host(on, owner):
    a, b = on("a"), on("b", path="wire")
    number, desc = a.export()
    owned = a.view(number if owner == "exporter" else a.import_(*desc))
    away = b.view(b.import_(*desc), WRITE, flags=SYNC)
    for seed in (1, 3):
        away.fill(seed)
        owned.own(WRITE)
        assert owned.holds(seed)
        owned.fill(seed + 1)
        owned.own(NONE)
        assert away.holds(seed + 1)
