"""One mixture-of-experts layer whose experts live in different processes, computed in two ways.

Either the weights come to the tokens, by one-sided reads. Or the tokens go to the experts and their
results come back, by writes that are followed by an atomic add, which tells the receiver.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import softub
from softub.memory import Counter

RANKS, PER_RANK, TOP_K, TOKENS, WIDTH = 3, 4, 2, 32, 64
EXPERTS = RANKS * PER_RANK

LETTER = np.dtype([("token", "i4"), ("expert", "i4"), ("gate", "f4"), ("x", "f4", WIDTH)])
# What each rank lends. Its inbox has room from each rank, where the unused letters have no gate.
MEMORY = np.dtype(
    [
        ("dispatched", "i8"),
        ("combined", "i8"),
        ("weights", "f4", (PER_RANK, 2, WIDTH, WIDTH)),
        ("output", "f4", (TOKENS, WIDTH)),
        ("inbox", LETTER, (RANKS, TOKENS * TOP_K)),
    ]
)


def offset(field, row=0):
    kind, start = MEMORY.fields[field]
    return start + (row and row * kind.itemsize // kind.shape[0])


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def weights_of(expert):
    return normal([0, expert], 2, WIDTH, WIDTH) / WIDTH**0.5


def tokens_of(rank):
    return normal([1, rank], TOKENS, WIDTH)


def route(x):
    """Each token's best experts, and their shares of its output."""
    scores = x @ normal(2, WIDTH, EXPERTS) / WIDTH**0.5
    experts = np.argsort(-scores)[:, :TOP_K]
    gates = np.exp(np.take_along_axis(scores, experts, 1))
    return experts, gates / gates.sum(1, keepdims=True)


def apply(weights, x):
    return np.maximum(x @ weights[0], 0) @ weights[1]


def layer(x, load):
    experts, gates = route(x)
    output = np.zeros_like(x)
    for expert in np.unique(experts):
        rows, choices = np.nonzero(experts == expert)
        output[rows] += gates[rows, choices, None] * apply(load(expert), x[rows])
    return output


def read_weights(peers, expert):
    weights = np.empty((2, WIDTH, WIDTH), np.float32)
    peers[expert // PER_RANK].read_into(weights, offset("weights", expert % PER_RANK))
    return weights


def dispatch(jetty, peers, rank, x):
    experts, gates = route(x)
    for owner, peer in enumerate(peers):
        rows, choices = np.nonzero(experts // PER_RANK == owner)
        columns = zip(rows, experts[rows, choices], gates[rows, choices], x[rows], strict=True)
        letters = np.array(list(columns), LETTER).view(np.uint8)
        jetty.post_write(peer, letters, offset("inbox", rank), add=(peer, offset("dispatched"), 1))
    return len(peers)


def combine(jetty, peers, mine):
    """The sender's device sums each token's results as they arrive."""
    for peer, letters in zip(peers, mine["inbox"], strict=True):
        for token, expert, gate, x in letters[letters["gate"] > 0]:
            result = gate * apply(mine["weights"][expert % PER_RANK], x)
            count = (peer, offset("combined"), 1)
            jetty.post_write(peer, result, offset("output", token), reduce="sum", add=count)
    return np.count_nonzero(mine["inbox"]["gate"])


def finish(jetty, posted):
    for done in jetty.wait(posted, timeout=None):
        if done.error:
            raise done.error


def run(tickets, everyone, rank):
    with softub.open() as device:
        segment, jetty = device.alloc(MEMORY.itemsize), device.create_jetty()
        (mine,) = np.frombuffer(segment.buffer, MEMORY)
        mine["weights"] = [weights_of(rank * PER_RANK + n) for n in range(PER_RANK)]
        tickets[rank] = segment.grant()
        everyone.wait()
        peers = [device.import_segment(tickets[peer]) for peer in range(RANKS)]
        x = tokens_of(rank)

        by_reading = layer(x, partial(read_weights, peers))

        finish(jetty, dispatch(jetty, peers, rank, x))
        Counter(peers[rank], offset("dispatched")).wait_for(RANKS)
        finish(jetty, combine(jetty, peers, mine))
        Counter(peers[rank], offset("combined")).wait_for(TOKENS * TOP_K)

        everyone.wait()  # nobody needs this rank's memory any more
        return by_reading, mine["output"].copy()


if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as shared, ProcessPoolExecutor(RANKS, spawn) as ranks:
        start = partial(run, shared.dict(), shared.Barrier(RANKS, timeout=600))
        for rank, results in enumerate(ranks.map(start, range(RANKS))):
            for result in results:
                np.testing.assert_allclose(result, layer(tokens_of(rank), weights_of), atol=1e-5)
    print(f"{RANKS * TOKENS} tokens each used {TOP_K} of {EXPERTS} experts in {RANKS} processes")
    print("reading the weights, and dispatch and combine, gave the same outputs as one process")
