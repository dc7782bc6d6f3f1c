"""Random programs in both directions on a faulty network. SOFTUB_TEST_SEEDS=N runs more."""

import os
import random

import pytest
from support.bench import MS, NS, US
from support.random_programs import STEPS, Program
from support.virtual_pair import RELIABLE_MODES, SCHEMES, UNEVEN_LINKS

SEEDS = int(os.environ.get("SOFTUB_TEST_SEEDS", "48"))


def faulty_pair(make_pair, rng, seed):
    loss, reorder = rng.choice([0.03, 0.05, 0.15]), rng.choice([0.05, 0.3])
    return make_pair(
        seed=seed,
        tapped=False,
        faults=f"loss={loss},reorder={reorder},duplicate=0.05,corrupt=0.04,seed={seed}",
        delays=rng.choice([[20 * NS], [3 * US], UNEVEN_LINKS]),
        first_psn=rng.choice([None, 2**24 - 100]),
        mtu=rng.choice([1024, 4096, 8192]),
        reorder_window=rng.choice([128, 1024]),
        ack_every=rng.choice([1, 16]),
        **list(SCHEMES.values())[seed % len(SCHEMES)],
        # On the worst of these links, a message can take long to reach a receive that is there.
        timeout=1000 * MS,
        idle_timeout=10_000 * MS,
    )


def start_doomed_work(pair, rng, target):
    """Work on a Jetty that will be closed in mid-flight, in memory that nothing else uses."""
    jetty = pair.jetty(rng.choice(RELIABLE_MODES))
    for _ in range(3):
        post = rng.choice([jetty.post_write, jetty.post_read])
        post(pair.remote, bytearray(rng.choice([8, 100_000])), 64)
    jetty.post_send(target, bytes(10_000), order=rng.choice(["no", "so"]))
    return jetty


@pytest.mark.parametrize("seed", range(SEEDS))
def test_programs_do_what_the_model_says(make_pair, seed):
    rng = random.Random(seed)
    pair = faulty_pair(make_pair, rng, seed)
    _inbox, unready = pair.inbox()
    programs = [Program(rng, pair.user, pair.home, pair.ticket) for _ in range(3)]
    counter = pair.user.alloc(8)
    reverse = Program(rng, pair.home, pair.user, counter.grant())
    everyone = [*programs, reverse]

    doomed = start_doomed_work(pair, rng, unready)
    for _ in range(STEPS):
        for program in everyone:
            program.post()
            if rng.random() < 0.2:
                program.post_receive()
        pair.network.run_for(rng.choice([0, 0, 1 * US, 10 * US, 200 * US]))
        if rng.random() < 0.1:
            doomed.close()
            doomed = start_doomed_work(pair, rng, unready)
    doomed.close()
    for program in everyone:
        while program.post_receive():
            pass

    for program in everyone:
        program.verify()
    pair.network.run_for(1000 * MS)
    for program in everyone:
        program.verify_memory()
    for users, memory in ((programs, pair.memory), ([reverse], counter.buffer)):
        counted = sorted(value for program in users for value in program.counted)
        assert counted == [*range(int.from_bytes(memory[:8], "little"))]

    for name in ("faults_lost", "faults_reordered", "duplicates", "icrc_errors", "retransmits"):
        assert pair.total(name) > 0, name
    assert pair.total("channels_closed") == 0
    settled = pair.total("packets_sent")
    pair.network.run_for(1000 * MS)
    assert pair.total("packets_sent") == settled
