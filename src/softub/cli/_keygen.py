"""`softub keygen`."""

import json
import os
import secrets
import shlex

from softub._base import InvalidSetting
from softub._core import Key
from softub.cli._failure import BadUsage, Failure

_TEMPLATE = """\
# A softub fabric key. Whoever has it can join the fabric and read its traffic.
version = 1
cipher = {cipher}
rekey = {rekey}
secret = {secret}
"""


def key_text(cipher: str, rekey: str) -> str:
    return _TEMPLATE.format(cipher=cipher, rekey=ascii(rekey)[1:-1], secret=secrets.token_hex(32))


def write(file: str, cipher: str, rekey: str, as_json: bool) -> None:
    text = key_text(cipher, rekey)
    try:
        Key.check(text)
    except InvalidSetting as error:
        raise BadUsage(f"cannot make that key: {error}") from None
    try:
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise Failure(f"{file} exists, and a key is never overwritten; name a new file") from None
    except OSError as error:
        raise Failure(f"cannot create {file}: {error.strerror}") from None
    try:
        with open(descriptor, "w") as out:
            out.write(text)
            out.flush()
            os.fsync(descriptor)
    except BaseException:
        os.unlink(file)
        raise
    path = os.path.abspath(file)
    if as_json:
        print(json.dumps({"key": path, "cipher": cipher, "rekey": rekey}))
    else:
        print(f"Made a key for {cipher}. Copy it to each host by a private way, and there:")
        print(f"export SOFTUB_KEY={shlex.quote(path)}")
