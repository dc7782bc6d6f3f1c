"""Processes of the release and current ones that call each other."""

import json
import secrets
import subprocess
import sys
from pathlib import Path

import pytest
from support.live import has_ended, pids_of
from support.managed import CLOS
from support.processes import MAX_WAIT, wait_until
from support.release import PYTHON, current_command, release_command

import softub.fabric
from softub.memory import Pool
from softub.transfer import TransferEngine


def test_a_fabric_that_the_release_started_is_used_and_stopped(release):
    name = f"upgrade-{secrets.token_hex(6)}"
    release("import softub.fabric; fabric = softub.fabric.start(shape, name=n)", shape=CLOS, n=name)
    with softub.fabric.connect(name) as fabric:
        pids = pids_of(fabric)
        segment = fabric.open("host3").alloc(8)
        fabric.link_down("leaf0", "spine0")
        fabric.open("host0").import_segment(segment.grant()).write(b"current!")
        assert bytes(segment.buffer) == b"current!"
    current_command("fabric", "down", "--fabric", name)
    wait_until(lambda: all(map(has_ended, pids)))


def test_the_release_resizes_lists_and_drains_a_current_lender(release, tmp_path):
    store = str(tmp_path / "pool.db")
    with Pool(store=store) as pool:
        pool.lend("4MiB", "new")
        with pool.alloc(8, "kept") as region:
            region.write(b"current!")
        release("pool = softub.memory.Pool(store=store); pool.lend('8MiB', 'new')", store=store)
        release("pool.lend('4MiB', 'old')")
        listed = json.loads(release_command("pool", "list", "--store", store, "--json"))
        assert {each["name"]: each["size"] >> 20 for each in listed["lenders"]} == {
            "new": 8,
            "old": 4,
        }
        release_command("pool", "drain", "new", "--store", store)
        assert [each["name"] for each in pool.describe()["lenders"]] == ["old"]
        assert pool.open("kept").read(8) == b"current!"


def test_engines_of_two_versions_refuse_each_other(release, key, caplog):
    with TransferEngine(key=key) as engine:
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        port, said = release(
            """
            import io, logging, softub.transfer
            logging.basicConfig(stream=(said := io.StringIO()))
            engine = softub.transfer.TransferEngine(key=key)
            engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
            assert engine.send_probe(f"127.0.0.1:{port}") < 0
            engine.get_rpc_port(), said.getvalue()
            """,
            key=key,
            port=engine.get_rpc_port(),
        )
        assert "has handshake version 2, not 1" in said
        assert engine.send_probe(f"127.0.0.1:{port}") < 0
        assert "speaks version 1 of softub's transfer protocol, not 2" in caplog.text


@pytest.mark.parametrize("release_listens", [True, False])
def test_perf_of_two_versions_says_so(key, release_listens):
    pythons = (PYTHON, sys.executable) if release_listens else (sys.executable, PYTHON)
    listening, calling = (
        [Path(each).with_name("softub"), "perf", "--key", key] for each in pythons
    )
    listening += ["--listen", "-P", "0"]
    with subprocess.Popen(listening, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = server.stderr.readline().split(":")[-1].strip()
            calling += ["write_lat", "-S", "127.0.0.1", "-P", port]
            done = subprocess.run(calling, capture_output=True, text=True, timeout=MAX_WAIT)
            assert "run the same softub at both ends" in done.stderr
        finally:
            server.kill()
