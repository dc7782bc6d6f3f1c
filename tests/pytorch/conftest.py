import multiprocessing

import pytest
from support import torch_ranks

if torch_ranks.WANTED:
    # These take seconds, which every process would otherwise spend again.
    multiprocessing.set_forkserver_preload(
        ["pytest", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]
    )


@pytest.fixture(scope="session")
def trio():
    with torch_ranks.started(3) as ranks:
        yield ranks


@pytest.fixture
def world(trio):
    with trio.group():
        yield trio


@pytest.fixture(params=["direct", "wire"])
def either_world(request, trio):
    with trio.group(SOFTUB_PATH=request.param):
        yield trio
