"""`softub pool`."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import softub
from softub import memory
from softub._base import SIZE, split_address
from softub._coord import logged
from softub._core import Settings
from softub.cli._failure import EXPECTED, BadUsage, Failure
from softub.cli._options import (
    DEVICE_OPTIONS,
    JsonOption,
    PoolOption,
    StoreOption,
    command_group,
    grouped,
)
from softub.cli._output import section, short_size, tell

app = command_group("Lend memory to a pool, and look after it.")

RegionArgument = Annotated[str, Argument(metavar="REGION", help="Its name or id.")]


@contextmanager
def _opened(pool: str | None, store: str | None, **settings: Any) -> Iterator["memory.Pool"]:
    with Settings(**settings).open() as device, memory.Pool(device, pool, store=store) as opened:
        try:
            yield opened
        except softub.Error:
            raise
        except ValueError as error:
            raise BadUsage(str(error)) from None


_OF_THE_DEVICE = ("address", "key", "trusted", "fabric", "node", "partition")
_OPTIONS = {"pool": PoolOption, "store": StoreOption} | {
    name: DEVICE_OPTIONS[name] for name in _OF_THE_DEVICE
}
pool_options = grouped("pool", _opened, **_OPTIONS)


@app.command()
@grouped("options", lambda **given: nullcontext(given), **_OPTIONS)
def lend(
    size: Annotated[str, Argument(metavar="SIZE", help="As in 4GiB.")],
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="The lender's name.  [default: the host's]"),
    ] = None,
    device: Annotated[
        str, Option("--device", metavar="cuda:N", help="The GPU whose memory to lend.")
    ] = "cpu",
    foreground: Annotated[
        bool, Option("--foreground", help="Be the lender, and log to stderr, as for a service.")
    ] = False,
    ready_file: Annotated[
        Path | None,
        Option(metavar="FILE", help="With --foreground, a file that exists while it lends."),
    ] = None,
    *,
    options: dict[str, Any],
    as_json: JsonOption = False,
) -> None:
    """Start a lender and leave it running, or change its size. SIGTERM drains it."""
    if ready_file and not foreground:
        raise BadUsage("--ready-file needs --foreground")
    # The port is for the lender, so this command's own device must not take it.
    address = options["address"] or os.environ.get("SOFTUB_ADDRESS", "")
    (host, given), port = split_address(address), None
    if host and given.isascii() and given.isdecimal():
        options["address"], port = host, int(given)
    if not foreground:
        with _opened(**options) as pool:
            _announce(pool, pool.lend(size, name, device=device, port=port), device, as_json)
        return
    with ExitStack() as stack:
        with _opened(**options) as pool:
            lender = memory.ForegroundLender(pool, size, name, device, port, ready_file)
            stack.enter_context(lender)
            # It has joined, and may hold data already.
            with logged("print the lender's description", *EXPECTED):
                _announce(pool, lender.name, device, as_json)
                sys.stdout.flush()
        status = lender.run()
    # Its threads may be waiting for a silent peer.
    os._exit(status)


def _announce(pool: "memory.Pool", name: str, device: str, as_json: bool) -> None:
    # One that is lost comes after its successor.
    if not (lender := next((e for e in pool.describe()["lenders"] if e["name"] == name), None)):
        raise Failure(f"the lender {name!r} has started, and has been drained already")
    of_gpu = "" if device == "cpu" else f" of {device}"
    text = f"{name} lends {short_size(lender['size'])}{of_gpu} to the pool {pool.name}"
    tell({"pool": pool.name, **lender}, f"{text}, in process {lender['pid']}.", as_json)


@app.command("list")
@pool_options
def list_(*, pool: "memory.Pool", as_json: JsonOption = False) -> None:
    """List the lenders, regions and tenants."""
    found = pool.describe()
    lenders = (
        (
            each["name"],
            each["state"],
            short_size(each["size"]),
            short_size(each["used"]),
            each["node"] or each["address"],
            f"{each['pid']} on {each['host']}",
            each["device"],
        )
        for each in found["lenders"]
    )
    tenants = (
        (
            each["name"],
            short_size(each["used"]),
            "-" if each["quota"] is None else short_size(each["quota"]),
        )
        for each in found["tenants"]
    )
    sections = [
        f"Pool {found['name']}, in {found['store']}",
        section("Lenders", ["name", "state", "size", "used", "at", "process", "device"], lenders),
        section(
            "Regions",
            ["name or id", "state", "size", "copies", "tenant", "owner", "device", "lenders"],
            map(_region, found["regions"]),
        ),
        section("Tenants", ["name", "used", "quota"], tenants),
        *(f"{each['name']}: {each['problem']}" for each in found["lenders"] if each["problem"]),
        *(f"{name} has yet to report what it holds" for name in found["unreported"]),
        *(
            f"{each['name']} is the name of {' and '.join(each['regions'])}; delete all but one"
            for each in found["conflicts"]
        ),
    ]
    tell(found, "\n\n".join(sections), as_json)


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
    pool: "memory.Pool",
    as_json: JsonOption = False,
) -> None:
    """Move a lender's data to the others, and end it."""
    before = pool.describe()["regions"]
    pool.drain(lender, force=force, timeout=wait)
    left = {each["id"] for each in pool.describe()["regions"]}
    deleted = [
        each["name"] or each["id"]
        for each in before
        if force and lender in each["lenders"] and each["id"] not in left
    ]
    text = f"{lender} has left the pool {pool.name}."
    if deleted:
        text += f" These regions went with it: {', '.join(deleted)}."
    tell({"pool": pool.name, "lender": lender, "deleted": deleted}, text, as_json)


@app.command()
@pool_options
def delete(region: RegionArgument, *, pool: "memory.Pool", as_json: JsonOption = False) -> None:
    """Give a region's memory back, and lock out whoever has it open."""
    pool.delete(region)
    tell({"pool": pool.name, "deleted": region}, f"The region {region} is deleted.", as_json)


@app.command()
@pool_options
def quota(
    tenant: Annotated[str, Argument(metavar="TENANT", help="Its name.")],
    size: Annotated[str, Argument(metavar="SIZE|none", help="As in 4GiB.")],
    *,
    pool: "memory.Pool",
    as_json: JsonOption = False,
) -> None:
    """Limit what a tenant may hold."""
    pool.set_quota(tenant, None if size == "none" else size)
    nbytes = None if size == "none" else int(SIZE.read(size))
    text = (
        f"{tenant} has no quota." if nbytes is None else f"{tenant} may hold {short_size(nbytes)}."
    )
    tell({"pool": pool.name, "tenant": tenant, "quota": nbytes}, text, as_json)


@app.command()
@pool_options
def hot(
    region: RegionArgument,
    count: Annotated[int, Option(metavar="N", help="How many pages to list.")] = 10,
    *,
    pool: "memory.Pool",
    as_json: JsonOption = False,
) -> None:
    """List the pages of a region that are used most."""
    pages = pool._hot_pages(region, count)
    rows = ((SIZE.write(offset), f"{accesses:,}") for offset, accesses in pages)
    result = [{"offset": offset, "accesses": accesses} for offset, accesses in pages]
    text = section("Pages of 1MiB", ["offset", "accesses"], rows)
    tell({"pool": pool.name, "region": region, "pages": result}, text, as_json)


def _region(region: dict[str, Any]) -> tuple[object, ...]:
    owner = region["owner"]
    return (
        region["name"] or region["id"],
        region["state"],
        short_size(region["size"]),
        region["copies"],
        region["tenant"],
        f"{owner['pid']} on {owner['host']}" if owner else "-",
        region["device"],
        " ".join(region["lenders"]),
    )
