"""The process that writes to the doctor's memory by each path, and prints a line for each."""

import json
import os
import sys
from pathlib import Path

import softub


def _try(trial: str, ticket: str, data: bytes, timeout: float) -> tuple[bool, str]:
    direct = trial in ("direct", "process_vm")
    with softub.open(path="direct" if direct else "wire", timeout=timeout) as device:
        remote = device.import_segment(ticket)
        if trial == "userfaultfd":
            with remote.map(kind="paged") as window:
                window.buffer[:] = data
                window.flush()
                links = (os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())
                if not any(link.endswith("[userfaultfd]") for link in links):
                    return False, "windows are paged by page protection and a signal handler"
            return True, "a paged window took stores, and wrote them back"
        before = device.counters()["bytes_sent"]
        remote.write(data)
        if not direct:
            return True, "another process wrote over UDP on loopback"
        if device.counters()["bytes_sent"] - before >= len(data):
            return False, remote.reason.removeprefix("same host and user; ")
        memory = "shared" if trial == "direct" else "registered"
        return True, f"another process wrote to {memory} memory, with no packets"


def _main() -> None:
    given = json.load(sys.stdin)
    for trial, ticket in given["tickets"].items():
        try:
            outcome = _try(trial, ticket, bytes.fromhex(given["data"]), given["timeout"])
        except (softub.Error, OSError, MemoryError) as error:
            outcome = False, str(error) or "out of memory"
        print(json.dumps([trial, outcome]), flush=True)


if __name__ == "__main__":
    _main()
