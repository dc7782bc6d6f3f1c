"""`softub fabric`."""

from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, Annotated, Literal

from typer import Argument, Option

import softub
from softub import _core, _observe
from softub import fabric as fabrics
from softub._base import DEFAULT_FABRIC, fabric_name
from softub.cli._failure import Failure
from softub.cli._options import JsonOption, KeyOption, TrustedOption, command_group
from softub.cli._output import tell
from softub.cli._passwords import restore_password

app = command_group("Start, show, change or stop a managed fabric.")


NameOption = Annotated[
    str,
    Option("--name", "--fabric", metavar="NAME", envvar="SOFTUB_FABRIC", help="The fabric's name."),
]


@app.command()
def up(
    topology: Annotated[
        str,
        Argument(metavar="TOPOLOGY", help="A TOML file, or as in clos:hosts=4,leaves=2,spines=2."),
    ],
    name: NameOption = DEFAULT_FABRIC,
    state: Annotated[
        str | None,
        Option(metavar="FILE", help="An SQLite file, in which names keep their EIDs between runs."),
    ] = None,
    part: Annotated[
        str | None, Option(metavar="NAME", help="The part of the topology that this host runs.")
    ] = None,
    etcd: Annotated[
        str | None,
        Option(
            metavar="URL", callback=restore_password, help="The etcd or Redis that the parts share."
        ),
    ] = None,
    key: KeyOption = None,
    trusted: TrustedOption = None,
    log: Annotated[
        str | None, Option(metavar="FILE", help="Add its events and errors to this file.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Start a fabric, and leave it running once it is ready."""
    with (
        nullcontext() if log is None else _open_log(log) as file,
        fabrics.launch(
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


@app.command()
def show(
    name: NameOption = DEFAULT_FABRIC,
    html: Annotated[
        str | None, Option(metavar="FILE", help="Write a page with a second of its load instead.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Draw a fabric, and list its addresses, endpoints, routes and counters."""
    from softub.cli._fabric import _report

    part = fabrics.LiveBackend(fabric_name(name))
    # In a fabric across hosts, another part's UBFM would take over.
    if part.plan.part is None and _core.is_stopped(pid := part.inspect()["ubfm_pid"]):
        raise Failure(
            f"the UBFM of {name!r}, process {pid}, is stopped; resume it, or kill it to get a "
            "successor. `softub top` and `softub doctor` work without it"
        )
    with fabrics.connect(name) as fabric:
        found = fabric.describe()
        if html is not None:
            page = _observe.fabric_page({"fabric": name, **found})
            try:
                Path(html).write_text(page, encoding="utf-8", errors="replace")
            except OSError as error:
                raise Failure(f"cannot write {html}: {error.strerror}") from None
            tell({"fabric": name, "html": html}, f"Wrote {html}", as_json)
            return
        counters = {}
        for node in found["nodes"]:
            # Its part may have stopped.
            with suppress(softub.PathUnavailable):
                counters[node["name"]] = fabric.counters(node["name"])
    result = {"fabric": name, **found, "counters": counters}
    tell(result, "" if as_json else _report.text(result), as_json)


@app.command()
def link(
    a: Annotated[str, Argument(metavar="A", help="A node.")],
    b: Annotated[str, Argument(metavar="B", help="One of its neighbours.")],
    state: Annotated[Literal["up", "down"], Argument(metavar="up|down")],
    name: NameOption = DEFAULT_FABRIC,
    as_json: JsonOption = False,
) -> None:
    """Pull or restore every cable between two nodes, and wait for the new routes."""
    up = state == "up"
    with fabrics.connect(name) as fabric:
        (fabric.link_up if up else fabric.link_down)(a, b)
        fabric.settle()
        lost = [node["name"] for node in fabric.describe()["nodes"] if not node["reachable"]]
    text = f"The link between {a} and {b} is {'up' if up else 'down'}."
    if lost:
        text += f" The UBFM cannot reach {', '.join(lost)}."
    tell({"fabric": name, "a": a, "b": b, "up": up, "unreachable": lost}, text, as_json)


@app.command()
def down(name: NameOption = DEFAULT_FABRIC, as_json: JsonOption = False) -> None:
    """Stop a fabric, on every host that runs a part of it."""
    fabrics.bring_down(name)
    tell({"fabric": name, "stopped": True}, f"The fabric {name} has stopped.", as_json)
