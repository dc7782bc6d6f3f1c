"""AES-256-GCM, from whichever library the build has, against another implementation."""

import random

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from softub._core import Key

# Libraries have code of their own for each count of whole blocks, and for what is left over.
SIZES = [*range(1100), 4095, 4096, 65535, 65536, 65537, 1 << 20]


def test_every_length_is_sealed_and_opened_as_elsewhere_and_no_change_gets_through(key):
    ours, chance = Key.read(key).native, random.Random(1)
    for size in SIZES:
        clear, plain = chance.randbytes(chance.randrange(70)), chance.randbytes(size)
        sealed = ours.seal(clear, plain)
        theirs = AESGCM(key.derive("messages", sealed[:32]))
        assert sealed[32:] == theirs.encrypt(bytes(12), plain, clear)[:-4]
        assert ours.unseal(clear, sealed) == plain
        altered = bytearray(sealed)
        altered[chance.randrange(32, len(sealed))] ^= 1 << chance.randrange(8)
        assert ours.unseal(clear, bytes(altered)) is None
        assert ours.unseal(clear + b"\0", sealed) is None
