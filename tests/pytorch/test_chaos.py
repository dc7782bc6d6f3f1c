"""The chaos suite's one workload of a pool that needs torch."""

from support.chaos import chaos
from support.torch_ranks import import_torch

import_torch()


def test_a_restart_never_loads_an_older_save(tmp_path):
    done = chaos(tmp_path, "--workload", "checkpoints", "--runs", 3)
    assert done.returncode == 0, done.stdout
    for tally in "faults: kill", "faults: wipe", "runs with etcd", "runs with sqlite":
        assert tally in done.stdout
