import hashlib
import struct
from functools import partial

import numpy as np
import pytest

from softub import kv

block_keys = partial(kv.block_keys, salt="model")


def test_keys_are_the_chain_that_the_manual_gives():
    root = hashlib.sha256(b"softub.kv 1:model").digest()
    first = hashlib.sha256(root + struct.pack("<2q", 1, 2)).digest()
    second = hashlib.sha256(first + struct.pack("<2q", 3, -4)).digest()
    assert block_keys([1, 2, 3, -4, 5], 2, salt="model") == [first, second]


def test_a_key_stands_for_its_whole_prefix():
    base = block_keys([1, 2, 3, 4, 5, 6], 2)
    other = block_keys([1, 2, 9, 4, 5, 6], 2)
    assert [a == b for a, b in zip(base, other, strict=True)] == [True, False, False]
    assert not {*base} & {*block_keys([1, 2, 3, 4, 5, 6], 2, salt=b"adapter")}


def test_the_type_of_the_tokens_does_not_matter():
    expected = block_keys([0, 1, 2, 3], 2)
    for tokens in (range(4), (0, 1, 2, 3), np.arange(4, dtype=np.uint16)):
        assert block_keys(tokens, 2) == expected
    assert block_keys([], 2) == block_keys([1], 2) == []


@pytest.mark.parametrize(
    ("tokens", "length", "error", "words"),
    [
        ("some text", 2, TypeError, "tokenize"),
        ([1.5, 2], 2, TypeError, "integers"),
        ([[1, 2]], 2, ValueError, "one row"),
        ([1, 2], 0, ValueError, "positive"),
    ],
)
def test_what_is_not_tokens_is_refused(tokens, length, error, words):
    with pytest.raises(error, match=words):
        block_keys(tokens, length)


@pytest.mark.parametrize("options", [{}, {"salt": ""}, {"salt": b""}])
def test_keys_cannot_be_made_without_naming_the_model(options):
    with pytest.raises(ValueError, match=r"needs a salt.*name the model"):
        kv.block_keys([1, 2], 2, **options)
