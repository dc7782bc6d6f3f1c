"""C programs on libobmm, and one of them that does as a test tells it."""

import mmap
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from support.processes import MAX_WAIT
from support.urma_programs import LIB, PREFIX

from softub._coord import _keeper
from softub._core import Settings, program_environment

PROGRAMS = Path(__file__).parents[1] / "obmm/programs"
SOFTUB_RUN = [sys.executable, "-m", "softub", "run"]
PAGE, UNIT = mmap.PAGESIZE, 2 << 20
NONE, READ, WRITE = 0, mmap.PROT_READ, mmap.PROT_WRITE


def build(source, folder, *flags):
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    program = folder / source.stem
    command = ["cc", "-D_GNU_SOURCE", "-Wall", "-Wextra", "-Werror", f"-I{PREFIX / 'include'}"]
    command += [source, "-o", program, f"-L{LIB}", "-lobmm", "-pthread", "-ldl", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return program


def environment(**settings):
    """What `softub run` gives, without the wait for it. `path="wire"` sets SOFTUB_PATH."""
    # A loaded machine must not be taken for a lost peer.
    variables = {f"SOFTUB_{k.upper()}": str(v) for k, v in ({"timeout": 30} | settings).items()}
    return os.environ | program_environment(Settings()) | variables


def run(*command, env=None, **options):
    return subprocess.run(
        command, env=env, capture_output=True, text=True, timeout=MAX_WAIT, check=False, **options
    )


def keeper_of(host):
    with _keeper.find(f"obmm-{host}") as keeper:
        return keeper.pid


class Descriptor(NamedTuple):
    addr: int
    length: int
    deid_low: int
    deid_high: int


class Puppet:
    """programs/puppet.c. Its commands are methods, which raise OSError."""

    def __init__(self, command, env, errors):
        self._errors = errors
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with errors.open("w") as stderr:
            self.process = subprocess.Popen(
                command, env=env, stderr=stderr, cwd=errors.parent, **pipes
            )

    def __getattr__(self, word):
        return lambda *numbers: self._call(word, *numbers)[0]

    def export(self, size=UNIT):
        number, *descriptor = self._call("export", size)
        return number, Descriptor(*descriptor)

    def view(self, number, right=NONE, size=UNIT, flags=os.O_RDWR):
        fd = self.open(number, flags)
        return View(self, fd, self.mmap(fd, size, right, 0), size)

    def said(self):
        return self._errors.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _call(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        if not line:
            raise EOFError(f"it ended with {self.process.wait()}: {self.said()}")
        error, *results = map(int, line.split())
        if error:
            raise OSError(error, f"{words[0]}: {os.strerror(error)}: {self.said()}")
        return results

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self.process:
            self.kill()


class View(NamedTuple):
    """A puppet's mapping."""

    puppet: Puppet
    fd: int
    address: int
    size: int

    def own(self, right, offset=0, size=None):
        self.puppet.own(self.address + offset, size or self.size - offset, right, self.fd)

    def load(self, offset=0):
        return self.puppet.load(self.address + offset)

    def store(self, offset, value):
        self.puppet.store(self.address + offset, value)

    def fill(self, seed, start=0, step=1):
        self.puppet.fill(self.address + start, self.size - start, seed, step)

    def holds(self, seed, start=0, step=1):
        return self.puppet.differences(self.address + start, self.size - start, seed, step) == 0

    def is_zero(self):
        return self.puppet.nonzero(self.address, self.size) == 0

    def close(self):
        self.puppet.munmap(self.address, self.size)
        self.puppet.close(self.fd)
