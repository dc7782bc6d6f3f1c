"""The exceptions, and how the native core's refusals become them."""

import errno

from softub._base._lazy import public


class Error(Exception):
    """The base of everything that softub raises about itself."""


class AccessDenied(Error):
    """The ticket does not allow the request: its token, range or rights are wrong."""


class PeerLost(Error):
    """The peer exited, closed its device or stopped answering. The request may have partly run."""

    # Whether the transport knows that its device has ended, and has not merely given it up.
    _has_ended = False


class KeyMismatch(Error):
    """A peer or a store has another fabric key, or only one of the two ends has a key."""


class PathUnavailable(Error):
    """The device cannot reach this peer by its path, or that kind of access cannot be had."""


class ReceiverNotReady(Error):
    """The peer posted no receive for a message within the timeout."""


class RequestFailed(Error):
    """A request could not be carried out, as when a message is longer than its receive."""


class Flushed(Error):
    """The Jetty was suspended, failed or reset, so the request was cut short or never started."""


class Timeout(Error, TimeoutError):
    """A wait reached its deadline."""


class Closed(Error):
    """The handle is closed, or was inherited through fork()."""


class LimitReached(Error):
    """A queue or table is full, or the process is out of descriptors."""


class OutOfMemory(Error, MemoryError):
    """There is not enough host, pinned or GPU memory."""


class AcceleratorError(Error):
    """A GPU cannot be used: it or its driver is missing, or it has failed."""


class Unsupported(Error):
    """The operation cannot be done on that kind of memory, such as an atomic on a GPU's."""


class InvalidSetting(Error, ValueError):
    """A setting, a name or an injection rule is not valid, or disagrees with what exists."""

    # "untrusted" for an address that needs a key or `trusted`, or the name of the exception with
    # which a fabric refused a device.
    _cause = ""


class InvalidTicket(Error, ValueError):
    """A ticket is damaged, of another kind, or from a later version of softub."""


class InvalidTopology(Error, ValueError):
    """A short form or a topology file has a mistake, or is from a later version of softub."""


class InvalidScenario(Error, ValueError):
    """A scenario file, a case folder or a workload has a mistake."""


class SimulationStuck(Error):
    """Some tasks of a simulation can never complete."""


class LockLost(Error):
    """This process's lease expired, so its lock, ranges or place in a barrier are gone.

    Its writes to that memory raise it too, until it has released the claim.
    """


class MemberLost(Error):
    """A round of a barrier ended without the members in `ranks`, which died."""

    ranks: tuple[int, ...] = ()


for _kind in (Error, *Error.__subclasses__()):
    public("softub")(_kind)

_REFUSALS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        AcceleratorError,
        Closed,
        InvalidSetting,
        LimitReached,
        RequestFailed,
        OutOfMemory,
        Unsupported,
        ValueError,
    )
}

_SYSTEM_ERRORS: dict[int, tuple[type[Error], str]] = {
    errno.ENOMEM: (OutOfMemory, "ask for less, or raise this process's memory limits"),
    errno.ENOSPC: (OutOfMemory, "ask for less"),
    errno.EFBIG: (OutOfMemory, "shared memory counts as a file, so raise `ulimit -f`"),
    errno.EMFILE: (LimitReached, "close some segments or devices, or raise `ulimit -n`"),
    errno.EAGAIN: (LimitReached, "close some devices, or raise `ulimit -u` or `ulimit -v`"),
    errno.EADDRINUSE: (InvalidSetting, "choose another port or a wider range, or give neither"),
    errno.EADDRNOTAVAIL: (InvalidSetting, "give an address of an interface that is up here"),
    errno.EACCES: (InvalidSetting, "choose a port above 1023"),
}


def from_refusal(kind: tuple[str, str], message: str) -> Exception:
    """`kind` is the name of the exception, and its cause."""
    name, cause = kind
    if cause == KeyMismatch.__name__:
        return KeyMismatch(message)
    error = _REFUSALS[name](message)
    if isinstance(error, InvalidSetting):
        error._cause = cause
    return error


def from_errno(code: int, message: str) -> Error:
    if code not in _SYSTEM_ERRORS:
        return Error(message)
    kind, advice = _SYSTEM_ERRORS[code]
    return kind(f"{message}; {advice}")
