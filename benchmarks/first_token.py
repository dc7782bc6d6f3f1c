"""Time to first token in real vLLM, with a prefix from softub, from Mooncake's store or recomputed.

It needs root, and SOFTUB_TEST_VLLM to name a Python that has vLLM, as `make test-vllm` leaves in
build/vllm. The servers run distilgpt2 on one host, with their own prefix caches off. The stores'
memory is on another, over a veth at an MTU of 1500. softub has a key, and Mooncake has none.
"""

import argparse
import json
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import command, peers, processes, report
from benchmarks.contenders.mooncake import TUNED
from benchmarks.contenders.softub_home import new_key
from benchmarks.model import BenchmarkError

sys.path.append(str(processes.ROOT / "tests"))
from support import namespaces, vllm

_BLOCKS = (2, 7)
_PLAIN, _OURS = "recomputed", "softub"
_MOONCAKES = {"Mooncake, defaults": {}, "Mooncake, tuned": TUNED}
_OPTIONS = ["--no-enable-prefix-caching"]
_MOONCAKE_LENDER = """
import sys, time
from mooncake.store import MooncakeDistributedStore
address, size, master = sys.argv[1:]
store = MooncakeDistributedStore()
while store.setup(address, "P2PHANDSHAKE", int(size), 1 << 20, "tcp", "", master):
    time.sleep(0.5)
print(flush=True)
sys.stdin.read()
"""

# Seconds, by server, blocks in the prefix, and whether the store had it.
Samples = dict[tuple[str, int, bool], list[float]]


def _softub(stack: ExitStack, near, far, folder: Path, size: int) -> vllm.Server:
    key = stack.enter_context(new_key())
    env = {"SOFTUB_POOL_STORE": str(folder / "pool.db"), "SOFTUB_KEY": key}
    lend = [sys.executable, "-m", "softub", "pool", "lend", size, "--foreground"]
    lender = processes.Child([*far.prefix, *lend], env=env | {"SOFTUB_ADDRESS": far.address})
    stack.enter_context(lender).read_line()
    connector = {"kv_connector": "SoftubConnector", "kv_role": "kv_both"}
    env["SOFTUB_ADDRESS"] = near.address
    return vllm.Server(near, connector=connector, env=env, options=_OPTIONS, port=8001)


def _mooncake(
    stack: ExitStack, near, far, folder: Path, size: int, directory: Path, number: int
) -> vllm.Server:
    settings = list(_MOONCAKES.values())[number]
    (package,) = {it.resolve() for it in directory.glob("lib/python*/site-packages/mooncake")}
    ports = [f"--rpc_port={50051 + number}", f"--metrics_port={9003 + number}"]
    stack.enter_context(processes.Child([*far.prefix, package / "mooncake_master", *ports]))
    master = f"{far.address}:{50051 + number}"
    lend = [*peers.python(directory), "-c", _MOONCAKE_LENDER, far.address, size, master]
    stack.enter_context(processes.Child([*far.prefix, *lend], env=settings)).read_line()

    # vLLM gets Mooncake, and none of the peers' other packages.
    (own := folder / f"mooncake{number}").mkdir()
    (own / "mooncake").symlink_to(package)
    config = {"metadata_server": "P2PHANDSHAKE", "master_server_address": master}
    config |= {"protocol": "tcp", "mode": "standalone-store", "global_segment_size": 0}
    (own / "config.json").write_text(json.dumps(config | {"local_buffer_size": "64MB"}))
    env = {"PYTHONPATH": str(own), "MOONCAKE_CONFIG_PATH": str(own / "config.json")}
    env |= {"VLLM_RPC_BASE_PATH": str(own)} | settings
    connector = {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"}
    return vllm.Server(near, connector=connector, env=env, options=_OPTIONS, port=8002 + number)


def _first_token(server: vllm.Server, prompt: list[int]) -> tuple[float, list[int], int]:
    start = time.perf_counter()
    completion = server.complete(prompt, max_tokens=1)
    seconds = time.perf_counter() - start
    server.await_idle()
    return seconds, completion.tokens, completion.cached


def _measure(servers: dict[str, vllm.Server], rounds: int) -> Samples:
    """The first round only warms the servers up."""
    samples: Samples = defaultdict(list)
    names = list(servers)
    for number in range(rounds + 1):
        print(f"[{number}/{rounds}]", file=sys.stderr)
        names.append(names.pop(0))
        for blocks in _BLOCKS:
            shared = blocks * vllm.BLOCK_TOKENS
            prompt = vllm.prompt(number * 10 + blocks, shared + 8)
            turns = [(name, False) for name in names]
            turns += [(name, True) for name in names if name != _PLAIN]
            answers = set()
            for name, hit in turns:
                seconds, tokens, cached = _first_token(servers[name], prompt)
                if cached != shared * hit:
                    raise BenchmarkError(f"{name} loaded {cached} tokens, not {shared * hit}")
                answers.add(tuple(tokens))
                samples[name, blocks, hit] += [seconds] if number else []
            if len(answers) > 1:
                raise BenchmarkError(f"the servers gave different tokens: {answers}")
    return samples


def _table(samples: Samples) -> list[str]:
    lines = ["| Prefix | softub | Peer | Its time | Ratio | Spread |", "|---" * 6 + "|"]
    for blocks in _BLOCKS:
        tokens = blocks * vllm.BLOCK_TOKENS
        for hit in (True, False):
            title = f"{tokens} tokens, {tokens * vllm.BYTES_PER_TOKEN / 2**20:.0f} MiB, "
            ours = samples[_OURS, blocks, hit]
            best = min(_MOONCAKES, key=lambda it: statistics.median(samples[it, blocks, hit]))
            for peer in (_PLAIN, best):
                theirs = samples[peer, blocks, hit and peer != _PLAIN]
                ratios = [a / b for a, b in zip(theirs, ours, strict=True)]
                lines.append(
                    f"| {title}{'hit' if hit else 'miss'} | {statistics.median(ours) * 1e3:.0f} ms "
                    f"| {peer} | {statistics.median(theirs) * 1e3:.0f} ms "
                    f"| {statistics.median(ratios):.2f}x | {min(ratios):.2f} to {max(ratios):.2f} |"
                )
    return lines


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_token", description=__doc__)
    parser.add_argument(
        "--rounds", type=command.count, default=9, metavar="N", help="alternations (default: 9)"
    )
    parser.add_argument(
        "--one-host", action="store_true", help="put the stores' memory on the servers' host"
    )
    peers.add_option(parser)
    return parser.parse_args()


def main() -> int:
    arguments = _parse_arguments()
    if reason := namespaces.unavailable() or (not vllm.PYTHON and "needs SOFTUB_TEST_VLLM"):
        raise BenchmarkError(f"this benchmark {reason}")
    directory = arguments.peers.resolve()
    peers.install_missing(directory)
    # Twice what is saved, so that nothing is evicted.
    size = 2 * (arguments.rounds + 1) * sum(_BLOCKS) * vllm.BLOCK_TOKENS * vllm.BYTES_PER_TOKEN
    with ExitStack() as stack:
        near, far = stack.enter_context(namespaces.joined_hosts())
        folder = Path(stack.enter_context(TemporaryDirectory()))
        place = (stack, near, near if arguments.one_host else far, folder, size)
        servers = {
            _PLAIN: stack.enter_context(vllm.Server(near, options=_OPTIONS)),
            _OURS: stack.enter_context(_softub(*place)),
        }
        for number, name in enumerate(_MOONCAKES):
            servers[name] = stack.enter_context(_mooncake(*place, directory, number))
        for server in servers.values():
            server.wait()
        samples = _measure(servers, arguments.rounds)
    versions = {name: it for name, it in peers.versions(directory).items() if "mooncake" in name}
    about = report.setting(versions, arguments.rounds)
    about["Hosts"] = "one" if arguments.one_host else "two"
    print(*_table(samples), "", *(f"- {name}: {it}" for name, it in about.items()), sep="\n")
    return 0


if __name__ == "__main__":
    command.run(main)
