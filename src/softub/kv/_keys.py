"""What blocks are known by."""

import hashlib
import operator
from typing import Any

import numpy as np

from softub._base import public
from softub.store import Key


@public("softub.kv")
def block_keys(tokens: Any, block_tokens: int, *, salt: Key = "") -> list[bytes]:
    """A key for each whole block of `tokens`, which stands for it and for all before it.

    salt: required. The model, and whatever else the bytes depend on, such as its adapter.
    """
    if not _encoded(salt):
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
    keys = [hashlib.sha256(b"softub.kv 1:" + _encoded(salt)).digest()]
    for block in whole.reshape(-1, block_tokens):
        keys.append(hashlib.sha256(keys[-1] + block.tobytes()).digest())
    return keys[1:]


def _encoded(salt: Key) -> bytes:
    if not isinstance(salt, Key):
        raise TypeError(f"salt must be bytes or str, got {type(salt).__name__}")
    return salt.encode() if isinstance(salt, str) else salt
