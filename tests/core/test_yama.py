"""Registered memory on the direct path, under a stand-in for Yama's ptrace_scope of 1."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest

import softub

pytestmark = pytest.mark.unsanitized

SIZE = 1 << 16
HOME = f"""
import sys, softub
with softub.open() as device:
    segments = device.register(bytearray({SIZE})), device.alloc({SIZE})
    print(*(each.grant() for each in segments))
    for _ in sys.stdin:
        print(set(bytes(segments[0].buffer)))
"""
USER = f"""
import sys, softub
with softub.open() as device:
    for line in sys.stdin:
        ticket, byte = line.split()
        before = device.counters()["bytes_sent"]
        try:
            device.import_segment(ticket).write(bytes([int(byte)]) * {SIZE})
            print("packets" if device.counters()["bytes_sent"] - before >= {SIZE} else "copied")
        except softub.AccessDenied:
            print("denied")
"""


class Script(subprocess.Popen):
    def hear(self):
        return self.stdout.readline().strip()

    def ask(self, *words):
        print(*words, file=self.stdin, flush=True)
        return self.hear()


@pytest.fixture
def start(tmp_path):
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    if Path("/proc/sys/kernel/yama").exists():
        pytest.skip("the stand-in would hide its calls from the real Yama")
    library, source = tmp_path / "yama.so", Path(__file__).with_name("yama.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)

    def start(text, **variables):
        env = os.environ | {"LD_PRELOAD": str(library), "YAMA": str(tmp_path)} | variables
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return stack.enter_context(Script([sys.executable, "-uc", text], env=env, **pipes))

    with ExitStack() as stack:
        yield start


def test_a_home_permits_the_holders_of_its_tickets(start, tmp_path):
    home, first, second = start(HOME), start(USER), start(USER)
    registered, shared = home.hear().split()
    tracer = tmp_path / str(home.pid)

    forged = softub.Ticket.parse(registered)
    assert first.ask(replace(forged, token_value=forged.token_value ^ 1), 9) == "denied"
    assert first.ask(shared, 9) == "copied"
    assert not tracer.exists()

    assert (first.ask(registered, 1), home.ask()) == ("copied", "{1}")
    assert int(tracer.read_text()) == first.pid
    assert (second.ask(registered, 2), home.ask()) == ("copied", "{2}")
    assert int(tracer.read_text()) == os.getpid()
    assert (first.ask(registered, 3), home.ask()) == ("copied", "{3}")


def test_a_peer_that_has_exited_widens_nothing(start, tmp_path):
    home, first, second = start(HOME), start(USER), start(USER)
    registered, _ = home.hear().split()
    assert first.ask(registered, 1) == "copied"
    first.communicate()
    assert second.ask(registered, 2) == "copied"
    assert int((tmp_path / str(home.pid)).read_text()) == second.pid


def test_a_home_may_decline(start, tmp_path):
    home, user = start(HOME, SOFTUB_PERMIT_PTRACE="0"), start(USER)
    assert (user.ask(home.hear().split()[0], 1), home.ask()) == ("packets", "{1}")
    assert not (tmp_path / str(home.pid)).exists()
