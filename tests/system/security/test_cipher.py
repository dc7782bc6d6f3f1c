"""AES-256-GCM, from whichever library the build has, against another implementation."""

import random
from base64 import b64decode, b64encode

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from softub import KeyMismatch
from softub._core import Key

PREFIX = "softub-sealed-1-"
# Libraries have code of their own for each count of whole blocks, and for what is left over.
SIZES = [*range(1100), 4095, 4096, 65535, 65536, 65537, 1 << 20]


def test_every_length_is_sealed_and_opened_as_elsewhere_and_no_change_gets_through(key):
    ours, chance = Key.read(key), random.Random(1)
    for size in SIZES:
        place, plain = (chance.randbytes(n).hex()[:n] for n in (chance.randrange(70), size))
        line = ours.seal(place, plain)
        sealed = bytearray(b64decode(line.removeprefix(PREFIX)))
        theirs = AESGCM(key.derive("messages", bytes(sealed[:32])))
        assert sealed[32:] == theirs.encrypt(bytes(12), plain.encode(), place.encode())[:-4]
        assert ours.unseal(place, line, "it") == plain
        sealed[chance.randrange(32, len(sealed))] ^= 1 << chance.randrange(8)
        for altered in (place, PREFIX + b64encode(sealed).decode()), (place + " ", line):
            with pytest.raises(KeyMismatch):
                ours.unseal(*altered, "it")
