import json
import os
import signal

import pytest

from softub._core import Settings
from softub.cli._deadlines import with_short_timeout

TESTS = [f"{op}_{kind}" for op in ("write", "read", "send", "atomic") for kind in ("lat", "bw")]


def perf(cli, options: str) -> dict:
    result = json.loads(cli.output("perf", "--json", *options.split()))
    assert result["verified"]
    return result


@pytest.mark.parametrize("path", ["direct", "wire"])
@pytest.mark.parametrize("test", TESTS)
def test_every_test_runs_on_both_paths(cli, test: str, path: str) -> None:
    result = perf(cli, f"{test} -n 150 --path {path}")
    (row,) = result["results"]
    assert (result["test"], result["path"], row["iterations"]) == (test, path, 150)
    if test.endswith("_lat"):
        assert 0 < row["t_min_us"] <= row["t_median_us"] <= row["p99_us"] <= row["t_max_us"]
    else:
        assert 0 < row["bw_average_mib_s"] <= row["bw_peak_mib_s"]
        assert row["bw_average_mib_s"] * 2**20 == pytest.approx(
            row["msg_rate_mpps"] * 1e6 * row["bytes"]
        )


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ("send_lat -a -n 5", [1 << n for n in range(1, 17)]),
        ("write_bw -a -s 20 -D 0.01 -T 1 --heap", [2, 4, 8, 16, 20]),
        ("read_bw -s 3MiB -n 3 --heap", [3 << 20]),
        ("atomic_lat -A cas -D 0.01", [8]),
    ],
)
def test_sizes_and_limits(cli, options: str, sizes: list[int]) -> None:
    result = perf(cli, options)
    assert [row["bytes"] for row in result["results"]] == sizes
    assert (result["memory"] == "heap") == ("--heap" in options or "send" in options)


@pytest.mark.parametrize("test", ["atomic_bw -A cas", "send_bw -s 5K"])
def test_faults_happen_and_the_data_survives(cli, test: str) -> None:
    result = perf(cli, f"{test} -n 500 --faults loss=0.05,reorder=0.05,duplicate=0.05,seed=1")
    assert result["path"] == "wire"
    assert result["counters"]["faults_lost"] > 0
    assert result["counters"]["retransmits"] > 0


def test_its_timeout_is_short_unless_one_is_given(monkeypatch):
    for given, variable, expected in (None, "", 15), (90, "", 90), (None, "70", 70):
        monkeypatch.setenv("SOFTUB_TIMEOUT", variable)
        with with_short_timeout(Settings(timeout=given)).open() as device:
            assert device.timeout == expected


def test_the_table_has_urma_perftests_columns_and_explains_itself(cli) -> None:
    text = " ".join(cli.output("perf", "send_lat", "-n", 5).split())
    assert (
        "bytes iterations t_min[us] t_max[us] t_median[us] t_avg[us] t_stdev[us] "
        "99%[us] 99.9%[us] 99.99%[us] 99.999%[us] 2 5 "
    ) in text
    assert "Path direct" in text
    assert "half a ping-pong" in text


@pytest.mark.parametrize(
    ("test", "sabotage"),
    [
        ("write_lat", "softub.RemoteSegment.write = lambda *args: None"),
        ("read_lat", "softub.RemoteSegment.read_into = lambda *args: None"),
        ("atomic_lat", "softub.RemoteSegment.fetch_add = lambda *args: 0"),
        (
            "send_bw",
            "send = softub.Jetty.post_send\n"
            "softub.Jetty.post_send = lambda j, to, data, **k: send(j, to, bytes(len(data)), **k)",
        ),
    ],
    ids=["write", "read", "atomic", "send"],
)
def test_wrong_bytes_fail_the_run(cli, test: str, sabotage: str) -> None:
    cli.sabotage(sabotage)
    assert "the check failed" in cli.failure("perf", test, "-n", 5)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("", 2, "name a test"),
        ("write_bw -s lots", 2, "--size must be a number and a unit"),
        ("send_bw -s 65K", 2, "from 1 to 65,536"),
        ("write_bw -D nan", 2, "positive number"),
        ("write_bw -n 5 -D 1", 2, "not both"),
        ("read_lat -T 4", 2, "one request in flight"),
        ("write_bw --faults los=1", 1, "no fault 'los'"),
    ],
)
def test_bad_options_get_one_line(cli, options: str, status: int, message: str) -> None:
    assert message in cli.failure("perf", *options.split(), status=status)


def test_a_killed_peer_ends_the_run(cli) -> None:
    process = cli.start("perf", "send_lat", "-D", 60, "--timeout", 0.5)
    assert process.stdout.readline().startswith("Test")
    os.kill(cli.child_of(process), signal.SIGKILL)
    assert "peer" in cli.last_words(process)


@pytest.mark.parametrize("test", ["write_bw", "send_bw"])
def test_the_peer_leaves_when_the_command_is_killed(cli, test: str) -> None:
    process = cli.start("perf", test, "-D", 60)
    assert process.stdout.readline().startswith("Test")
    child = cli.child_of(process)
    process.kill()
    assert cli.ends(child)
