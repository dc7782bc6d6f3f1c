"""The benchmarks between two hosts, less those whose peers must be installed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import namespaces
from support.processes import run_script

pytestmark = [pytest.mark.slow, pytest.mark.unsanitized]


@pytest.fixture(autouse=True)
def _needs_namespaces():
    if reason := namespaces.unavailable():
        pytest.skip(reason)


def run(*patterns, status=0, env=None):
    only = [f"--only={pattern}" for pattern in patterns]
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "--json", "--rounds=1", *only],
        cwd=Path(__file__).parents[2],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def in_each_end(folder, code, program="benchmarks.ends"):
    """Variables that run `code` in the program of each host, before it starts."""
    script = f"import sys\nif {program!r} in sys.orig_argv:\n    exec({code!r})\n"
    (folder / "sitecustomize.py").write_text(script)
    return {"PYTHONPATH": str(folder)}


@pytest.mark.parametrize(
    "pattern", ["hosts: 1 MiB read vs TLS", "8 writers*212992", "managed fabric, 8 B"]
)
def test_a_row_gives_a_ratio(pattern):
    (row,) = run(pattern)["rows"]
    assert row["ratio"]["median"] > 0


def test_neither_flow_gets_more_than_the_bottleneck():
    ours, tcp, resent = (row["softub"]["median"] for row in run("shared with TCP, 5 ms")["rows"])
    assert 0 < ours < 100
    assert 0 < tcp < 100
    assert 0 <= resent < 100


def test_the_long_link_holds_tcp_to_a_send_buffer_for_each_round_trip():
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        pytest.skip("needs /dev/net/tun")
    buffer = int(Path("/proc/sys/net/ipv4/tcp_wmem").read_text().split()[-1])
    (row,) = run("10 ms round trip")["rows"]
    assert 0 < row["peer"]["median"] * 1e9 < 1.1 * buffer / 0.01


def test_only_the_tcp_setting_reaches_softub(tmp_path):
    check = "import os; os.environ['SOFTUB_TCP'] == '0' or os._exit(1)"
    env = in_each_end(tmp_path, f"{check}; 'SOFTUB_FAULTS' in os.environ and os._exit(1)")
    env |= {"SOFTUB_FAULTS": "loss=1"}
    row = "8 writers*212992"
    assert run(row, env=env | {"SOFTUB_TCP": "0"})["setting"]["SOFTUB_TCP"] == "0"
    run(row, env=env | {"SOFTUB_TCP": "1"}, status=1)


def test_wrong_bytes_fail_only_their_own_row(tmp_path):
    garble = (
        "import ssl; send = ssl.SSLSocket.sendall; ssl.SSLSocket.sendall = "
        "lambda self, data, send=send: send(self, bytes(len(data)))"
    )
    env = in_each_end(tmp_path, garble)
    tls, tcp = run("hosts: 1 MiB write vs TLS", "8 writers*212992", env=env, status=1)["rows"]
    assert "do not hold the same bytes" in tls["error"]
    assert tcp["error"] is None


def sample_stores(pattern, env=None):
    """softub's side alone, of the rows with 100 objects."""
    script = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parents[2])!r})
        from benchmarks import command, namespace, store_rows
        namespace.enter()
        for row in command.select(store_rows.ROWS, ["100 objects, {pattern} vs Mooncake"]):
            print(row.ours.forms["defaults"](row.work, None))
    """
    return run_script(script, env=env)


def test_each_interface_of_the_store_gives_a_figure():
    done = sample_stores("*64 x 16 KiB*")
    assert done.returncode == 0, done.stderr
    assert [float(cost) > 0 for cost in done.stdout.split()] == [True] * 9


def test_a_hit_that_moves_no_bytes_fails_its_row(tmp_path):
    lie = "import softub; softub.store.Store.get_many = lambda self, keys, outs: [True] * len(keys)"
    done = sample_stores("hit of 1 x 16 KiB", in_each_end(tmp_path, lie, "benchmarks.stores"))
    assert "did not give the bytes that were put" in done.stderr
