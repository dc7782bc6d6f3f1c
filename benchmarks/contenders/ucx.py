"""UCX, through its own `ucx_perftest`."""

import csv
import functools
import socket
import time
from pathlib import Path

from benchmarks import cores, timing
from benchmarks.model import MIB, Contender, Sampler, Work
from benchmarks.processes import TIMEOUT, Child

# The *_lat tests are ping-pongs that print half a round trip, so none of them is used.
_TESTS = {
    "write": ["-t", "ucp_put_bw", "-O", "1"],
    "stream": ["-t", "ucp_put_bw"],
    "fetch-add": ["-t", "ucp_fadd", "-O", "1"],
}
_LARGE_SEGMENTS = {"UCX_TCP_TX_SEG_SIZE": "1m", "UCX_TCP_RX_SEG_SIZE": "1m"}
_TCP_LISTEN = "0A"


def _form(transport: str, settings: dict[str, str], *, pinned: bool) -> Sampler:
    def sample(work: Work, peers: Path) -> float:
        count = _count(work, peers, transport)
        return _perftest(work, peers, {"UCX_TLS": transport, **settings}, pinned, count)

    return sample


POSIX = Contender(
    "UCX posix",
    {"pinned": _form("posix", {}, pinned=True), "unpinned": _form("posix", {}, pinned=False)},
)
TCP = Contender(
    "UCX tcp",
    {
        "defaults, pinned": _form("tcp", {}, pinned=True),
        "defaults, unpinned": _form("tcp", {}, pinned=False),
        "tuned, pinned": _form("tcp", _LARGE_SEGMENTS, pinned=True),
        "tuned, unpinned": _form("tcp", _LARGE_SEGMENTS, pinned=False),
    },
)


@functools.cache
def _count(work: Work, peers: Path, transport: str) -> int:
    """Find how many operations fill a sample, since `ucx_perftest` takes no duration."""
    pilot = max(4, min(5000, 256 * MIB // work.size))
    cost = _perftest(work, peers, {"UCX_TLS": transport}, True, pilot)
    return max(4, round(timing.SAMPLE_SECONDS / cost))


def _perftest(work: Work, peers: Path, env: dict[str, str], pinned: bool, count: int) -> float:
    port = _free_port()
    program: list[str | Path] = [peers / "bin" / "ucx_perftest", "-p", str(port)]
    test = [*_TESTS[work.op], "-s", str(work.size), "-n", str(count), "-w", str(count // 10 + 2)]
    client_cpu, server_cpu = cores.pair() if pinned else (None, None)
    with Child(program, env=env, cpu=server_cpu) as server:
        _await_listener(server, port)
        with Child([*program, "127.0.0.1", *test, "-f", "-v"], env=env, cpu=client_cpu) as client:
            # Warnings share the standard output with the table, and start with a timestamp.
            lines = [line for line in client.finish().splitlines() if not line.startswith("[")]
            server.finish()
            try:
                return float(list(csv.DictReader(lines))[-1]["overall_lat"]) * 1e-6
            except (LookupError, TypeError, ValueError):
                raise client.failure("printed no figure") from None


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _await_listener(server: Child, port: int) -> None:
    # The server accepts only once, so a trial connection would use it up.
    deadline = time.monotonic() + TIMEOUT
    while server.running and time.monotonic() < deadline:
        for line in Path("/proc/self/net/tcp").read_text().splitlines():
            _, local, _, state, *_ = line.split()
            if state == _TCP_LISTEN and local.endswith(f":{port:04X}"):
                return
        time.sleep(0.005)
    raise server.failure(f"did not listen on port {port}")
