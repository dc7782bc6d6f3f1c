import random
import zlib

from softub._core import _testing


def test_the_crc_is_zlibs_at_every_length_and_alignment():
    generator = random.Random(1)
    data = generator.randbytes(70_000)
    for size in [*range(1200), 8191, 65_536, 65_655]:
        skip, before = generator.randrange(64), generator.getrandbits(32)
        expected = zlib.crc32(data[skip : skip + size], before)
        assert _testing.crc32(data[: skip + size], skip, before) == expected, size
