"""Processes die at random. `make soak` runs this for ten minutes."""

import os
from statistics import median

import pytest
from system.soak.supervisor import Usage, soak

SECONDS = float(os.environ.get("SOFTUB_TEST_SOAK", "10"))
# Channels to the dead are kept for 70 s, so until then what a process holds may rightly grow.
SETTLED = 300
ALLOWANCE = Usage(mebibytes=4, descriptors=8, threads=1, mappings=16)


def typical(samples):
    return Usage(*map(median, zip(*samples, strict=True)))


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 120)
def test_no_wrong_byte_no_hang_and_no_growth(pool_apart, tmp_path):
    totals, usage = soak(SECONDS, tmp_path)
    print(totals)
    assert totals["workers killed"] >= SECONDS / 5
    assert totals["checked visits"] > totals["workers killed"]

    grown = []
    for name, samples in usage.items():
        quarter = len(samples) // 4
        early, late = typical(samples[quarter : 2 * quarter]), typical(samples[-quarter:])
        print(f"{name}: {early} in the second quarter, {late} in the last")
        grown += [
            f"{name}: {field}"
            for field, before, after, more in zip(
                Usage._fields, early, late, ALLOWANCE, strict=True
            )
            if after > before + more
        ]
    assert SECONDS < SETTLED or grown == []
