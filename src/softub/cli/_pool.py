"""`softub pool`: what its commands do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import softub
from softub._base import SIZE
from softub.cli._failure import BadUsage
from softub.cli._output import section, tell
from softub.cli._settings import Settings
from softub.memory import Pool


@contextmanager
def opened(name: str | None, store: str | None, settings: Settings) -> Iterator[Pool]:
    with settings.open() as device, Pool(device, name, store=store) as pool:
        try:
            yield pool
        except softub.Error:
            raise
        except ValueError as error:
            raise BadUsage(str(error)) from None


def lend(pool: Pool, size: str, name: str | None, as_json: bool) -> None:
    name = pool.lend(size, name)
    lender = next(each for each in pool.describe()["lenders"] if each["name"] == name)
    text = f"{name} lends {_size(lender['size'])} to the pool {pool.name}"
    tell({"pool": pool.name, **lender}, f"{text}, in process {lender['pid']}.", as_json)


def show(pool: Pool, as_json: bool) -> None:
    found = pool.describe()
    lenders = (
        (
            each["name"],
            each["state"],
            _size(each["size"]),
            _size(each["used"]),
            each["node"] or each["address"],
            f"{each['pid']} on {each['host']}",
        )
        for each in found["lenders"]
    )
    tenants = (
        (each["name"], _size(each["used"]), "-" if each["quota"] is None else _size(each["quota"]))
        for each in found["tenants"]
    )
    sections = [
        f"Pool {found['name']}, in {found['store']}",
        section("Lenders", ["name", "state", "size", "used", "at", "process"], lenders),
        section(
            "Regions",
            ["name or id", "state", "size", "copies", "tenant", "owner", "lenders"],
            map(_region, found["regions"]),
        ),
        section("Tenants", ["name", "used", "quota"], tenants),
        *(f"{each['name']}: {each['problem']}" for each in found["lenders"] if each["problem"]),
    ]
    tell(found, "\n\n".join(sections), as_json)


def drain(pool: Pool, lender: str, force: bool, wait: float, as_json: bool) -> None:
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


def delete(pool: Pool, region: str, as_json: bool) -> None:
    pool.delete(region)
    tell({"pool": pool.name, "deleted": region}, f"The region {region} is deleted.", as_json)


def quota(pool: Pool, tenant: str, size: str, as_json: bool) -> None:
    pool.set_quota(tenant, None if size == "none" else size)
    nbytes = None if size == "none" else int(SIZE.read(size))
    text = f"{tenant} has no quota." if nbytes is None else f"{tenant} may hold {_size(nbytes)}."
    tell({"pool": pool.name, "tenant": tenant, "quota": nbytes}, text, as_json)


def hot(pool: Pool, region: str, count: int, as_json: bool) -> None:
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
        _size(region["size"]),
        region["copies"],
        region["tenant"],
        f"{owner['pid']} on {owner['host']}" if owner else "-",
        " ".join(region["lenders"]),
    )


def _size(nbytes: int) -> str:
    unit = max(
        (u for u, worth in SIZE.units.items() if worth <= nbytes),
        key=SIZE.units.__getitem__,
        default="B",
    )
    return f"{nbytes / SIZE.units[unit]:.4g}{unit}"
