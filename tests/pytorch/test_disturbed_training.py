"""A job whose pool and ranks have a bad day, against the same job left alone."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest
from support import keepers
from support.etcd import Etcd, call, encoded
from support.live import has_ended
from support.pools import Borrower
from support.processes import Process, is_stopped, stop, wait_until
from support.torch_ranks import Ranks, import_torch

torch = import_torch()

import torch.distributed as dist  # noqa: E402
import torch.distributed.checkpoint as dcp  # noqa: E402
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402

import softub.torch  # noqa: E402

RANKS, WIDTH, SAVE_EVERY = 4, 256, 2
# Longer than any call waits for a lender that it can do without.
PAUSE = 3


class Training:
    def __init__(self):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, RANKS)]
        self.model = torch.nn.Sequential(*layers)
        for module in layers[0], self.model:
            fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (RANKS,)))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.step = 0
        # torch makes the optimizer's state with an empty step, which AdamW counts.
        self.state()

    def advance(self):
        generator = torch.Generator().manual_seed(self.step * RANKS + dist.get_rank())
        inputs = torch.randn(8, WIDTH, generator=generator)
        (self.model(inputs) - inputs[:, :RANKS]).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "step": self.step}

    def restore(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        self.step = state["step"]

    def digest(self):
        """Of this rank's shards of the weights and of AdamW's moments."""
        digest = hashlib.sha256()
        for weights in self.model.parameters():
            moments = self.optimizer.state[weights]
            for tensor in weights.detach(), moments["exp_avg"], moments["exp_avg_sq"]:
                digest.update(tensor.to_local().numpy().tobytes())
        return digest.hexdigest()


class Fatal:
    """Kills the rank that saves it."""

    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


class Trainer:
    """One rank. Rank 0 logs how each save ended."""

    def __init__(self, folder):
        self._folder = folder

    def join(self, rank, master):
        torch.set_num_threads(1)
        dist.init_process_group("ub", master, rank=rank, world_size=RANKS)
        self._background = dist.new_group()
        self._training, self._series = Training(), softub.torch.Checkpoints("job")

    def resume(self):
        """The guide's recipe. Returns the step that it goes on from."""
        if self._series.list():
            dcp.load(state := self._training.state(), storage_reader=self._series.reader())
            self._training.restore(state)
        return self._training.step

    def train(self):
        """Until the file "halt" is there. Returns the last step."""
        training, halt = self._training, torch.zeros(1)
        while not halt:
            step, writer = training.step, self._series.writer(training.step)
            saving = dcp.async_save(
                training.state(), storage_writer=writer, process_group=self._background
            )
            for _ in range(SAVE_EVERY):
                training.advance()
            # A save that fails does not end the job.
            error = saving.exception()
            if dist.get_rank() == 0:
                with (self._folder / "saves").open("a") as log:
                    print(json.dumps([step, error and repr(error)]), file=log)
            dist.broadcast(halt.fill_((self._folder / "halt").exists()), 0)
        return training.step

    def die_in_a_save(self):
        state = self._training.state() | ({"fatal": Fatal()} if dist.get_rank() == 0 else {})
        dcp.save(state, storage_writer=self._series.writer(self._training.step))

    def digests(self):
        """Its own, and that of a run of as many steps that never saves or loads."""
        undisturbed = Training()
        while undisturbed.step < self._training.step:
            undisturbed.advance()
        return self._training.digest(), undisturbed.digest()


class Job(Ranks):
    """Two ranks on each host."""

    def __init__(self, stack, hosts, folder, port):
        super().__init__(hosts[n // 2].adopt(stack.enter_context(Process())) for n in range(RANKS))
        self._folder = folder
        self._trainers = [process.make(Trainer, folder) for process in self.processes]
        for rank, trainer in enumerate(self._trainers):
            trainer.start("join", rank, f"tcp://{hosts[0].address}:{port}")
        self.results()

    def tell(self, method):
        for trainer in self._trainers:
            trainer.start(method)

    def ask(self, method):
        self.tell(method)
        return self.results()

    def saves(self):
        """The step and the error of each."""
        return [json.loads(line) for line in (self._folder / "saves").read_text().split("\n")[:-1]]

    def committed(self):
        return [step for step, error in self.saves() if error is None]

    def await_commits(self, count=2):
        """Of two, the second was begun after this call."""
        wanted = len(self.committed()) + count
        poll(lambda: len(self.committed()) >= wanted)

    @contextmanager
    def training(self):
        (self._folder / "halt").unlink(missing_ok=True)
        self.tell("train")
        self.await_commits()
        yield
        self.await_commits()
        (self._folder / "halt").touch()
        self.results()

    def kill(self):
        for process in self.processes:
            process.kill()


class Lenders:
    """Two on each host. One that ends gets a successor."""

    def __init__(self, stack, hosts):
        self._stack, self._starters, self._started = stack, {}, 0
        for host in hosts:
            process = host.adopt(stack.enter_context(Process()))
            self._starters[host.address] = process.make(Borrower, {"address": host.address})
        for address in [*self._starters] * 2:
            self._lend(address)

    def _lend(self, address):
        self._started += 1
        name = self._starters[address].on_pool("lend", "256MiB", f"lender-{self._started}")
        (pid,) = (each["pid"] for each in self.describe()["lenders"] if each["name"] == name)
        self._stack.callback(lambda: has_ended(pid) or keepers.end(pid, signal.SIGKILL))

    def describe(self):
        return next(iter(self._starters.values())).on_pool("describe")

    def holders(self):
        """Those that hold anything, the fullest first, once every region has two copies."""

        def has_two_copies():
            made = (each for each in self.describe()["regions"] if each["state"] != "making")
            return {(each["state"], each["copies"]) for each in made} == {("ready", 2)}

        poll(has_two_copies)
        found = (it for it in self.describe()["lenders"] if it["used"] and it["state"] == "lending")
        return sorted(found, key=lambda each: -each["used"])

    def states(self):
        return {each["name"]: each["state"] for each in self.describe()["lenders"]}

    def end(self, lender, number):
        keepers.end(lender["pid"], number)
        assert has_ended(lender["pid"])
        self._lend(lender["address"].rpartition(":")[0])


def poll(condition):
    """Seldom, since the ranks need the cores."""
    wait_until(lambda: condition() or time.sleep(0.05))


@contextmanager
def paused(*lenders):
    for lender in lenders:
        stop(lender["pid"])
    yield
    for lender in lenders:
        assert is_stopped(lender["pid"])
        os.kill(lender["pid"], signal.SIGCONT)


def wipe(etcd, beside):
    """`beside` is a process on its host."""
    marker = {"key": encoded("marker")}
    beside.call(call, etcd.url, "kv/put", **marker)
    assert "kvs" in beside.call(call, etcd.url, "kv/range", **marker)
    etcd.restore()
    assert "kvs" not in beside.call(call, etcd.url, "kv/range", **marker)


@pytest.mark.timeout(400)
def test_fsdp2_trains_to_the_same_bits_through_every_fault(hosts, spawn, tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-m", "softub", "keygen", tmp_path / "key"], check=True)
    (tmp_path / "saves").touch()
    with ExitStack() as stack:
        etcd = stack.enter_context(Etcd(tmp_path / "etcd", hosts[0]))
        beside_etcd = hosts[0].adopt(spawn())
        monkeypatch.setenv("SOFTUB_KEY", str(tmp_path / "key"))
        monkeypatch.setenv("SOFTUB_POOL_STORE", etcd.url)
        lenders = Lenders(stack, hosts)

        job = Job(stack, hosts, tmp_path, 29500)
        assert job.ask("resume") == [0] * RANKS
        with job.training():
            with paused(lender := lenders.holders()[0]):
                assert lenders.states()[lender["name"]] == "silent"
                time.sleep(PAUSE)
            job.await_commits()

            lenders.end(lender := lenders.holders()[0], signal.SIGTERM)
            assert lender["name"] not in lenders.states()
            job.await_commits()

            lenders.end(lender := lenders.holders()[0], signal.SIGKILL)
            assert lenders.states()[lender["name"]] == "lost"
            job.await_commits()
            assert [error for _, error in job.saves() if error] == []

            wipe(etcd, beside_etcd)

        # It dies in a save. One lender then dies too, and the others are silent at the restart.
        job.tell("die_in_a_save")
        with pytest.raises(AssertionError, match="died: -9"):
            job[0].result()
        job.kill()
        job = Job(stack, hosts, tmp_path, 29501)
        dead, *silent = lenders.holders()
        with paused(*silent):
            keepers.end(dead["pid"], signal.SIGKILL)
            job.tell("resume")
            with pytest.raises(AssertionError, match="gave no result"):
                job[0].result(PAUSE)
        assert job.results() == [job.committed()[-1]] * RANKS
        with job.training():
            pass

        # It dies between two saves, and starts again on an etcd that has only just come up empty.
        job.kill()
        job = Job(stack, hosts, tmp_path, 29502)
        wipe(etcd, beside_etcd)
        assert job.ask("resume") == [job.committed()[-1]] * RANKS
        with job.training():
            pass

        disturbed, undisturbed = zip(*job.ask("digests"), strict=True)
        assert disturbed == undisturbed
        assert len(set(disturbed)) == RANKS
