"""UCX, through its own `ucx_perftest`."""

import csv
import functools
from pathlib import Path

from benchmarks import cores, ports, timing
from benchmarks.model import MIB, Contender, Sampler, Work
from benchmarks.processes import Child

# The *_lat tests are ping-pongs that print half a round trip, so none of them is used.
_TESTS = {
    "write": ["-t", "ucp_put_bw", "-O", "1"],
    "stream": ["-t", "ucp_put_bw"],
    "fetch-add": ["-t", "ucp_fadd", "-O", "1"],
}
LARGE_SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "1m", "UCX_TCP_RX_SEG_SIZE": "1m"}
_HEAP = {"UCX_ALLOC_PRIO": "heap"}


def _form(transport: str, settings: dict[str, str], *, pinned: bool) -> Sampler:
    def sample(work: Work, peers: Path) -> float:
        env = {"UCX_TLS": transport, **settings}
        return _perftest(work, peers, env, pinned, _count(work, peers, *env.items()))

    return sample


POSIX = Contender(
    "UCX posix",
    {"pinned": _form("posix", {}, pinned=True), "unpinned": _form("posix", {}, pinned=False)},
)
CMA = Contender(
    "UCX posix+cma",
    {
        "pinned": _form("posix,cma", _HEAP, pinned=True),
        "unpinned": _form("posix,cma", _HEAP, pinned=False),
    },
)
TCP = Contender(
    "UCX tcp",
    {
        "defaults, pinned": _form("tcp", {}, pinned=True),
        "defaults, unpinned": _form("tcp", {}, pinned=False),
        "tuned, pinned": _form("tcp", LARGE_SEGMENTS, pinned=True),
        "tuned, unpinned": _form("tcp", LARGE_SEGMENTS, pinned=False),
    },
)


@functools.cache
def _count(work: Work, peers: Path, *env: tuple[str, str]) -> int:
    """Find how many operations fill a sample, since `ucx_perftest` takes no duration."""
    pilot = max(4, min(5000, 256 * MIB // work.size))
    cost = _perftest(work, peers, dict(env), True, pilot)
    return max(4, round(timing.SAMPLE_SECONDS / cost))


def _perftest(work: Work, peers: Path, env: dict[str, str], pinned: bool, count: int) -> float:
    port = ports.free()
    program: list[str | Path] = [peers / "bin" / "ucx_perftest", "-p", str(port)]
    test = [*_TESTS[work.op], "-s", str(work.size), "-n", str(count), "-w", str(count // 10 + 2)]
    client_cpu, server_cpu = cores.pair() if pinned else (None, None)
    with Child(program, env=env, cpu=server_cpu) as server:
        ports.await_listener(server, port)
        with Child([*program, "127.0.0.1", *test, "-f", "-v"], env=env, cpu=client_cpu) as client:
            # Warnings share the standard output with the table, and start with a timestamp.
            lines = [line for line in client.finish().splitlines() if not line.startswith("[")]
            server.finish()
            try:
                return float(list(csv.DictReader(lines))[-1]["overall_lat"]) * 1e-6
            except (LookupError, TypeError, ValueError):
                raise client.failure("printed no figure") from None
