"""The process that makes the calls, and reads the clock."""

import json
from collections import Counter
from contextlib import ExitStack, closing
from typing import Any

import torch

from benchmarks import timing
from benchmarks.cuda import calls, memory, trials
from benchmarks.cuda.calls import Callee
from benchmarks.cuda.trials import Place, Setting, Trial

_SAMPLE_SECONDS = 0.02


class Initiator:
    def __init__(
        self, device: str, rounds: int, key: str, prefix: list[str], addresses: list[str]
    ) -> None:
        def home(options: dict[str, Any], **how: Any) -> Callee:
            return Callee("benchmarks.cuda.home", {"device": device, "options": options}, **how)

        memory.use(device)
        here, there = ({"path": "wire", "key": key, "address": each} for each in addresses)
        expandable = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
        places = {
            "near": Place(home({}), {}),
            "expandable": Place(home({}, env=expandable), {}),
            "far": Place(home(there, prefix=prefix), here),
        }
        self._setting = Setting(device, places, ExitStack(), [])
        self._rounds = rounds
        self._trials: dict[str, tuple[Trial, int]] = {}
        self._samples: Counter[str] = Counter()

    def describe(self) -> dict[str, str]:
        device = self._setting.device
        name = "none: host memory" if device == "cpu" else torch.cuda.get_device_name(device)
        return {"GPU": name, "Peers": f"torch {torch.__version__}"}

    def sample(self, trial: str, **arguments: Any) -> float:
        """Return the seconds for each run. The last round has new bytes, which are checked."""
        name = json.dumps([trial, arguments])
        if name not in self._trials:
            made = getattr(trials, trial)(self._setting, **arguments)
            self._trials[name] = made, _warm_up(made)
        made, count = self._trials[name]
        self._samples[name] += 1
        if last := self._samples[name] == self._rounds:
            made.renew()
        cost = _time_each(made, count)
        if last:
            made.check()
        return cost

    def end_row(self) -> list[str]:
        """Let go of its trials, and return their remarks."""
        with closing(self._setting.stack):
            remarks = list(dict.fromkeys(self._setting.remarks))
            self._setting.remarks.clear()
            self._samples.clear()
            # Last, since memory must outlive what it is registered with.
            ended, self._trials = self._trials, {}
        del ended
        return remarks


def _warm_up(trial: Trial) -> int:
    """Return how many runs make a sample. The first runs connect, pin and fault pages in."""
    trial.run()
    if _time_each(trial, 1) > 5 * _SAMPLE_SECONDS:
        return 1
    return max(1, round(_SAMPLE_SECONDS / _time_each(trial, 3)))


def _time_each(trial: Trial, count: int) -> float:
    def loop(count: int) -> None:
        run = trial.run
        for _ in range(count):
            run()
        memory.synchronize()

    memory.synchronize()
    return timing.time_each(loop, count)


if __name__ == "__main__":
    calls.serve(Initiator, memory.is_usable)
