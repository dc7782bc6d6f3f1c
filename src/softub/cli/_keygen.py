"""`softub keygen`."""

import json
import os
import shlex
from typing import Annotated, Literal

from typer import Argument, Option

from softub._core import create_key
from softub.cli._failure import usage_errors
from softub.cli._options import JsonOption

Cipher = Literal["aes-256-gcm", "sm4-gcm"]


def keygen(
    file: Annotated[str, Argument(metavar="FILE", help="A new file, which only you can read.")],
    cipher: Annotated[Cipher, Option(help="The cipher of every packet.")] = "aes-256-gcm",
    rekey: Annotated[
        str, Option(metavar="SIZE", help="A sender changes its keys after this much.")
    ] = "4GiB",
    as_json: JsonOption = False,
) -> None:
    """Make a fabric key, which encrypts and authenticates all that goes between hosts."""
    with usage_errors("cannot make that key: "):
        create_key(file, cipher, rekey)
    path = os.path.abspath(file)
    if as_json:
        print(json.dumps({"key": path, "cipher": cipher, "rekey": rekey}))
    else:
        print(f"Made a key for {cipher}. Copy it to each host by a private way, and there:")
        print(f"export SOFTUB_KEY={shlex.quote(path)}")
