"""One Python target under libFuzzer: python -m native.fuzz TARGET CORPUS [its options]."""

import gc
import inspect
import sys
from pathlib import Path

import atheris

from .targets import TARGETS

target, seeds = TARGETS[sys.argv.pop(1)]
for number, seed in enumerate(seeds):
    target(seed)  # which also loads the modules that it needs
    if (corpus := Path(sys.argv[1])).is_dir():
        (corpus / f"seed-{number}").write_bytes(seed)

# Atheris's import hook does not see an editable install.
for function in filter(inspect.isfunction, gc.get_objects()):
    if (function.__module__ or "").startswith("softub") and "<" not in function.__qualname__:
        atheris.instrument_func(function)

atheris.Setup(sys.argv, target)
atheris.Fuzz()
