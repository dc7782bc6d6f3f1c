"""The process that a transient lender ends with."""

import os
import select

from softub._base import Unsupported
from softub._core import pidfd_open


class Starter:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        try:
            # Unlike a connection, it is not inherited by the children that the process forks.
            self._descriptor = pidfd_open(pid)
        except OSError as error:
            raise Unsupported(
                f"lend until exit: the lender cannot watch process {pid} ({error.strerror}); that "
                "needs Linux 5.3, and one pid namespace for both"
            ) from None

    def has_exited(self, timeout: float = 0.0) -> bool:
        poll = select.poll()
        poll.register(self._descriptor, select.POLLIN)
        return bool(poll.poll(timeout * 1000))

    def __del__(self) -> None:
        if hasattr(self, "_descriptor"):
            os.close(self._descriptor)
