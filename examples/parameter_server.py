"""A parameter server whose own code never touches a gradient.

The server lends its weights and waits. Workers read them, and push their updates as writes with
reduce, which the server's device adds in place.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import softub
from softub.memory import Barrier

WORKERS, FEATURES, STEPS, RATE = 3, 64, 30, 0.1
BARRIER_AT = 8 * FEATURES


def samples(worker):
    x = np.random.default_rng(worker).normal(size=(256, FEATURES))
    return x, x @ np.linspace(-1, 1, FEATURES)


def gradient(weights, x, y):
    return x.T @ (x @ weights - y) / len(x)


def work(ticket, worker):
    x, y = samples(worker)
    weights = np.empty(FEATURES)
    with softub.open() as device:
        server = device.import_segment(ticket)
        with Barrier(server, BARRIER_AT, parties=WORKERS) as barrier:
            for _ in range(STEPS):
                server.read_into(weights)
                barrier.wait()  # all have read this step's weights
                server.write_reduce(-RATE * gradient(weights, x, y), op="sum")
                barrier.wait()  # all have pushed


def serve():
    spawn = multiprocessing.get_context("spawn")
    with softub.open() as device, ProcessPoolExecutor(WORKERS, spawn) as workers:
        segment = device.alloc(BARRIER_AT + Barrier.size_for(WORKERS))
        list(workers.map(work, [segment.grant()] * WORKERS, range(WORKERS)))
        return np.frombuffer(segment.buffer, count=FEATURES).copy()


def in_one_process():
    weights, data = np.zeros(FEATURES), [samples(worker) for worker in range(WORKERS)]
    for _ in range(STEPS):
        weights -= RATE * sum(gradient(weights, x, y) for x, y in data)
    return weights


if __name__ == "__main__":
    trained = serve()
    np.testing.assert_allclose(trained, in_one_process(), atol=1e-12, rtol=0)
    x, y = samples(WORKERS)
    before, after = np.mean(y**2), np.mean((x @ trained - y) ** 2)
    print(f"loss on new samples: {before:.3g} before, {after:.3g} after")
    print(f"{WORKERS} workers reached the same weights as one process")
