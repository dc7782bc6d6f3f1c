"""Lenders that `softub pool lend` runs."""

import itertools
import json
import os
import signal

from support.processes import MAX_WAIT, wait_until


class Foreground:
    def __init__(self, process, log):
        self.process = process
        self._log = log

    @classmethod
    def starter(cls, cli, folder):
        """Gives what starts one in the test's pool. Keywords in capitals are its variables."""
        numbers, base = itertools.count(), cli.env

        def start(name, *arguments, wait=True, foreground=True, inside=(), **variables):
            cli.env = base | {k: v for k, v in os.environ.items() if k.startswith("SOFTUB_")}
            cli.env |= variables
            words = ["pool", "lend", "--json", "--name", name, *["--foreground"] * foreground]
            with (log := folder / f"lender-{next(numbers)}.log").open("w") as stderr:
                lender = cls(cli.start(*words, *arguments, inside=inside, stderr=stderr), log)
            if wait:
                lender.await_start()
            return lender

        return start

    @property
    def log(self):
        return self._log.read_text()

    def await_start(self):
        text = ""
        while not text.endswith("\n}\n"):
            line = self.process.stdout.readline()
            assert line, self.log
            text += line
        self.description = json.loads(text)
        return self.description

    def await_entry(self, text):
        wait_until(lambda: self.process.poll() is not None or text in self.log)
        assert text in self.log

    def wait(self):
        """Its exit status."""
        status = self.process.wait(MAX_WAIT)
        assert "Traceback" not in self.log, self.log
        return status

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.wait()
