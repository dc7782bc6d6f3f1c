"""A node's side of the tables that change at once: staging, and the commit."""

from collections.abc import Callable

from softub._core import _native
from softub._management import Malformed, Refusal, Status, images


class Staged:
    """The registers of one table. `apply` raises Malformed, having changed nothing, or succeeds."""

    def __init__(self, apply: Callable[[bytes], None]) -> None:
        self._apply = apply
        self._image = bytearray()
        self.checksum = images.checksum(b"")

    def write(self, word: int, data: bytes) -> None:
        end = word * 4 + len(data)
        if end > images.MAX_IMAGE:
            raise Refusal(Status.OUT_OF_RESOURCES)
        self._image += bytes(max(0, end - len(self._image)))
        self._image[word * 4 : end] = data

    def commit(self, checksum: int) -> None:
        content = images.content_of(bytes(self._image))
        if checksum != images.checksum(content):
            # The image is gone when a commit is repeated because its answer was lost.
            if checksum == self.checksum:
                return
            raise Refusal(Status.EXECUTION_FAILED)
        self.install(content)
        self._image.clear()

    def install(self, content: bytes) -> None:
        try:
            self._apply(content)
        except Malformed:
            raise Refusal(Status.BAD_PARAMETER) from None
        self.checksum = images.checksum(content)


class Directory(Staged):
    """Where each EID and IP address is now. The nodes of a part share one."""

    def __init__(self, network: _native.Network, part: int) -> None:
        super().__init__(self._replace)
        self.part = part
        self._network = network
        self._entries: dict[int, tuple[int, int]] = {}

    def _replace(self, content: bytes) -> None:
        entries = images.decode_directory(content)
        self._network.set_ip_routes(images.decode_ip_routes(content))
        for eid in self._entries:
            if eid not in entries:
                self._network.set_directory(eid, 0, 0)
        for eid, entry in entries.items():
            if self._entries.get(eid) != entry:
                self._network.set_directory(eid, *entry)
        self._entries = entries
