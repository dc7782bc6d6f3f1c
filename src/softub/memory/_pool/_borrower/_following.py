"""Preparing a handle's coherent windows to follow a stripe, before any of them has to wait."""

from collections.abc import Sequence
from typing import Any

from softub._core import Extent, Follower, RemoteSegment
from softub.memory._pool._borrower._client import RegionClient
from softub.memory._pool._borrower._heirs import MappedRange
from softub.memory._pool._borrower._mapping import RegionWindow
from softub.memory._pool._peers._calls import MAX_SILENCE
from softub.memory._pool._records._errors import Later
from softub.memory._pool._records._state import Move, State, remembers


def follow(
    client: RegionClient,
    windows: Sequence[RegionWindow],
    closed: Sequence[MappedRange],
    index: int,
    move: Move,
    state: State,
) -> Follower:
    """If the source runs softub 0.1, which copies once all have paused, they leave it at once."""
    if not remembers(move.target.lender):
        raise Later(
            f"a coherent window cannot follow it to {state.lenders[move.target.lender].name!r}, "
            "which runs softub 0.1; close the window, or drain that lender too"
        )

    def ask(lender: str) -> dict[str, RemoteSegment]:
        peer = client.lenders[lender] = state.lenders[lender].peer
        fields: dict[str, Any] = {
            "region": client.record.id,
            "index": index,
            "piece": move.target.id,
            "holder": client.holder,
            "access": client.access,
        }
        tickets = client.rpc.call(peer, "follow", None, MAX_SILENCE, **fields)["tickets"]
        return {
            name: client.rpc.device.import_segment(ticket, timeout=MAX_SILENCE)
            for name, ticket in tickets.items()
        }

    target = ask(move.target.lender)
    source = ask(move.source.lender)["signal"] if remembers(move.source.lender) else None
    parts = [
        (window, window._place(index), Extent((target["copy"],), *window._parts[index]))
        for window in windows
    ]
    forwarded = [
        (each.forwarding, each.place(index), Extent((target["copy"],), *each.parts[index]))
        for each in closed
    ]
    try:
        return Follower(parts, forwarded, target["signal"], source)
    except ValueError as error:  # a window is pinned
        raise Later(str(error)) from None
