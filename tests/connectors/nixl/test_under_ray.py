"""Ray's own NIXL transport, which hands tensors to `nixl` and registers each as it goes."""

import subprocess
import sys

import pytest
from support.ray_hosts import isolated, needs_ray

pytestmark = [needs_ray, pytest.mark.timeout(300)]

PROGRAM = """
import os, ray, torch

def tensors(seed):
    whole = torch.rand(300, 1000, generator=torch.Generator().manual_seed(seed))
    return [whole[:100], whole[250:], whole.to(torch.bfloat16), torch.arange(seed + 1)]

@ray.remote(num_cpus=0)
class Actor:
    @ray.method(tensor_transport="nixl")
    def make(self, seed):
        return tensors(seed)

    def check(self, got, seed):
        import nixl
        assert "_lookalikes" in nixl.__file__
        return all(torch.equal(a, b) for a, b in zip(got, tensors(seed), strict=True))

ray.init(address="local", num_cpus=1, num_gpus=0, include_dashboard=False,
         object_store_memory=200 << 20, _temp_dir=os.environ["HOME"])
source, sink = Actor.remote(), Actor.remote()
print(sum(ray.get(sink.check.remote(source.make.remote(n), n), timeout=120) for n in range(20)))
"""


def test_an_actor_gets_the_tensors_that_another_returned():
    with isolated() as (host, env):
        command = [*host.prefix, sys.executable, "-m", "softub", "run", "--nixl", "--"]
        done = subprocess.run(
            [*command, sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True
        )
    assert "20" in done.stdout.splitlines(), done.stdout + done.stderr
