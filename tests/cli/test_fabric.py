"""`softub fabric`, and the other commands on a managed fabric."""

import json
import os
import runpy
import secrets
import shlex
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from support import urma_programs
from support.etcd import Etcd, free_ports
from support.managed import CLOS, assert_bytes_move, endpoints

import softub
import softub.fabric
from softub.fabric._live._start import bring_down

MANUAL = Path(__file__).parents[2] / "docs/reference/commands.md"


@pytest.fixture(scope="module")
def fabric():
    with softub.fabric.start(CLOS) as fabric:
        yield fabric


@pytest.fixture
def name():
    """For fabrics in the background, which are stopped after the test."""
    name = f"test-{secrets.token_hex(4)}"
    yield name
    for each in (name, f"{name}@left", f"{name}@right"):
        with suppress(softub.Error):
            bring_down(each)


def test_up_leaves_a_fabric_running_until_down(cli, name, tmp_path) -> None:
    cli.env["TMPDIR"] = str(tmp_path)
    result = json.loads(cli.output("fabric", "up", CLOS, "--name", name, "--json"))
    assert result["hosts"] == ["host0", "host1", "host2", "host3"]
    cli.env["SOFTUB_FABRIC"] = name
    with softub.fabric.connect(name) as fabric:
        user, home = fabric.open("host0"), fabric.open("host3", name="store")
        assert cli.output("fabric", "link", "leaf0", "spine1", "down").endswith("is down.\n")
        assert_bytes_move(user, home)
        ubfm = fabric.describe()["ubfm"]["pid"]
        shown = cli.output("fabric", "show")
    for expected in ("down: leaf0 to spine1", "0x000101", home.eid, "link_downs=1", "backup"):
        assert expected in shown
    assert "dropped" not in shown
    assert max(map(len, shown.splitlines())) <= 100

    assert cli.output("fabric", "down") == f"The fabric {name} has stopped.\n"
    assert not list(tmp_path.iterdir())
    assert cli.ends(result["pid"])
    assert cli.ends(ubfm)


@pytest.mark.slow
def test_show_and_link_give_json_and_suit_a_plain_terminal(cli, fabric) -> None:
    cli.env |= {"SOFTUB_FABRIC": fabric.name, "PYTHONIOENCODING": "ascii"}
    cut = json.loads(cli.output("fabric", "link", "host3", "leaf1", "down", "--json"))
    assert (cut["up"], cut["unreachable"]) == (False, ["host3"])
    shown = cli.output("fabric", "show")
    assert "out of reach" in shown
    assert "?" not in shown
    assert "cannot reach" not in cli.output("fabric", "link", "host3", "leaf1", "up")
    found = json.loads(cli.output("fabric", "show", "--json"))
    assert found["routes"] == fabric.describe()["routes"]
    assert found["counters"]["host3"]["link_downs"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("fabric up star:hosts=2", 1, "running on this host already"),
        ("fabric up absent.toml", 1, "cannot load topology absent.toml"),
        ("fabric up star:hosts=2 --part left", 1, "both a part and the URL"),
        ("fabric show --name never-started", 1, "no fabric named 'never-started'"),
        ("fabric down --name a/b", 1, "a fabric's name must be"),
        ("fabric link host0 spine0 down", 1, "host0 has cables to leaf0"),
        ("run -- true", 1, "the hosts here are host0, host1, host2, host3"),
        ("run --node host0 --faults loss=0.1 -- true", 1, "faults belong to links"),
        ("run --fabric= --name store -- true", 2, "add --node"),
        ("perf read_lat --fabric= --peer-node host1", 2, "goes with --node"),
        ("perf read_lat --node host0 --peer-node leaf0", 1, "no host 'leaf0'"),
    ],
)
def test_a_mistake_gets_one_line(cli, fabric, command: str, status: int, message: str) -> None:
    cli.env["SOFTUB_FABRIC"] = fabric.name
    assert message in cli.failure(*command.split(), status=status)


def test_node_alone_means_the_default_fabric(cli) -> None:
    found = json.loads(cli.output("env", "--node", "host3", "--partition", "red", "--json"))
    placed = [found[f"SOFTUB_{key}"] for key in ("FABRIC", "NODE", "PARTITION")]
    assert placed == ["default", "host3", "red"]


@pytest.mark.slow
def test_a_c_program_runs_on_a_node(cli, fabric, tmp_path, monkeypatch) -> None:
    program = urma_programs.build(tmp_path / "peer", [urma_programs.PROGRAMS / "python_peer.c"])
    exchange = runpy.run_path(str(urma_programs.PROGRAMS / "python_peer.py"))["exchange"]
    for key, value in {"FABRIC": fabric.name, "NODE": "host0", "PARTITION": "red"}.items():
        monkeypatch.setenv(f"SOFTUB_{key}", value)
    options = f"--fabric {fabric.name} --node host3 --name in-c --partition red --timeout 30"
    before = fabric.counters("host3")["bytes_sent"]
    c_end = cli.start("run", *options.split(), "--", program)
    assert exchange(c_end.stdout.buffer, c_end.stdin.buffer) == "wire"
    assert c_end.wait(urma_programs.DEADLINE) == 0
    assert fabric.counters("host3")["bytes_sent"] - before > 200_000
    assert endpoints(fabric)["in-c"]["partition"] == "red"


@pytest.mark.slow
def test_perf_crosses_the_switches_to_its_own_peer_or_to_a_server(cli, fabric) -> None:
    cli.env["SOFTUB_FABRIC"] = fabric.name
    before = fabric.counters()
    test = "perf write_bw -n 100 -s 64K --node host0 --name meter --partition lab"
    cli.output(*test.split())
    (port,) = free_ports(1)
    server = cli.start("perf", "--listen", "-P", port, "--node", "host2", "--partition", "lab")
    cli.output(*test.split(), "-S", "127.0.0.1", "-P", port)
    assert server.wait(urma_programs.DEADLINE) == 0
    for host in ("host3", "host2"):
        assert fabric.counters(host)["bytes_received"] - before[host]["bytes_received"] > 100 << 16


@pytest.mark.slow
def test_two_parts_share_a_host_and_either_brings_both_down(cli, name, tmp_path) -> None:
    topology = tmp_path / "pod.toml"
    ports = free_ports(2)
    topology.write_text(f"""
        shape = "{CLOS}"
        parts.left = {{ address = "127.0.0.1:{ports[0]}", nodes = ["host0", "host1", "*f0", "s*"] }}
        parts.right = {{ address = "127.0.0.1:{ports[1]}", nodes = ["host2", "host3", "leaf1"] }}
    """)
    left, right = f"{name}@left", f"{name}@right"
    with Etcd(tmp_path) as etcd:
        up = "fabric", "up", topology, "--etcd", etcd.url, "--json"
        starting = [cli.start(*up, "--name", n, "--part", n.split("@")[1]) for n in (left, right)]
        said = [process.communicate(timeout=60) for process in starting]
        assert [errors for _, errors in said] == ["", ""]
        assert "already in use" in cli.failure(*up, "--name", name, "--part", "left")
        with softub.fabric.connect(left) as one, softub.fabric.connect(right) as other:
            one.settle()
            assert_bytes_move(one.open("host0"), other.open("host3"), 1 << 20)
        assert "part left" in cli.output("fabric", "show", "--name", right)
        cli.output("fabric", "down", "--name", right)
        assert all(cli.ends(json.loads(out)["pid"]) for out, _ in said)


@pytest.mark.slow
def test_the_example_in_the_manual_runs(cli, name) -> None:
    cli.env["SOFTUB_FABRIC"] = name
    example = MANUAL.read_text().partition("## softub fabric\n\n```sh\n")[2].partition("```")[0]
    said = [cli.output(*shlex.split(line, comments=True)[1:]) for line in example.splitlines()]
    assert len(said) >= 4
    assert said[-1].endswith("has stopped.\n")


@pytest.mark.parametrize("trouble", [False, True])
def test_a_fabric_with_no_log_option_logs_only_its_failures(cli, name, tmp_path, trouble) -> None:
    logs = cli.env["SOFTUB_LOG_DIR"] = tmp_path / "logs"
    cli.output("fabric", "up", CLOS, "--fabric", name)
    with softub.fabric.connect(name) as fabric:
        found = fabric.describe()
        if trouble:
            os.kill(found["ubfm"]["pid"], signal.SIGKILL)
            assert cli.ends(found["ubfm"]["pid"])
        fabric.link_down("leaf0", "spine1")
    cli.output("fabric", "down", "--fabric", name)
    assert cli.ends(found["pid"])
    if trouble:
        (line,) = (logs / f"softub-fabric-{name}.log").read_text().splitlines()
        assert f"process {found['ubfm']['pid']}, has ended" in line
    else:
        assert not list(logs.iterdir())


def test_a_fabric_in_the_background_keeps_a_log_of_bounded_size(cli, name, tmp_path) -> None:
    log = tmp_path / "fabric.log"
    assert "cannot write the log" in cli.failure("fabric", "up", CLOS, "--log", tmp_path)
    cli.output("fabric", "up", CLOS, "--fabric", name, "--log", log)
    with softub.fabric.connect(name) as fabric:
        fabric.link_down("leaf0", "spine1")
        ubfm = fabric.describe()["ubfm"]["pid"]
        os.kill(ubfm, signal.SIGKILL)
        assert cli.ends(ubfm)
        fabric.settle()
    for event in ("is up", "leaf0 and spine1 is down", f"process {ubfm}, has ended", "leads"):
        assert event in log.read_text()
    os.truncate(log, 16 << 20)
    cli.output("fabric", "down", "--fabric", name)
    assert log.read_text().endswith("is stopping\n")
    assert log.stat().st_size < 1000
