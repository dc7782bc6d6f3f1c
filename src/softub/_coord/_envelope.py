"""The envelope of every message between softub's processes, whatever carries it.

A message is a JSON object, whose "softub" key has the version of its protocol. A request names its
operation in "op". A failure has the name of the exception's class in "error", the names of that
class's bases in "bases", and a sentence in "message".
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from softub._base import Error, InvalidSetting, LimitReached

Message = dict[str, Any]

_MAX_ERROR_TEXT = 3000


class Envelope(NamedTuple):
    """One protocol's version, and its limits in bytes."""

    name: str
    version: int
    max_request: int
    max_answer: int
    # What a user can do about a message that is too long, and about a peer of another version.
    if_too_long: str = "ask for less at a time"
    if_mismatched: str = "run the same softub at both ends"
    version_key: str = "softub"

    def encode(self, message: Mapping[str, Any]) -> str:
        """One line of ASCII."""
        text = json.dumps({self.version_key: self.version, **message}, separators=(",", ":"))
        limit = self.max_request if "op" in message else self.max_answer
        if len(text) > limit:
            raise LimitReached(
                f"a {self.name} message holds {limit:,} bytes, and this one has {len(text):,}; "
                f"{self.if_too_long}"
            )
        return text

    def decode(self, data: str | bytes, sender: str, *, needs_version: bool = True) -> Message:
        try:
            message = json.loads(data)
        except (ValueError, RecursionError):
            message = None
        if not isinstance(message, dict) or (needs_version and self.version_key not in message):
            raise InvalidSetting(
                f"what {sender} sent is not a message of softub's {self.name} protocol; "
                f"{self.if_mismatched}"
            )
        if (version := message.pop(self.version_key, self.version)) != self.version:
            raise InvalidSetting(
                f"{sender} speaks version {version!r:.20} of softub's {self.name} protocol, not "
                f"{self.version}; {self.if_mismatched}"
            )
        return message


def failure(error: Exception) -> Message:
    """The answer for which `checked` raises `error` again. What softub did not raise is logged."""
    if not (isinstance(error, Error) or type(error) is ValueError):
        import logging  # which a process with nothing to report need not load

        from_system = isinstance(error, OSError | MemoryError)
        level = logging.INFO if from_system else logging.ERROR
        logging.getLogger("softub").log(level, "an unexpected error", exc_info=error)
        error = Error(str(error) or "out of memory" if from_system else f"unexpected {error!r}")
    kind, *bases = type(error).__mro__
    return {
        "error": kind.__name__,
        "bases": [base.__name__ for base in bases if issubclass(base, Error)],
        "message": str(error)[:_MAX_ERROR_TEXT],
    }


def checked(answer: Message, prefix: str = "") -> Message:
    """Raise the error in an answer, if it has one."""
    if "error" in answer:
        raise error_in(answer, prefix)
    return answer


def error_in(answer: Message, prefix: str = "") -> Exception:
    """A class that this process has not loaded, and so does not catch, gives way to its base."""
    # It may be printed, and a peer must not control the terminal.
    sentence = str(answer.get("message"))[:_MAX_ERROR_TEXT]
    text = prefix + "".join(c if c.isprintable() else "?" for c in sentence)
    kinds = {kind.__name__: kind for kind in _subclasses(Error)} | {"ValueError": ValueError}
    bases = answer.get("bases")
    for name in (answer["error"], *(bases if isinstance(bases, list) else ())):
        # TypeError: the class needs more than a sentence.
        with suppress(TypeError):
            if name in kinds:
                return kinds[name](text)
    return Error(text)


def _subclasses(base: type[Exception]) -> Iterator[type[Exception]]:
    for kind in base.__subclasses__():
        # A program's own class may have the name of one of softub's.
        if kind.__module__.partition(".")[0] == "softub":
            yield kind
            yield from _subclasses(kind)
