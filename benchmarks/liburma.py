"""Where softub's liburma is, and the variables that put a program on its direct path."""

import functools
import json
import sys

from benchmarks import processes

_ENV = [sys.executable, "-m", "softub", "env"]


@functools.cache
def compiler_flags() -> tuple[str, ...]:
    include, lib = (processes.run([*_ENV, f"--{name}-dir"]).strip() for name in ("include", "lib"))
    return f"-I{include}", f"-L{lib}", f"-Wl,-rpath,{lib}", "-lurma"


@functools.cache
def environment() -> dict[str, str]:
    return dict(json.loads(processes.run([*_ENV, "--path", "direct", "--json"])))
