"""Starting stock programs in a network namespace, and reading what they print."""

import re
import subprocess
import tempfile
import time
from pathlib import Path

from support.processes import MAX_WAIT

_TCP_LISTEN = "0A"


class Program:
    """A running program. Its input stays open, and both its outputs go to one file."""

    def __init__(self, host, command, environment, folder):
        self._command = command
        self._host = host
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".log", delete=False) as log:
            self._log = Path(log.name)
            # nsenter and stdbuf both exec, so the pid is the program's own.
            self._process = subprocess.Popen(
                [*host.prefix, "stdbuf", "-oL", *command.split()],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                cwd=folder,
            )
        self.pid = self._process.pid

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def await_output(self, pattern):
        return self._await(lambda: re.search(pattern, self.output), f"print {pattern!r}")

    def await_listening(self, port):
        # A trial connection would be taken for the client.
        def listening():
            lines = Path(f"/proc/{self._host.pid}/net/tcp").read_text().splitlines()
            sockets = map(str.split, lines)
            return any(s[1].endswith(f":{port:04X}") and s[3] == _TCP_LISTEN for s in sockets)

        self._await(listening, f"listen on port {port}")

    def signal(self, number):
        self._process.send_signal(number)

    def finish(self):
        """Close its input, require that it exits with 0, and return its output."""
        self._process.stdin.close()
        status = self._process.wait(MAX_WAIT)
        assert status == 0, f"{self._command}: ended with status {status}"
        return self.output

    def close(self):
        self._process.kill()
        self._process.wait()
        self._process.stdin.close()
        # pytest shows this if the test failed.
        print(f"$ {self._command}\n{self.output[-8000:]}")

    def _await(self, condition, what):
        deadline = time.monotonic() + MAX_WAIT
        while True:
            running = self._process.poll() is None
            if result := condition():
                return result
            assert running, f"{self._command}: ended, and did not {what}"
            assert time.monotonic() < deadline, f"{self._command}: did not {what} in time"
            time.sleep(0.005)


class Site:
    """A host and the settings of the programs on it, which end with the `with` block."""

    def __init__(self, host, address, environment, folder):
        self.address = address
        self._host = host
        self._environment = environment
        self._folder = folder
        self._programs = []

    def start(self, command, devices="udma0"):
        environment = self._environment | {"SOFTUB_DEVICES": devices}
        self._programs.append(Program(self._host, command, environment, self._folder))
        return self._programs[-1]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for program in self._programs:
            program.close()


def figures(output):
    """The one row of a perftest's table, by heading."""
    table = re.search(r"^ *(bytes +iterations .*)\n *(\d.*)$", output, re.MULTILINE)
    assert table, "it printed no row of figures"
    headings = re.sub(r"BW (\w)", r"BW_\1", table[1]).split()
    return dict(zip(headings, map(float, table[2].split()), strict=True))


def lines_with(pattern, output):
    return [line for line in output.splitlines() if re.search(pattern, line)]
