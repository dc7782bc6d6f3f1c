"""Open MPI through mpi4py: the commands. `openmpi_ranks` is the program that they run."""

from pathlib import Path

from benchmarks import peers, processes
from benchmarks.model import Contender, Sampler, Work

_SHARED_MEMORY = {"pml": "ob1", "btl": "self,sm", "osc": "sm,rdma"}
_TCP = {"pml": "ob1", "btl": "self,tcp", "btl_tcp_if_include": "lo"}
# Open MPI skips its locks when it is promised a single thread.
_ENV = {"MPI4PY_RC_THREAD_LEVEL": "single"}


def _form(settings: dict[str, str], placement: str, window: int = 1) -> Sampler:
    def sample(work: Work, directory: Path) -> float:
        # Even an ordinary user is root inside the namespace.
        command: list[str | int | Path] = [directory / "bin" / "mpirun", "--allow-run-as-root"]
        # Ranks pin themselves, so that they get the same cores as every other contender.
        command += ["-n", 2, "--oversubscribe", "--bind-to", "none"]
        for name, value in settings.items():
            command += ["--mca", name, value]
        command += [*peers.python(directory), "-m", "mpi4py", "-m", f"{__name__}_ranks"]
        return processes.run_for_figure([*command, work.op, work.size, placement, window], env=_ENV)

    return sample


RMA = Contender(
    "mpi4py RMA",
    {"pinned": _form(_SHARED_MEMORY, "pinned"), "unpinned": _form(_SHARED_MEMORY, "unpinned")},
)
ALL_REDUCE = Contender("Open MPI shared memory", RMA.forms)
TCP = Contender(
    "Open MPI TCP",
    {
        f"{window} in flight, {placement}": _form(_TCP, placement, window)
        for window in (1, 8)
        for placement in ("pinned", "unpinned")
    },
)
