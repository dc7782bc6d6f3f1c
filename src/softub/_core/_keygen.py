"""Making a fabric key file."""

import os
import secrets

from softub._base import Error
from softub._core._key import Key, KeyFile

_TEMPLATE = """\
# A softub fabric key. Whoever has it can join the fabric and read its traffic.
version = 1
cipher = {cipher}
rekey = {rekey}
secret = {secret}
"""


def create_key(file: KeyFile, cipher: str, rekey: str) -> None:
    """Write a new file that only its owner can read. A failure leaves none."""
    text = _TEMPLATE.format(cipher=cipher, rekey=ascii(rekey)[1:-1], secret=secrets.token_hex(32))
    Key.check(text)
    try:
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise Error(f"{file} exists, and a key is never overwritten; name a new file") from None
    except OSError as error:
        raise Error(f"cannot create {file}: {error.strerror}") from None
    try:
        with open(descriptor, "w") as out:
            out.write(text)
            out.flush()
            os.fsync(descriptor)
    except BaseException:
        os.unlink(file)
        raise
