"""Giving injection rules to the devices of another process."""

import os
import re
from contextlib import suppress
from pathlib import Path

from softub import _native
from softub._errors import Error

# The inode and the EID, from a row of /proc/net/unix whose flags say that it listens.
_LISTENER = re.compile(rb"^\S+ \S+ \S+ 00010000 \S+ \S+ +(\d+) @softub/([0-9a-f]{32})$", re.M)


def checked_rules(rules: str) -> str:
    if not isinstance(rules, str):
        raise TypeError(f"rules must be text such as 'status=ack_timeout', got {rules!r}")
    text = rules.encode("utf-8", "backslashreplace").decode()
    _native.check_injection(text)
    return text


def inject_into(pid: int, rules: str) -> list[int]:
    """Return the EIDs of the devices that took the rules, which is none if `pid` has none."""
    text = checked_rules(rules)
    return [eid for eid in _devices_of(pid) if _native.inject_into(pid, eid, text)]


def _devices_of(pid: int) -> list[int]:
    process = Path("/proc", str(pid))
    files = set()
    try:
        for descriptor in (process / "fd").iterdir():
            with suppress(FileNotFoundError):
                files.add(os.readlink(descriptor))
        listeners = _LISTENER.findall((process / "net/unix").read_bytes())
        eids = [int(eid, 16) for inode, eid in listeners if f"socket:[{int(inode)}]" in files]
        if eids and os.readlink(process / "ns/net") != os.readlink("/proc/thread-self/ns/net"):
            raise Error(
                f"process {pid} is in another network namespace; enter it first, as with "
                f"`nsenter --net --target {pid}`"
            )
    except (FileNotFoundError, ProcessLookupError):
        raise Error(f"there is no process {pid}") from None
    except PermissionError:
        raise Error(f"process {pid} has exited or belongs to another user") from None
    # The table can show a socket twice if it changes while it is read.
    return sorted(set(eids))
