"""UMDK's own `urma_perftest` on softub, from bin/ in the folder that SOFTUB_TEST_STOCK names."""

import os
import re
from pathlib import Path

from benchmarks import cores, liburma, ports
from benchmarks.model import Contender, Work
from benchmarks.processes import Child

FOLDER = os.environ.get("SOFTUB_TEST_STOCK", "")
_ITERATIONS = 20_000


def _contender(test: str) -> Contender:
    def sample(work: Work, peers: Path) -> float:
        return _median(test, work.size)

    return Contender("softub", {"pinned": sample}, needs_peers=False)


WRITE_LAT = _contender("write_lat")
SEND_LAT = _contender("send_lat")


def _median(test: str, size: int) -> float:
    port = ports.free()
    program = Path(FOLDER).resolve() / "bin" / "urma_perftest"
    command = [str(program), *f"{test} -d udma0 -P {port} -s {size} -n {_ITERATIONS}".split()]
    env = liburma.environment()
    client_cpu, server_cpu = cores.pair()
    with Child([*command, "--bind_ip", "127.0.0.1"], env=env, cpu=server_cpu) as server:
        ports.await_listener(server, port)
        with Child([*command, "-S", "127.0.0.1"], env=env, cpu=client_cpu) as client:
            table = re.search(r"^ *(bytes +iterations .*)\n(.*)", client.finish(), re.MULTILINE)
            server.finish()
            # After a failure it still exits with 0, and may print a row of zeros.
            for child in (client, server):
                if "Failed" in child.output():
                    raise child.failure("reported a failure")
            row = dict(zip(table[1].split(), table[2].split(), strict=False)) if table else {}
            if (median := float(row.get("t_median[us]", 0))) <= 0:
                raise client.failure("printed no figure")
            return median * 1e-6
