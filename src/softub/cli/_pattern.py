"""Test data that two processes can each make for themselves."""

import hashlib

# A prime, so that data misplaced by whole pages, packets or slices does not match.
_PERIOD = 1_048_573
_NO_ZEROS = bytes([1, *range(1, 256)])


def pattern(seed: int, size: int) -> bytes:
    """Bytes that depend on `seed`. None is zero, so none matches memory that was never written."""
    block = hashlib.shake_128(str(seed).encode()).digest(min(size, _PERIOD)).translate(_NO_ZEROS)
    return b"".join(block[: size - start] for start in range(0, size, _PERIOD))


def holds(memory: memoryview, expected: bytes) -> bool:
    # `==` on a memoryview unpacks each byte, which is some fifty times slower.
    return len(memory) == len(expected) and expected.startswith(memory)
