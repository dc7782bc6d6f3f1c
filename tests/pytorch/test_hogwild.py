import os
import re
import subprocess
import sys

from support import torch_ranks
from support.examples import EXAMPLES
from support.keys import KeyFile

torch_ranks.import_torch()


def test_hogwild_on_two_hosts_trains_about_as_well_as_one_process(hosts, tmp_path):
    server, workers = hosts
    launcher = [*workers.prefix, "env", f"SOFTUB_ADDRESS={workers.address}"]
    done = subprocess.run(
        [*server.prefix, sys.executable, EXAMPLES / "hogwild.py", *launcher],
        env=os.environ
        | {"SOFTUB_ADDRESS": server.address, "SOFTUB_KEY": str(KeyFile(tmp_path / "key"))},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    losses = re.match(r"loss: (\S+) before, (\S+) after, (\S+) in one process", done.stdout)
    before, after, alone = map(float, losses.groups())
    assert alone < before / 50
    # With one worker's updates missing, it would be about four times as much.
    assert alone / 2 < after < alone * 2
