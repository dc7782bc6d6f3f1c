"""Sweeps on a real Ray."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from support.cases import EXAMPLES, sim, write_case
from support.ray_hosts import isolated, needs_ray

import softub

pytestmark = needs_ray

HEAD = """
import sys, ray
cluster = ray.init(
    address="local", num_cpus=2, num_gpus=0, include_dashboard=False,
    object_store_memory=100 << 20, _temp_dir=sys.argv[1],
)
print(cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


@pytest.fixture(scope="module")
def sweep():
    """Runs `softub sim sweep --ray` on a cluster, and returns the points."""
    with isolated() as (host, env):

        def run(*args, status=0):
            line = ("sweep", *args, "--ray", address, "--json")
            return json.loads(sim(*line, status=status, inside=host.prefix, env=env).stdout)[
                "points"
            ]

        command = [*host.prefix, sys.executable, "-c", HEAD, env["HOME"]]
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        with subprocess.Popen(command, env=env, text=True, process_group=0, **pipes) as head:
            try:
                address = head.stdout.readline().strip()
                assert address.startswith("127.0.0.1:")
                yield run
                head.communicate(timeout=30)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(head.pid, signal.SIGKILL)


def test_a_scenario_gives_what_it_gives_here_and_a_failed_point_loses_no_other(sweep, tmp_path):
    incast = EXAMPLES / "incast.toml"
    points = sweep(incast, "--set", "workload.size=64KiB,huge,128KiB", "--out", tmp_path, status=1)
    assert "workload.size: must be a number" in points.pop(1)["error"]
    for point in points:
        assert point["makespan_us"] == softub.sim.run(incast, changes=point["set"]).makespan_us
        assert (tmp_path / point["folder"] / "report.html").exists()


def test_a_case_folder_travels_with_its_points(sweep, tmp_path):
    case = write_case(tmp_path / "case")
    gaps = "UbPort::UbInterframeGap=0ns,90ns"
    quick, slow = sweep(case, "--set", gaps, "--out", tmp_path / "out", "--no-report")
    assert quick["makespan_us"] == softub.sim.run(case).makespan_us < slow["makespan_us"]
