"""Views of a GPU region, over its lenders' own memory.

A view cannot be recalled, and may outlive its handle and its lease. So it is made with a ticket of
its own, which the lender revokes to learn whether any is alive before it moves or frees a stripe.
"""

import time
from contextlib import suppress

from softub._base import AccessDenied, PeerLost, Stopwatch, Timeout
from softub._core import AcceleratorBuffer, RemoteSegment
from softub.memory._pool._borrower._client import RegionClient
from softub.memory._pool._records._errors import Later, LeaseExpired
from softub.memory._pool._records._state import Replica

_POLL_INTERVAL = 0.02


class Views:
    def __init__(self, client: RegionClient) -> None:
        self._client = client
        # By stripe: the copy that was last viewed, and the import for it.
        self._imports: dict[int, tuple[Replica, RemoteSegment]] = {}

    def open(self, index: int, offset: int, nbytes: int) -> AcceleratorBuffer:
        """`offset` is within the stripe, which has one copy."""
        client, waited = self._client, Stopwatch()
        while True:
            with suppress(Later), client.using([index]):
                client.check_answering([index])
                (replica,) = client.stripes[index].copies
                try:
                    return self._import(index, replica).view(offset, nbytes)
                except LeaseExpired:
                    raise client.expire() from None
                except AccessDenied:
                    self._imports.pop(index, None)
                except PeerLost as error:
                    client.fail_over(index, {replica: error}, set())
                    raise
            if waited.read() > client.rpc.timeout:
                raise Timeout(
                    f"view of region {client.record.label!r}: it has been moving for "
                    f"{client.rpc.timeout:g} s; see `softub pool list`"
                )
            time.sleep(_POLL_INTERVAL)

    def close(self) -> None:
        """The views stay."""
        for _, remote in list(self._imports.values()):
            remote.close()

    def _import(self, index: int, replica: Replica) -> RemoteSegment:
        if (known := self._imports.get(index)) is None or known[0] != replica:
            client = self._client
            answer = client.rpc.call(
                client.lenders[replica.lender],
                "view",
                region=client.record.id,
                index=index,
                replica=replica.id,
                holder=client.holder.id,
            )
            known = replica, client.rpc.device.import_segment(answer["ticket"])
            self._imports[index] = known
        return known[1]
