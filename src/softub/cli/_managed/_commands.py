"""The options of `softub fabric`. Each command imports its implementation only when it runs."""

from enum import StrEnum
from typing import Annotated

import typer
from typer import Argument, Option

from softub._base import DEFAULT_FABRIC
from softub.cli._options import JsonOption, KeyOption, TrustedOption

app = typer.Typer(
    help="Start, show, change or stop a managed fabric.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


class LinkState(StrEnum):
    up = "up"
    down = "down"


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
        str | None, Option(metavar="URL", help="The etcd that the parts share.")
    ] = None,
    key: KeyOption = None,
    trusted: TrustedOption = None,
    log: Annotated[
        str | None, Option(metavar="FILE", help="Add its events and errors to this file.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Start a fabric, and leave it running once it is ready."""
    from softub.cli._managed import _actions

    _actions.up(topology, name, state, part, etcd, key, trusted, log, as_json)


@app.command()
def show(
    name: NameOption = DEFAULT_FABRIC,
    html: Annotated[
        str | None, Option(metavar="FILE", help="Write a page with a second of its load instead.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Draw a fabric, and list its addresses, endpoints, routes and counters."""
    from softub.cli._managed import _actions

    _actions.show(name, html, as_json)


@app.command()
def link(
    a: Annotated[str, Argument(metavar="A", help="A node.")],
    b: Annotated[str, Argument(metavar="B", help="One of its neighbours.")],
    state: Annotated[LinkState, Argument(metavar="up|down")],
    name: NameOption = DEFAULT_FABRIC,
    as_json: JsonOption = False,
) -> None:
    """Pull or restore every cable between two nodes, and wait for the new routes."""
    from softub.cli._managed import _actions

    _actions.link(name, a, b, state == LinkState.up, as_json)


@app.command()
def down(name: NameOption = DEFAULT_FABRIC, as_json: JsonOption = False) -> None:
    """Stop a fabric, on every host that runs a part of it."""
    from softub.cli._managed import _actions

    _actions.down(name, as_json)
