"""A measure of cost that does not depend on the machine's speed or load."""

import cProfile
from contextlib import contextmanager


@contextmanager
def at_most_calls(limit):
    """Fails if this thread makes more function calls in the block, built-in ones included."""
    with cProfile.Profile() as profile:
        yield
    calls = sum(entry.callcount for entry in profile.getstats())
    assert calls <= limit, f"{calls:,} calls"
