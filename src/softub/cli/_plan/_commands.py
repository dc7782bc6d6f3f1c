"""The options of `softub plan`. Each command imports its implementation only when it runs."""

from typing import Annotated

import typer
from typer import Argument, Option

from softub.cli._options import JsonOption

app = typer.Typer(
    help="Size a link's credit, or check an EID plan.", no_args_is_help=True, rich_markup_mode=None
)


@app.command()
def link(
    rate: Annotated[str, Option("--rate", metavar="RATE", help="A link's rate, as in 400Gbps.")],
    rtt: Annotated[
        str | None, Option(metavar="TIME", help="One link's round trip, as in 2us.")
    ] = None,
    delay: Annotated[str | None, Option(metavar="TIME", help="Or its delay, one way.")] = None,
    hops: Annotated[
        int, Option(metavar="N", min=1, max=64, help="The links that a transfer crosses.")
    ] = 1,
    mtu: Annotated[int, Option(metavar="BYTES", help="The most payload in a packet.")] = 4096,
    size: Annotated[
        list[str] | None,
        Option("--size", metavar="SIZE", help="A transfer to time.  [default: 4KiB, 1MiB, 1GiB]"),
    ] = None,
    ranks: Annotated[
        int | None,
        Option(metavar="N", min=2, max=1 << 20, help="Also time an all-reduce among this many."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Give the credit that a link needs, and the times of transfers over it."""
    from softub.cli._plan import _link

    _link.run(rate, rtt, delay, hops, mtu, size or (), ranks, as_json)


@app.command()
def eids(
    topology: Annotated[
        str | None, Argument(metavar="TOPOLOGY", help="A TOML file or a short form.")
    ] = None,
    field: Annotated[
        list[str] | None,
        Option(metavar="NAME:BITS=COUNT", help="Or each field of any plan, as in node:10=600."),
    ] = None,
    endpoints: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            max=1 << 32,
            help="The most names on one host of TOPOLOGY.  [default: 1]",
        ),
    ] = None,
    growth: Annotated[
        float, Option(metavar="TIMES", help="How many times over each field must hold its use.")
    ] = 2,
    as_json: JsonOption = False,
) -> None:
    """Check that each bit field of an EID plan has room to grow."""
    from softub.cli._plan import _eids

    _eids.run(topology, field or (), endpoints, growth, as_json)
