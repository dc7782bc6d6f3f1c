"""Hogwild: workers train one model with no lock, no message and no flush.

The server lends the weights. Each worker's parameters are plain torch tensors on a window, which
it updates in place. Any arguments go before each worker's command, as in:

    python examples/hogwild.py ssh HOST env SOFTUB_ADDRESS=... SOFTUB_KEY=...
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import mse_loss
from torch.nn.utils import vector_to_parameters

import softub
from softub.memory import Barrier

WORKERS, INPUTS, OUTPUTS, BATCH, STEPS, RATE = 3, 256, 64, 64, 150, 0.16
WEIGHTS_SIZE = 4 * (INPUTS + 1) * OUTPUTS
TRUTH = torch.linspace(-1, 1, INPUTS * OUTPUTS).reshape(INPUTS, OUTPUTS)


def model_on(memory):
    model = torch.nn.Linear(INPUTS, OUTPUTS)
    vector_to_parameters(torch.frombuffer(memory, dtype=torch.float32), model.parameters())
    return model


def loss_of(model, samples):
    x = torch.randn(samples, INPUTS)
    return mse_loss(model(x), x @ TRUTH)


def train(model, steps):
    for _ in range(steps):
        model.zero_grad()
        loss_of(model, BATCH).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= RATE * parameter.grad


def work(ticket):
    torch.seed()
    with softub.open() as device:
        server = device.import_segment(ticket)
        with Barrier(server, WEIGHTS_SIZE, parties=WORKERS) as barrier:
            barrier.wait()  # or the first to start could finish alone
        with server.map(0, WEIGHTS_SIZE) as window:
            train(model_on(window.buffer), STEPS)


def serve(launcher):
    """Returns the loss before and after."""
    command = [*launcher, sys.executable, Path(__file__).resolve(), "--worker"]
    with softub.open() as device:
        segment = device.alloc(WEIGHTS_SIZE + Barrier.size_for(WORKERS))
        with segment.map(0, WEIGHTS_SIZE) as window, ThreadPoolExecutor(WORKERS) as threads:
            model = model_on(window.buffer)
            before = loss_of(model, 4096).item()
            # A ticket is a secret, so it stays off the command line.
            start = partial(subprocess.run, input=str(segment.grant()), text=True, check=True)
            list(threads.map(start, [command] * WORKERS))
            return before, loss_of(model, 4096).item()


def in_one_process():
    model = model_on(bytearray(WEIGHTS_SIZE))
    train(model, WORKERS * STEPS)
    return loss_of(model, 4096).item()


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:] == ["--worker"]:
        work(input())
    else:
        (before, after), alone = serve(sys.argv[1:]), in_one_process()
        print(f"loss: {before:.3g} before, {after:.3g} after, {alone:.3g} in one process")
        assert after < 2 * alone
        print(f"{WORKERS} workers trained about as well as one process")
