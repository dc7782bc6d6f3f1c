"""How the bytes of a collective move.

A rank copies what it sends into its outbox and offers it. The other rank reads it, with reduce if
the schedule says so, and says that it is done. So only a rank itself touches its caller's memory,
and it alone decides the order in which contributions are combined.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from softub._core import divide, reduce
from softub.collectives._calls import Bytes, Mismatch, ReduceOp
from softub.collectives._mailbox import AGREE, DONE, OFFER, READ, Mailbox
from softub.collectives._messenger import INLINE
from softub.collectives._plan import Move
from softub.collectives._staging import Stager

_LINE = 64
_BANKS = 2


def piece_size(ranks: int) -> int:
    """The most bytes of one rank's chunk that pass through a schedule at a time."""
    bank = min(max(ranks * (256 << 10), 4 << 20), 16 << 20)
    return bank // ranks // _LINE * _LINE


def outbox_size(ranks: int) -> int:
    return _BANKS * ranks * piece_size(ranks)


class Exchange:
    def __init__(self, mailbox: Mailbox, ranks: int) -> None:
        self._mailbox = mailbox
        self._rank = mailbox.rank
        self._ranks = ranks
        self._piece = piece_size(ranks)
        self._outbox = np.frombuffer(mailbox.segment.buffer, np.uint8)
        # One bank is filled while the other is read.
        self._bank = 0
        self._readers: list[list[int]] = [[] for _ in range(_BANKS)]
        self._stager = Stager()
        self._scratch = np.empty((ranks, self._piece), np.uint8)

    def extremes(self, text: str) -> tuple[tuple[str, int], tuple[str, int]]:
        """The least and the greatest of all ranks' texts, each with its rank. It is a barrier."""
        lowest = highest = text, self._rank
        distance = 1
        while distance < self._ranks:
            body = f"{lowest[1]}\0{highest[1]}\0{lowest[0]}\0{highest[0]}".encode()
            self._mailbox.send((self._rank + distance) % self._ranks, AGREE, body)
            heard = self._mailbox.take((self._rank - distance) % self._ranks, AGREE)
            low_rank, high_rank, low, high = heard.decode().split("\0")
            lowest = min(lowest, (low, int(low_rank)))
            highest = max(highest, (high, int(high_rank)))
            distance *= 2
        return lowest, highest

    def agree(self, call: str, flag: bool) -> bool:
        """Check that all ranks make this call, and return whether any of them has set `flag`."""
        (low, low_rank), (high, high_rank) = self.extremes(f"{call}{flag:d}")
        if low[:-1] != high[:-1]:
            raise Mismatch(
                f"rank {low_rank} called {low[:-1]}, but rank {high_rank} called {high[:-1]}; "
                "all ranks must make the same calls in the same order"
            )
        return high[-1] == "1"

    def run(
        self,
        moves: Sequence[Move],
        sources: Sequence[Bytes],
        targets: Sequence[Bytes | None],
        reduction: ReduceOp | None = None,
    ) -> list[Bytes]:
        """Take up to a piece of each chunk through a schedule, and return where each now is.

        A chunk is read from its source until it first changes. It then lives in its target, or in
        scratch memory if it has none, so a source that is not also the target never changes.
        """
        chunks = list(sources)

        def changing(index: int, keep: bool) -> Bytes:
            target = targets[index]
            if chunks[index] is sources[index] and target is not sources[index]:
                if target is None:
                    target = self._scratch[index, : len(sources[index])]
                if keep:
                    target[:] = sources[index]
                chunks[index] = target
            return chunks[index]

        for outgoing, incoming, completes in moves:
            self._offer(([chunks[i] for i in sent], readers) for sent, readers in outgoing)
            self._accept(
                (peer, [changing(i, reduces) for i in taken], reduction if reduces else None)
                for peer, _, taken, reduces in incoming
            )
            if reduction and reduction.divisor > 1:
                for index in completes:
                    divide(chunks[index], reduction.code, reduction.divisor)
        return chunks

    def all_to_all(self, outs: Sequence[Bytes], parts: Sequence[Bytes]) -> None:
        rank, ranks = self._rank, self._ranks
        ahead = [(rank + n) % ranks for n in range(1, ranks)]
        for peer in ahead:
            self._mailbox.send(peer, OFFER, b"%d" % len(parts[peer]))
        sizes = {peer: int(self._mailbox.take(peer, OFFER)) for peer in ahead}
        mismatches = [
            f"rank {peer} sends {size:,} bytes to rank {rank}, which expects {len(outs[peer]):,}"
            for peer, size in {**sizes, rank: len(parts[rank])}.items()
            if size != len(outs[peer])
        ]
        if mismatch := self.extremes(max(mismatches, default=""))[1][0]:
            raise Mismatch(f"in all_to_all, {mismatch}; make their splits match")

        outs[rank][:] = parts[rank]
        longest = max((max(len(outs[peer]), len(parts[peer])) for peer in ahead), default=0)
        for start in range(0, longest, self._piece):
            piece = slice(start, start + self._piece)
            self._offer(([parts[peer][piece]], [peer]) for peer in ahead)
            self._accept((peer, [outs[peer][piece]], None) for peer in reversed(ahead))

    def finish(self) -> None:
        """After this the others need nothing more of this rank."""
        for readers in self._readers:
            while readers:
                self._mailbox.take(readers.pop(), DONE)
        self._mailbox.drain(self._mailbox.timeout)
        self._stager.end_collective()

    def _offer(self, offers: Iterable[tuple[list[Bytes], list[int]]]) -> None:
        mailbox = self._mailbox
        end = None
        for pieces, readers in offers:
            size = sum(map(len, pieces))
            if size == 0:
                continue
            if size <= INLINE:
                body = b"".join([piece.tobytes() for piece in pieces])
            else:
                if end is None:
                    end = self._next_bank()
                body = b"%d" % end
                # What goes by the wire is read again by this core.
                copy = self._stager.copy if readers[0] in mailbox.direct else np.copyto
                for piece in pieces:
                    copy(self._outbox[end : end + len(piece)], piece)
                    end += len(piece)
                end += -end % _LINE
                self._readers[self._bank] += readers
            for reader in readers:
                mailbox.send(reader, OFFER, body)

    def _next_bank(self) -> int:
        # A reader finishes offers in order, so its oldest DONE is for the older bank.
        self._bank = (self._bank + 1) % _BANKS
        readers = self._readers[self._bank]
        while readers:
            self._mailbox.take(readers.pop(), DONE)
        return self._bank * self._ranks * self._piece

    def _accept(self, offers: Iterable[tuple[int, list[Bytes], ReduceOp | None]]) -> None:
        mailbox = self._mailbox
        reading: list[int] = []
        for peer, pieces, reduction in offers:
            size = sum(map(len, pieces))
            if size == 0:
                continue
            body = mailbox.take(peer, OFFER)
            if size <= INLINE:
                _unpack(body, pieces, reduction)
                continue
            mailbox.read(peer, pieces, int(body), reduction)
            reading.append(peer)
            if reduction:
                self._finish_reads(reading)
        self._finish_reads(reading)

    def _finish_reads(self, peers: list[int]) -> None:
        for peer in peers:
            self._mailbox.take(peer, READ)
            self._mailbox.owe_done(peer)
        peers.clear()


def _unpack(body: bytes, pieces: list[Bytes], reduction: ReduceOp | None) -> None:
    rest = np.frombuffer(body, np.uint8)
    for piece in pieces:
        if reduction:
            reduce(piece, rest[: len(piece)], reduction.code)
        else:
            piece[:] = rest[: len(piece)]
        rest = rest[len(piece) :]
