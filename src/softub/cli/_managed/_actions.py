"""`softub fabric`: what its commands do."""

import json
from contextlib import nullcontext, suppress
from typing import IO

import softub
from softub._base import DEFAULT_FABRIC, fabric_name
from softub._core import is_stopped
from softub.cli._failure import Failure
from softub.cli._managed import _report
from softub.cli._output import tell
from softub.fabric import LiveBackend, bring_down, connect, launch


def up(
    topology: str,
    name: str,
    state: str | None,
    part: str | None,
    etcd: str | None,
    key: str | None,
    trusted: bool | None,
    log: str | None,
    as_json: bool,
) -> None:
    with (
        nullcontext() if log is None else _open_log(log) as file,
        launch(
            topology, name, state, part, etcd, key, trusted, background=True, log=file
        ) as fabric,
    ):
        found = fabric.describe()
    here = [node for node in found["nodes"] if node["reachable"] and node["part"] == part]
    hosts = [node["name"] for node in here if node["kind"] == "host"]
    what = f"The fabric {name}" if part is None else f"The part {part} of the fabric {name}"
    lines = [f"{what} is up, in process {found['pid']}."]
    if not here:
        lines.append(f"No trunk joins it yet to the UBFM, in the part {found['ubfm']['part']}.")
    elif hosts:
        option = "" if name == DEFAULT_FABRIC else f" --fabric {name}"
        lines.append(f"Run a program on it with: softub run{option} --node {hosts[0]} -- PROGRAM")
    result = {"fabric": name, "part": part, "pid": found["pid"], "hosts": hosts}
    tell(result, "\n".join(lines), as_json)


def _open_log(path: str) -> IO[bytes]:
    try:
        return open(path, "ab")
    except OSError as error:
        raise Failure(f"cannot write the log {path}: {error.strerror}") from None


def show(name: str, html: str | None, as_json: bool) -> None:
    part = LiveBackend(fabric_name(name))
    # Across hosts, another would lead.
    if part.plan.part is None and is_stopped(pid := part.inspect()["ubfm_pid"]):
        raise Failure(
            f"the UBFM of {name!r}, process {pid}, is stopped; resume it, or kill it to get a "
            "successor. `softub top` and `softub doctor` work without it"
        )
    with connect(name) as fabric:
        found = fabric.describe()
        if html is not None:
            from softub.cli._managed import _page

            _page.write({"fabric": name, **found}, html)
            tell({"fabric": name, "html": html}, f"Wrote {html}", as_json)
            return
        counters = {}
        for node in found["nodes"]:
            # Its part may have stopped.
            with suppress(softub.PathUnavailable):
                counters[node["name"]] = fabric.counters(node["name"])
    result = {"fabric": name, **found, "counters": counters}
    print(json.dumps(result, indent=2) if as_json else _report.text(result))


def link(name: str, a: str, b: str, up: bool, as_json: bool) -> None:
    with connect(name) as fabric:
        (fabric.link_up if up else fabric.link_down)(a, b)
        fabric.settle()
        lost = [node["name"] for node in fabric.describe()["nodes"] if not node["reachable"]]
    text = f"The link between {a} and {b} is {'up' if up else 'down'}."
    if lost:
        text += f" The UBFM cannot reach {', '.join(lost)}."
    tell({"fabric": name, "a": a, "b": b, "up": up, "unreachable": lost}, text, as_json)


def down(name: str, as_json: bool) -> None:
    bring_down(name)
    tell({"fabric": name, "stopped": True}, f"The fabric {name} has stopped.", as_json)
