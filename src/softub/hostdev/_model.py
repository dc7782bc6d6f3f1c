"""The base of device models."""

import math
import operator
from collections.abc import Callable
from typing import Self

from softub._base import Closed, Opcode, Resource, public
from softub._core import Data, Device, _native
from softub.hostdev._layout import MAX_VECTORS
from softub.hostdev._register import Register, RegisterFile, check_plain
from softub.hostdev._server import Server
from softub.hostdev._wire import check_managed

_LONGEST_DELAY = 1e6
_LARGEST = {
    "vendor_id": 0xFFFF,
    "device_id": 0xFFFF,
    "revision": 0xF,
    "serial": (1 << 64) - 1,
    "class_code": 0xFFFF,
    "vectors": MAX_VECTORS,
}


@public("softub.hostdev")
class Model(Resource):
    """A device, written in Python. A subclass sets the identity below, and has `Register`s.

    Its handlers, `reset` and the work given to `later` run one at a time, on one thread.
    """

    vendor_id = 0xFFFF
    device_id = 0
    revision = 0
    serial = 0
    # The base class in the low byte, and the subclass in the high one.
    class_code = 0xFF
    vectors = 1
    # In virtual time, the real seconds for which a handler may run without letting time pass.
    max_turn: float | None = 60.0

    # Mangled, so that they are not in the way of a subclass's own names.
    __server: Server | None = None
    __registers: RegisterFile | None = None

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        for name, member in vars(Model).items():
            if callable(member) and isinstance(getattr(cls, name), Register):
                raise ValueError(
                    f"{cls.__name__}: the register {getattr(cls, name)} hides Model.{name}(); "
                    "give it another name"
                )
        check_plain(cls.reset)

    def serve(self, device: Device) -> Self:
        """Become `device` to the hosts of its partition, until either is closed."""
        check_managed("serve", device)
        if self.__server is not None and not self.__server.closed:
            raise ValueError("serve: this model is already being served; make another")
        for name, largest in _LARGEST.items():
            value = getattr(self, name)
            if not isinstance(value, int) or not 0 <= value <= largest:
                raise ValueError(
                    f"{type(self).__name__}.{name} must be an integer from 0 to "
                    f"{largest:#x}, got {value!r}"
                )
        if self.max_turn is not None:
            _checked_delay(self.max_turn)
        self.__registers = self.__registers or RegisterFile(self)
        self.__server = Server(self, self.__registers, device)
        self.__server.start()
        return self

    def reset(self) -> None:
        """Called when a host claims or releases it, after its registers have been reset."""

    def dma_read(self, address: int, nbytes: int) -> bytes:
        """Return bytes of the host's memory."""
        if not 0 <= operator.index(nbytes) <= Server.MAX_DMA:
            raise ValueError(f"nbytes must be from 0 to {Server.MAX_DMA:,}, got {nbytes:,}")
        result, out = _native.Buffer.blank_bytes(nbytes)
        self.__serving().dma(Opcode.READ, address, out, nbytes)
        return result

    def dma_write(self, address: int, data: Data) -> None:
        """Copy `data` into the host's memory, and return when it is there."""
        nbytes = _native.Buffer.borrow(data, False).size
        if nbytes > Server.MAX_DMA:
            raise ValueError(f"data must have at most {Server.MAX_DMA:,} bytes, got {nbytes:,}")
        self.__serving().dma(Opcode.WRITE, address, data, nbytes)

    def interrupt(self, vector: int = 0) -> None:
        """Signal the host, or while it masks the vector, leave that pending."""
        if not 0 <= operator.index(vector) < self.vectors:
            raise ValueError(f"there is no vector {vector}: the model has {self.vectors}")
        self.__serving().interrupt(1 << vector)

    def later(self, work: Callable[[], object], delay: float = 0) -> None:
        """Call `work` after the present access is answered and `delay` seconds have passed."""
        if not callable(work):
            raise TypeError(f"later takes a function to call, got {type(work).__name__}")
        check_plain(work)
        self.__serving().later(work, _checked_delay(delay))

    def sleep(self, seconds: float) -> None:
        """Stay busy for that long, in the fabric's time."""
        self.__serving().sleep(_checked_delay(seconds))

    def close(self) -> None:
        """Stop serving. It waits up to the device's timeout for a handler that is running."""
        if self.__server is not None:
            self.__server.close()

    def __serving(self) -> Server:
        if self.__server is None:
            raise Closed("the model is not being served; call serve(device) first")
        if self.__server.closed:
            raise Closed("the model is closed")
        return self.__server


def _checked_delay(seconds: float) -> float:
    if math.isnan(seconds) or not 0 <= seconds <= _LONGEST_DELAY:
        raise ValueError(f"a delay must be from 0 to {_LONGEST_DELAY:,.0f} seconds, got {seconds}")
    return seconds
