"""What blocks are known by."""

import hashlib
import operator
from collections.abc import Iterable
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from softub._base import LimitReached, public

Key: TypeAlias = bytes | str
# A row of two words for each key.
Digests: TypeAlias = NDArray[np.uint64]

_MAX_KEYS = 1 << 20


@public("softub.kv")
def block_keys(tokens: Any, block_tokens: int, *, salt: Key = "") -> list[bytes]:
    """A key for each whole block of `tokens`, which stands for it and for all before it.

    salt: required. The model, and whatever else the bytes depend on, such as its adapter.
    """
    if not _encoded("salt", salt):
        raise ValueError(
            "block_keys needs a salt, or two models would share keys; name the model, the version "
            'of its weights, its adapter and the rank, as in salt="org/model@rev/tp0"'
        )
    if operator.index(block_tokens) < 1:
        raise ValueError(f"block_tokens must be positive, got {block_tokens}")
    ids = np.asarray(tokens.tolist() if hasattr(tokens, "tolist") else tokens)
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"tokens must be integers, got {ids.dtype}; tokenize text first")
    if ids.ndim != 1:
        raise ValueError(f"tokens must be one sequence, got the shape {ids.shape}; pass one row")
    whole = ids[: len(ids) - len(ids) % block_tokens].astype("<i8")
    keys = [hashlib.sha256(b"softub.kv 1:" + _encoded("salt", salt)).digest()]
    for block in whole.reshape(-1, block_tokens):
        keys.append(hashlib.sha256(keys[-1] + block.tobytes()).digest())
    return keys[1:]


def digests_of(keys: Iterable[Key]) -> Digests:
    if isinstance(keys, Key):
        raise TypeError("expected a list of keys, got one key; put it in a list")
    encoded = (_encoded("a key", key) for key in islice(keys, _MAX_KEYS + 1))
    hashes = [hashlib.blake2b(key, digest_size=16).digest() for key in encoded]
    if len(hashes) > _MAX_KEYS:
        raise LimitReached(f"a call takes at most {_MAX_KEYS:,} keys; make several")
    return np.frombuffer(b"".join(hashes), np.uint64).reshape(-1, 2)


def _encoded(what: str, key: Key) -> bytes:
    if not isinstance(key, Key):
        raise TypeError(f"{what} must be bytes or str, got {type(key).__name__}")
    return key.encode() if isinstance(key, str) else key
