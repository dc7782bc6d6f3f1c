"""Looking at live fabrics, and keeping them busy."""

import os
import signal
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from support.homes import pattern

# Longer than a node waits for a stopped device. Set it to 8 or 60 for a long run.
PAUSE = float(os.environ.get("SOFTUB_TEST_PAUSE", "2.5"))


def pause(pid, seconds=PAUSE):
    os.kill(pid, signal.SIGSTOP)
    try:
        time.sleep(seconds)
    finally:
        os.kill(pid, signal.SIGCONT)


def has_ended(pid):
    try:
        return "\nState:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


def pids_of(fabric):
    """Those of the part and the UBFM."""
    found = fabric.describe()
    return found["pid"], found["ubfm"]["pid"]


def addresses(description):
    nodes = {node["name"]: node["cna"] for node in description["nodes"]}
    return nodes, {each["eid"]: (each["name"], each["cna"]) for each in description["endpoints"]}


class Load:
    """Writes fresh bytes, reads them back and counts, in a thread, until `finish`."""

    SIZE = 1 << 18

    def __init__(self, remote):
        self.rounds = 0
        self._remote = remote
        self._stopping = False
        self._error = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def finish(self):
        """Raise if any request failed, or any byte was wrong."""
        self._stopping = True
        self._thread.join()
        if self._error:
            raise self._error
        return self.rounds

    def _run(self):
        try:
            last = None
            while not (self._stopping and self.rounds):
                data = pattern(self.SIZE, self.rounds)
                self._remote.write(data)
                assert self._remote.read(self.SIZE) == data
                count = self._remote.fetch_add(self.SIZE, 1)
                assert last in (None, count - 1)
                last = count
                self.rounds += 1
        except Exception as error:
            self._error = error


@contextmanager
def load_between(user, home):
    with home.alloc(2 * Load.SIZE) as segment, user.import_segment(segment.grant()) as remote:
        load = Load(remote)
        try:
            yield load
        finally:
            load.finish()
