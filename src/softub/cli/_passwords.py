"""Passwords in arguments are hidden before parsing, so no complaint about one can repeat it."""

import re

# USER:PASSWORD@ after a scheme, or before a host and port. As in `Url`, the last @ ends it.
_LOGIN = re.compile(
    r"(?P<option>--[\w-]+=)?(?=.*://|.*@.*:\d)(?P<head>(\w+://)*[^:]*:).+(?P<tail>@[^@]*)",
    re.DOTALL,
)
_originals: dict[str, str] = {}


def hide_password(argument: str) -> str:
    if (login := _LOGIN.fullmatch(argument)) is None:
        return argument
    option, hidden = login["option"] or "", f"{login['head']}***{login['tail']}"
    _originals[hidden] = argument.removeprefix(option)
    return option + hidden


def restore_password(url: str | None) -> str | None:
    """The callback of each option that takes a store's URL."""
    return url and _originals.get(url, url)
