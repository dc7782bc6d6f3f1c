"""`softub store`."""

import os
import re
from typing import Annotated, Any

from typer import Argument, Option

import softub
from softub import _observe, memory
from softub.cli._failure import BadUsage, Failure
from softub.cli._options import JsonOption, command_group
from softub.cli._output import section, short_size, tell
from softub.cli._pool import pool_options

app = command_group("Look inside a pool's stores of objects, and empty them.")

NameArgument = Annotated[str, Argument(metavar="NAME", help="The store's name.")]
WaitOption = Annotated[
    float, Option(metavar="SECONDS", min=0.001, help="How long to wait for a silent lender.")
]
_WAIT = 30.0
_SIZES = ("size", "capacity", "used", "pinned")
_COUNTS = ("objects", "hits", "stored", "evicted")


@app.command("list")
@pool_options
def list_(*, pool: "memory.Pool", as_json: JsonOption = False) -> None:
    """List the stores, and how full each is."""
    found = list(_observe.described_stores(pool, sorted(softub.store.Store.names(pool))))
    rows = ((each["name"], _readiness(each["shards"]), *_figures(each["shards"])) for each in found)
    text = section(f"Stores of the pool {pool.name}", ["name", "shards", *_SIZES, *_COUNTS], rows)
    tell({"pool": pool.name, "stores": found}, text, as_json)


@app.command()
@pool_options
def show(name: NameArgument, *, pool: "memory.Pool", as_json: JsonOption = False) -> None:
    """List a store's shards."""
    with softub.store.Store(name, pool) as opened:
        found = opened.describe()
    rows = ((each["lender"], each["state"], *_figures([each])) for each in found["shards"])
    text = section(f"Shards of the store {name}", ["lender", "state", *_SIZES, *_COUNTS], rows)
    tell({"pool": pool.name, **found}, text, as_json)


@app.command()
@pool_options
def keys(name: NameArgument, *, pool: "memory.Pool", as_json: JsonOption = False) -> None:
    r"""Print a store's keys, one to a line. Bytes other than printable ASCII are as in \x1b."""
    with softub.store.Store(name, pool) as opened:
        found: list[str] = []
        for key in map(_escaped, opened.keys()):
            found.append(key) if as_json else print(key)
        for shard in opened.describe()["shards"]:
            if shard["state"] == "silent":
                raise Failure(f"the lender {shard['lender']!r} is silent, so its keys are missing")
    if as_json:
        tell({"pool": pool.name, "name": name, "keys": found}, "", as_json)


@app.command()
@pool_options
def remove(
    name: NameArgument,
    keys: Annotated[list[str], Argument(metavar="KEY...", help="As `softub store keys` prints.")],
    wait: WaitOption = _WAIT,
    *,
    pool: "memory.Pool",
    as_json: JsonOption = False,
) -> None:
    """Remove objects, even pinned ones."""
    wanted = list(dict.fromkeys(map(_unescaped, keys)))
    with softub.store.Store(name, pool) as opened:
        answers = dict(zip(map(_escaped, wanted), opened.remove(wanted, timeout=wait), strict=True))
    lines = (f"{key} {'is removed' if was else 'was not there'}." for key, was in answers.items())
    tell({"pool": pool.name, "name": name, "removed": answers}, "\n".join(lines), as_json)


@app.command()
@pool_options
def clear(
    name: NameArgument,
    wait: WaitOption = _WAIT,
    *,
    pool: "memory.Pool",
    as_json: JsonOption = False,
) -> None:
    """Remove all objects at once, and keep the store's memory."""
    with softub.store.Store(name, pool) as opened:
        opened.clear(timeout=wait)
    tell({"pool": pool.name, "cleared": name}, f"The store {name} is cleared.", as_json)


@app.command()
@pool_options
def delete(name: NameArgument, *, pool: "memory.Pool", as_json: JsonOption = False) -> None:
    """Give a store's memory back to the pool."""
    if name not in softub.store.Store.names(pool):
        raise Failure(f"the pool {pool.name!r} does not have the store {name!r}")
    softub.store.Store.delete(pool, name)
    tell({"pool": pool.name, "deleted": name}, f"The store {name} is deleted.", as_json)


def _readiness(shards: list[dict[str, Any]]) -> str:
    silent = sum(each["state"] == "silent" for each in shards)
    return f"{len(shards)}, {silent} silent" if silent else str(len(shards))


def _figures(shards: list[dict[str, Any]]) -> list[str]:
    """The totals of those that answer."""
    ready = [each for each in shards if each["state"] == "ready"]
    totals = {name: sum(each[name] for each in ready) for name in (*_SIZES, *_COUNTS)}
    shown = [*(short_size(totals[name]) for name in _SIZES), *(f"{totals[n]:,}" for n in _COUNTS)]
    return ["-"] * len(shown) if shards and not ready else shown


def _escaped(key: bytes) -> str:
    return re.sub(rb"[^ -\[\]-~]", lambda found: b"\\x%02x" % found[0][0], key).decode()


def _unescaped(text: str) -> bytes:
    def byte(found: re.Match[bytes]) -> bytes:
        if not found[1]:
            raise BadUsage(r"a backslash in a key must start a byte, as in \x1b; its own is \x5c")
        return bytes([int(found[1], 16)])

    return re.sub(rb"\\(?:x([0-9a-fA-F]{2}))?", byte, os.fsencode(text))
