"""The options of `softub pool`. Each command imports its implementation only when it runs."""

from typing import Annotated

import typer
from typer import Argument, Option

from softub.cli._options import (
    AddressOption,
    FabricOption,
    JsonOption,
    KeyOption,
    NodeOption,
    PartitionOption,
    TrustedOption,
)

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


@app.command()
def lend(
    size: Annotated[str, Argument(metavar="SIZE", help="As in 4GiB.")],
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="The lender's name.  [default: the host's]"),
    ] = None,
    pool: PoolOption = None,
    store: StoreOption = None,
    address: AddressOption = None,
    key: KeyOption = None,
    trusted: TrustedOption = None,
    fabric: FabricOption = None,
    node: NodeOption = None,
    partition: PartitionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Start a lender and leave it running, or change its size."""
    from softub.cli import _pool

    with _pool.opened(pool, store, address, key, trusted, fabric, node, partition) as opened:
        _pool.lend(opened, size, name, as_json)


@app.command("list")
def list_(
    pool: PoolOption = None,
    store: StoreOption = None,
    address: AddressOption = None,
    key: KeyOption = None,
    trusted: TrustedOption = None,
    fabric: FabricOption = None,
    node: NodeOption = None,
    partition: PartitionOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the lenders, regions and tenants."""
    from softub.cli import _pool

    with _pool.opened(pool, store, address, key, trusted, fabric, node, partition) as opened:
        _pool.show(opened, as_json)


@app.command()
def drain(
    lender: Annotated[str, Argument(metavar="LENDER", help="Its name.")],
    force: Annotated[
        bool, Option("--force", help="Move nothing, and delete the regions that need it.")
    ] = False,
    wait: Annotated[
        float, Option(metavar="SECONDS", help="How long to wait for it to finish.")
    ] = 600.0,
    pool: PoolOption = None,
    store: StoreOption = None,
    address: AddressOption = None,
    key: KeyOption = None,
    trusted: TrustedOption = None,
    fabric: FabricOption = None,
    node: NodeOption = None,
    partition: PartitionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Move a lender's data to the others, and end it."""
    from softub.cli import _pool

    with _pool.opened(pool, store, address, key, trusted, fabric, node, partition) as opened:
        _pool.drain(opened, lender, force, wait, as_json)


@app.command()
def delete(
    region: RegionArgument,
    pool: PoolOption = None,
    store: StoreOption = None,
    address: AddressOption = None,
    key: KeyOption = None,
    trusted: TrustedOption = None,
    fabric: FabricOption = None,
    node: NodeOption = None,
    partition: PartitionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give a region's memory back, and lock out whoever has it open."""
    from softub.cli import _pool

    with _pool.opened(pool, store, address, key, trusted, fabric, node, partition) as opened:
        _pool.delete(opened, region, as_json)


@app.command()
def quota(
    tenant: Annotated[str, Argument(metavar="TENANT")],
    size: Annotated[str, Argument(metavar="SIZE|none", help="As in 4GiB.")],
    pool: PoolOption = None,
    store: StoreOption = None,
    address: AddressOption = None,
    key: KeyOption = None,
    trusted: TrustedOption = None,
    fabric: FabricOption = None,
    node: NodeOption = None,
    partition: PartitionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Limit what a tenant may hold."""
    from softub.cli import _pool

    with _pool.opened(pool, store, address, key, trusted, fabric, node, partition) as opened:
        _pool.quota(opened, tenant, size, as_json)


@app.command()
def hot(
    region: RegionArgument,
    count: Annotated[int, Option(metavar="N", help="How many pages to list.")] = 10,
    pool: PoolOption = None,
    store: StoreOption = None,
    address: AddressOption = None,
    key: KeyOption = None,
    trusted: TrustedOption = None,
    fabric: FabricOption = None,
    node: NodeOption = None,
    partition: PartitionOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the pages of a region that are used most."""
    from softub.cli import _pool

    with _pool.opened(pool, store, address, key, trusted, fabric, node, partition) as opened:
        _pool.hot(opened, region, count, as_json)
