"""A part's process. It reads its plan from its starter, and answers once clients may come."""

import socket
from contextlib import suppress

from softub.fabric._live import _wire


def main() -> None:
    # First of all, so that the two processes import side by side.
    ubfm = _wire.spawn("_ubfm_main")
    try:
        from softub.fabric._live import _lifetime

        starter = _wire.Line(socket.socket(fileno=0))
        with suppress(ConnectionError):
            if order := starter.receive(_wire.PATIENCE):
                _lifetime.run(order, starter, ubfm)
    finally:
        ubfm.process.kill()
        ubfm.process.wait()


if __name__ == "__main__":
    main()
