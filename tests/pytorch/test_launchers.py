"""torchrun and Ray. Both listen on every interface, so they run in namespaces of their own."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from support import namespaces
from support.manual import examples
from support.torch_ranks import import_torch

import_torch()

TESTS = Path(__file__).parents[1]
SCRIPT = TESTS / "support" / "torch_training.py"

UNTRUSTED = """
import softub.torch, torch.distributed as dist
try:
    dist.init_process_group("ub")
except softub.InvalidSetting as error:
    print(error)
"""

CARELESS = """
import os, softub.torch, torch, torch.distributed as dist
dist.init_process_group("cpu:ub")
dist.irecv(torch.ones(1), 1 - dist.get_rank())
if (child := os.fork()) == 0:
    raise SystemExit
assert os.waitpid(child, 0)[1] == 0
dist.all_reduce(data := torch.ones(1), async_op=True).get_future().wait()
print(data.item())
"""

# torch's saving process forms a gloo group, whose store listens on every interface.
IN_A_PROCESS = """
import softub.torch, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

dist.init_process_group("ub", "tcp://127.0.0.1:29500", rank=0, world_size=1)
with softub.memory.Pool() as pool, softub.torch.Checkpoints("job", pool) as series:
    pool.lend("16MiB", "a")
    try:
        for step in (1, 2):
            dcp.async_save(
                {"a": torch.full([2], step)},
                storage_writer=series.writer(),
                async_checkpointer_type=AsyncCheckpointerType.PROCESS,
            ).result()
        dcp.load(got := {"a": torch.zeros(2)}, storage_reader=series.reader())
        print(got["a"].tolist(), [each.id for each in series.list()])
    finally:
        pool.drain("a", force=True)
"""

ACTORS = """
import json, os, sys, ray

@ray.remote(num_cpus=0)
class Worker:
    def train(self, rank, path, port):
        import torch.distributed as dist
        from support.torch_training import train_ddp
        os.environ["SOFTUB_PATH"] = path
        dist.init_process_group("ub", f"tcp://127.0.0.1:{port}", rank=rank, world_size=3)
        report = {"gloo": train_ddp(dist.new_group(backend="gloo")), "ub": train_ddp()}
        from pytorch.test_collectives import compare, every_form
        compare(every_form)
        return report

    def leave(self):
        sys.modules["torch.distributed"].destroy_process_group()

    def barrier(self):
        sys.modules["torch.distributed"].barrier()

ray.init(
    address="local", num_cpus=1, num_gpus=0, include_dashboard=False,
    object_store_memory=100 << 20, _temp_dir=sys.argv[1], log_to_driver=False,
)
workers = [Worker.remote() for _ in range(3)]
reports = ray.get([each.train.remote(n, "direct", 29500) for n, each in enumerate(workers)])
ray.get([each.leave.remote() for each in workers])
reports += ray.get([each.train.remote(n, "wire", 29501) for n, each in enumerate(workers)])
waiting, errors = [each.barrier.remote() for each in workers[:2]], []
ray.kill(workers[2])
for each in waiting:
    try:
        ray.get(each)
    except ray.exceptions.RayTaskError as error:
        errors.append(type(error.cause).__name__)
print(json.dumps([reports, errors]))
ray.shutdown()
"""


@pytest.fixture
def alone(spawn):
    """A host with only loopback."""
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    host = namespaces.Host(spawn(), "127.0.0.1")
    host.run("ip link set lo up")
    return host


@contextmanager
def launched(host, *arguments, **settings):
    link = "lo" if host.address == "127.0.0.1" else "eth0"
    env = os.environ | {"GLOO_SOCKET_IFNAME": link, "OMP_NUM_THREADS": "1"} | settings
    command = [*host.prefix, sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, process_group=0) as process:
        try:
            yield process
        finally:
            # torchrun's workers have sessions of their own, and it ends them when it is asked to.
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(40)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def output_of(process):
    output, _ = process.communicate(timeout=220)
    assert process.returncode == 0
    return output.decode()


def torchrun(hosts, each, folder, *paths, **settings):
    """Each rank's report, once its losses on each path are seen to be gloo's."""
    with ExitStack() as stack:
        agents = []
        for node, host in enumerate(hosts):
            place = f"--nnodes={len(hosts)}", f"--node-rank={node}", f"--nproc-per-node={each}"
            master = f"--master-addr={hosts[0].address}"
            line = "-m", "torch.distributed.run", *place, master, SCRIPT, folder, *paths
            agents.append(stack.enter_context(launched(host, *line, **settings)))
        for agent in agents:
            output_of(agent)
    ranks = range(each * len(hosts))
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in ranks]
    for report in reports:
        expected = report["gloo"]["losses"]
        assert expected[-1] < expected[0] / 2
        for path in paths:
            assert report[path]["losses"] == pytest.approx(expected, rel=1e-4)
    return reports


@pytest.mark.timeout(240)
@pytest.mark.parametrize("size", [2, 4])
def test_ddp_under_torchrun_has_the_losses_of_gloo(alone, tmp_path, size):
    for report in torchrun([alone], size, tmp_path, "direct", "wire"):
        assert report["wire"]["bytes_sent"] > 300_000 > report["direct"]["bytes_sent"]


@pytest.mark.timeout(240)
@pytest.mark.parametrize(("each", "keyed"), [(1, False), (2, True)])
def test_across_hosts_trust_or_a_key_is_the_only_setting(hosts, tmp_path, each, keyed):
    key = str(tmp_path / "key")
    if keyed:
        subprocess.run([sys.executable, "-m", "softub", "keygen", key], check=True)
    settings = {"SOFTUB_KEY": key} if keyed else {"SOFTUB_TRUSTED": "1"}
    for rank, report in enumerate(torchrun(hosts, each, tmp_path, "auto", **settings)):
        assert report["auto"]["address"].startswith(hosts[rank // each].address + ":")


def test_without_it_every_rank_says_so(hosts):
    # The first knows the store by a loopback address, as when /etc/hosts gives its name one.
    common = {"WORLD_SIZE": "2", "MASTER_PORT": "29500"}
    first = common | {"RANK": "0", "MASTER_ADDR": "127.0.1.1"}
    second = common | {"RANK": "1", "MASTER_ADDR": hosts[0].address, "SOFTUB_TRUSTED": "1"}
    with (
        launched(hosts[0], "-c", UNTRUSTED, **first) as a,
        launched(hosts[1], "-c", UNTRUSTED, **second) as b,
    ):
        for message in map(output_of, (a, b)):
            assert "it must listen on 192.0.2.1," in message
            assert "set SOFTUB_KEY" in message
            assert message.endswith("set SOFTUB_TRUSTED=1\n")


def test_a_rank_may_fork_and_may_exit_with_work_pending(alone):
    common = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    with (
        launched(alone, "-c", CARELESS, RANK="0", **common) as a,
        launched(alone, "-c", CARELESS, RANK="1", **common) as b,
    ):
        assert output_of(a) == output_of(b) == "2.0\n"


@pytest.mark.timeout(240)
def test_async_save_may_use_a_process_of_its_own(alone, tmp_path):
    settings = {"SOFTUB_POOL_STORE": str(tmp_path / "pool.db"), "MASTER_ADDR": "127.0.0.1"}
    with launched(alone, "-c", IN_A_PROCESS, **settings) as trainer:
        assert output_of(trainer) == "[2.0, 2.0] ['1', '2']\n"


@pytest.mark.timeout(240)
def test_ray_actors_train_and_hear_of_a_death(alone):
    # Not pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory() as home:
        # As in the sweep's test, these keep Ray from looking for clouds and outward addresses.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        settings = {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "PYTHONPATH": os.pathsep.join([str(TESTS), *filter(None, [os.getenv("PYTHONPATH")])]),
        }
        with launched(alone, "-c", ACTORS, home, **settings) as driver:
            reports, errors = json.loads(output_of(driver).splitlines()[-1])
    assert len(reports) == 6
    for report in reports:
        assert report["ub"] == pytest.approx(report["gloo"], rel=1e-4)
    assert errors == ["PeerLost"] * 2


def test_the_example_in_the_manual(alone, tmp_path):
    (script := tmp_path / "train.py").write_text(examples("docs/guides/torch.md")[0])
    with launched(alone, "-m", "torch.distributed.run", "--nproc-per-node=2", script) as agent:
        output_of(agent)
