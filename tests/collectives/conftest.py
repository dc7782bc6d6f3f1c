import pytest
from support.processes import Process
from support.ranks import Ranks


@pytest.fixture(params=["direct", "wire"])
def path(request):
    return request.param


@pytest.fixture(scope="module")
def kept():
    """Processes that tests hand on, since starting one takes longer than most tests do."""
    processes = []
    yield processes
    end(processes)


@pytest.fixture
def ranks(request, kept, spawn, tmp_path):
    """That many processes, which have yet to join a group. Only the `victim` may be killed."""

    def make(size, victim=None):
        kept.extend(Process() for _ in range(size - len(kept)))
        return Ranks([spawn() if r == victim else kept[r] for r in range(size)], tmp_path)

    failed = request.session.testsfailed
    yield make
    if request.session.testsfailed > failed:
        end(kept)


def end(processes):
    while processes:
        processes.pop().__exit__()
