"""Many reads or writes of a region, in flight together."""

from collections.abc import Sequence
from typing import TypeAlias

from softub._base import AccessDenied, Error, PeerLost
from softub._core import NativeJetty, RemoteSegment, opcodes, take_error
from softub.memory._pool._hold import Hold
from softub.memory._pool._state import Piece

# A stripe, an offset in it, and the local bytes.
Part: TypeAlias = tuple[int, int, memoryview]
_Request: TypeAlias = tuple[tuple[Piece, RemoteSegment], int, memoryview]

_DEPTH = 1024
_MARKS = opcodes.ORDERS["so"], False, True


def write(hold: Hold, parts: Sequence[Part]) -> None:
    indexes = list({index for index, _, _ in parts})
    with hold.using(indexes):
        hold.check()
        copies = {index: hold.stripes[index].copies for index in indexes}
        requests = [(copy, at, view) for index, at, view in parts for copy in copies[index].items()]
        failed = _run(hold, opcodes.WRITE, requests)
        _give_up(hold, copies, failed)


def read(hold: Hold, parts: Sequence[Part]) -> None:
    indexes = list({index for index, _, _ in parts})
    with hold.using(indexes):
        hold.check()
        copies = {index: hold.stripes[index].copies for index in indexes}
        failed: dict[Piece, Error] = {}
        while True:
            first = {
                index: copy
                for index, each in copies.items()
                if (copy := next((c for c in each.items() if c[0] not in failed), None))
            }
            parts = [part for part in parts if part[0] in first]
            news = _run(hold, opcodes.READ, [(first[i], at, view) for i, at, view in parts])
            if not news:
                break
            failed |= news
            parts = [part for part in parts if first[part[0]][0] in news]
        _give_up(hold, copies, failed)


def _give_up(
    hold: Hold, copies: dict[int, dict[Piece, RemoteSegment]], failed: dict[Piece, Error]
) -> None:
    """Every stripe is seen to, since a copy that missed a write must not stay listed."""
    errors = []
    for index, each in copies.items() if failed else ():
        if here := {piece: failed[piece] for piece in each if piece in failed}:
            try:
                hold.give_up(index, here, each.keys() - here.keys())
            except Error as error:
                errors.append(error)
    if errors:
        raise errors[0]


def _run(hold: Hold, opcode: int, requests: Sequence[_Request]) -> dict[Piece, Error]:
    """Return the copies that failed. Requests to one copy take effect in order."""
    failed: dict[Piece, Error] = {}
    # The lenders that have not answered. Each further request would wait for the same silence.
    silent: dict[str, Error] = {}

    def collect(count: int) -> int:
        # The device ends a request whose peer is silent, so this wait needs no deadline.
        for done in jetty._collector._wait(count, None):
            if done.error is not None:
                error = take_error(done)
                if not isinstance(error, PeerLost | AccessDenied):
                    raise error
                failed.setdefault(done.wr_id, error)
                if isinstance(error, PeerLost):
                    silent[done.wr_id.lender] = error
        return count

    if not requests:
        return failed
    depth, flying = min(len(requests), _DEPTH), 0
    modes = opcodes.MODES["rol"], opcodes.TRANSPORTS["rtp"]
    jetty = NativeJetty(hold.line.device._native, depth, *modes)
    try:
        for (piece, copy), offset, view in requests:
            if flying == depth:
                flying -= collect(depth // 2)
            if piece.lender in silent:
                failed.setdefault(piece, silent[piece.lender])
            else:
                jetty._post(copy, opcode, view, offset, piece, *_MARKS)
                flying += 1
        collect(flying)
    finally:
        jetty._close()  # so that nothing touches the buffers after an interrupt
    return failed
