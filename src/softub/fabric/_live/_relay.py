"""Keeps tickets out of the messages between parts, since etcd writes those to its disks.

The ticket waits in a spare slot of the asker's Entity, which the UBFM reads or writes in-band.
"""

import secrets
from collections.abc import Awaitable, Callable

from softub._base import Closed, eid_text
from softub._core import Ticket
from softub.fabric._node._entities import MAX_TICKETS, padded, unpadded
from softub.fabric._node._part import Part
from softub.fabric._requests import Reply, Request


async def ask_remote(
    part: Part, request: Request, ask: Callable[[Request], Awaitable[Reply | None]]
) -> Reply | None:
    operation = request.get("op")
    if operation not in ("publish", "fetch"):
        return await ask(request)
    registered = (r for a in part.agents.values() for r in a.space.entities.registered.values())
    asker = next((r for r in registered if eid_text(r.eid) == request.get("eid")), None)
    if asker is None:
        raise Closed(f"{operation}: the device is not attached to this fabric; open another")
    # Random, so that a late write for an abandoned request finds no slot.
    slot = MAX_TICKETS + secrets.randbits(31)
    given = operation == "publish"
    asker.tickets[slot] = padded(Ticket.parse(str(request.get("ticket")))) if given else b""
    try:
        reply = await ask({**request, "ticket": None, "slot": slot})
        return {"ticket": unpadded(asker.tickets[slot])} if reply == {} and not given else reply
    finally:
        del asker.tickets[slot]
