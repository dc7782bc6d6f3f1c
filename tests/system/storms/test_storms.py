"""The first of the storms. `make storms` runs 100,000."""

from collections import Counter

import pytest
from system.storms.storm import Storm

BATCH = 50
FAULTS = ("cut", "unplug", "loss", "restart", "revoke", "long outage", "stop the UBFM", "psn wraps")
EFFECTS = ("retransmits", "failovers", "out_of_order", "ack_timeout", "rem_access_abort")


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(BATCH, 300, BATCH))]
)
def test_the_fabric_does_what_the_model_says(first):
    happened = Counter()
    for seed in range(first, first + BATCH):
        try:
            happened += Storm(seed).run()
        except Exception as failure:
            failure.add_note(f"To replay it: make storms SEED={seed}")
            raise
    assert [name for name in FAULTS + EFFECTS if not happened[name]] == []
    assert happened["success"] > happened["ack_timeout"]


@pytest.mark.parametrize("seed", [43296, 90693], ids=["lost ack", "a new UBFM with no event"])
def test_a_storm_that_found_a_bug(seed):
    assert Storm(seed).run()["success"] > 0


def test_a_seed_replays_the_same_storm():
    first, second = [], []
    assert Storm(560, first.append).run() == Storm(560, second.append).run()
    assert first == second
