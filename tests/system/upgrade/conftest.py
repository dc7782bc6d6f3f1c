"""What the first release stored or left running must work with this code.

Both sides use only documented names, so these tests hold through any redesign.
"""

import os
import secrets
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from support.etcd import Etcd
from support.release import PYTHON, Release, release_command


@pytest.fixture(autouse=True)
def private(monkeypatch, tmp_path):
    """Gives the test its own lenders and default pool directory, and removes them afterwards."""
    if not PYTHON:
        pytest.skip("`make test-upgrade` runs it")
    name = f"upgrade-{secrets.token_hex(6)}"
    monkeypatch.setenv("SOFTUB_KEEPER", name)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    yield
    # Daemons leave their parents, but keep the environment that they were started with.
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if f"SOFTUB_KEEPER={name}".encode() in environment.read_bytes().split(b"\0"):
                os.kill(int(environment.parent.name), signal.SIGKILL)
    for file in Path(f"/tmp/softub-{os.geteuid()}").glob(f"*{name}*"):
        file.unlink()


@pytest.fixture
def release(private):
    with Release() as process:
        yield process


@pytest.fixture
def key_file(tmp_path):
    path = tmp_path / "fabric.key"
    release_command("keygen", path, "--rekey", "1MiB")
    return str(path)


@pytest.fixture(params=["plain", "keyed"])
def key(request, key_file):
    return key_file if request.param == "keyed" else ""


@pytest.fixture
def etcd_server(tmp_path):
    with Etcd(tmp_path / "etcd") as server:
        yield server


@pytest.fixture
def etcd(etcd_server):
    return etcd_server.url
