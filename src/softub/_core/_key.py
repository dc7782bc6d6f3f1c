"""The fabric key, for what travels or rests outside UB packets. Its secret never enters Python."""

import os
from typing import Self, TypeAlias

from softub._base import InvalidSetting, KeyMismatch, Loss
from softub._core import _native

KeyFile: TypeAlias = str | os.PathLike[str]

_SEALED = "softub-sealed-"
_VERSION = "1"
_FLAGS = {"1": True, "true": True, "yes": True, "on": True}
_FLAGS |= {"": False, "0": False, "false": False, "no": False, "off": False}
_SAME_KEY = "give every process one key file, with key=, --key or SOFTUB_KEY"
# What is wrong with a peer, or with something that it wrote.
ANOTHER_KEY = f"has another fabric key; {_SAME_KEY}"
NEEDS_KEY = f"has a fabric key, and this end has none; {_SAME_KEY}"
NO_KEY = f"has no fabric key, and this end has one; {_SAME_KEY}"
KEY_MISMATCHES = {Loss.WRONG_KEY: ANOTHER_KEY, Loss.KEY_REQUIRED: NEEDS_KEY, Loss.KEYLESS: NO_KEY}


class Key:
    """A fabric key. With none it is false, and leaves text as it is."""

    def __init__(self, native: _native.Key | None = None) -> None:
        self.native = native

    @classmethod
    def read(cls, file: KeyFile | None) -> Self:
        """None stands for SOFTUB_KEY, and empty text for no key."""
        return cls(_native.Key.read(None if file is None else path_text(file)))

    check = staticmethod(_native.Key.check)

    def __bool__(self) -> bool:
        return self.native is not None

    @property
    def id(self) -> int:
        """Identifies the key on this host. It is 0 if there is no key."""
        return self.native.id if self.native else 0

    @property
    def path(self) -> str:
        """Absolute, or empty."""
        return self.native.path if self.native else ""

    @property
    def library(self) -> str:
        """The name and version of what seals with it, or empty."""
        return self.native.library if self.native else ""

    def seal(self, place: str, text: str) -> str:
        """One line, which can be unsealed only with this key and for the same `place`."""
        return text if self.native is None else self.native.seal(place, text)

    def unseal(self, place: str, text: str, sender: str) -> str:
        """`sender` begins the message of a KeyMismatch."""
        if not text.startswith(_SEALED):
            if self.native is None:
                return text
            raise KeyMismatch(f"{sender} {NO_KEY}")
        if self.native is None:
            raise KeyMismatch(f"{sender} {NEEDS_KEY}")
        version = text.removeprefix(_SEALED).partition("-")[0]
        if version != _VERSION:
            raise InvalidSetting(
                f"{sender} has sealed text of version {version!r:.20}, and this softub reads "
                f"version {_VERSION}; use one softub throughout"
            )
        if not text.isascii() or (plain := self.native.unseal(place, text)) is None:
            raise KeyMismatch(
                f"{sender} {ANOTHER_KEY}. If they have, its text was altered, moved or replayed"
            )
        return plain


def is_trusted(given: object) -> bool:
    """Whether the network is trusted. None stands for SOFTUB_TRUSTED."""
    text = os.environ.get("SOFTUB_TRUSTED", "") if given is None else str(given)
    if (trusted := _FLAGS.get(text.strip().lower())) is None:
        raise InvalidSetting(
            f"{'SOFTUB_TRUSTED' if given is None else 'trusted'}={text!r}: use 1 or 0"
        )
    return trusted


def path_text(file: KeyFile) -> str:
    if not isinstance(file, str | os.PathLike):
        raise TypeError(f"key must be the path of a key file, not {type(file).__name__}")
    return os.fspath(file).encode("utf-8", "backslashreplace").decode()
