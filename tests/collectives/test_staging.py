"""The choice between plain and streaming stores, on a clock that the test moves."""

from softub._core import _testing


def test_it_follows_the_faster_stores():
    stager = _testing.Stager()
    # Four of each 256 are trials of the other kind.
    for plain, streamed in (1, 4), (4, 252), (1.2, 4), (4, 252):
        assert sum(stager.stage(140_001, plain) for _ in range(256)) == streamed
    assert not any(stager.stage(4096, 4) for _ in range(256))
