"""The options of `softub pool`. Each command imports its implementation only when it runs."""

from typing import Annotated, Any, NamedTuple

import typer
from typer import Argument, Option

from softub.cli._options import DEVICE_OPTIONS, JsonOption, grouped
from softub.cli._settings import Settings

app = typer.Typer(
    help="Lend memory to a pool, and look after it.", no_args_is_help=True, rich_markup_mode=None
)

PoolOption = Annotated[
    str | None, Option("--pool", metavar="NAME", help="The pool's name.  [default: default]")
]
StoreOption = Annotated[
    str | None,
    Option(
        metavar="URL|FILE",
        help="The etcd or SQLite file with its directory.  [default: the fabric's, or this host's]",
    ),
]
RegionArgument = Annotated[str, Argument(metavar="REGION", help="Its name or id.")]


class Place(NamedTuple):
    """Which pool, and the device by which it is reached."""

    pool: str | None
    store: str | None
    settings: Settings


def _place(pool: str | None, store: str | None, **settings: Any) -> Place:
    return Place(pool, store, Settings(**settings))


_OF_THE_DEVICE = ("address", "key", "trusted", "fabric", "node", "partition")
pool_options = grouped(
    "place",
    _place,
    pool=PoolOption,
    store=StoreOption,
    **{name: DEVICE_OPTIONS[name] for name in _OF_THE_DEVICE},
)


@app.command()
@pool_options
def lend(
    size: Annotated[str, Argument(metavar="SIZE", help="As in 4GiB.")],
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="The lender's name.  [default: the host's]"),
    ] = None,
    *,
    place: Place,
    as_json: JsonOption = False,
) -> None:
    """Start a lender and leave it running, or change its size."""
    from softub.cli import _pool

    with _pool.opened(*place) as pool:
        _pool.lend(pool, size, name, as_json)


@app.command("list")
@pool_options
def list_(*, place: Place, as_json: JsonOption = False) -> None:
    """List the lenders, regions and tenants."""
    from softub.cli import _pool

    with _pool.opened(*place) as pool:
        _pool.show(pool, as_json)


@app.command()
@pool_options
def drain(
    lender: Annotated[str, Argument(metavar="LENDER", help="Its name.")],
    force: Annotated[
        bool, Option("--force", help="Move nothing, and delete the regions that need it.")
    ] = False,
    wait: Annotated[
        float, Option(metavar="SECONDS", help="How long to wait for it to finish.")
    ] = 600.0,
    *,
    place: Place,
    as_json: JsonOption = False,
) -> None:
    """Move a lender's data to the others, and end it."""
    from softub.cli import _pool

    with _pool.opened(*place) as pool:
        _pool.drain(pool, lender, force, wait, as_json)


@app.command()
@pool_options
def delete(region: RegionArgument, *, place: Place, as_json: JsonOption = False) -> None:
    """Give a region's memory back, and lock out whoever has it open."""
    from softub.cli import _pool

    with _pool.opened(*place) as pool:
        _pool.delete(pool, region, as_json)


@app.command()
@pool_options
def quota(
    tenant: Annotated[str, Argument(metavar="TENANT", help="Its name.")],
    size: Annotated[str, Argument(metavar="SIZE|none", help="As in 4GiB.")],
    *,
    place: Place,
    as_json: JsonOption = False,
) -> None:
    """Limit what a tenant may hold."""
    from softub.cli import _pool

    with _pool.opened(*place) as pool:
        _pool.quota(pool, tenant, size, as_json)


@app.command()
@pool_options
def hot(
    region: RegionArgument,
    count: Annotated[int, Option(metavar="N", help="How many pages to list.")] = 10,
    *,
    place: Place,
    as_json: JsonOption = False,
) -> None:
    """List the pages of a region that are used most."""
    from softub.cli import _pool

    with _pool.opened(*place) as pool:
        _pool.hot(pool, region, count, as_json)
