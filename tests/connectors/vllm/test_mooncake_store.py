"""Two servers on two hosts share prefixes through vLLM's unmodified MooncakeStoreConnector."""

import itertools
import json
import os
import signal
from contextlib import ExitStack

import pytest
from support import keepers, namespaces, pools, vllm
from support.etcd import Etcd
from support.keys import KeyFile
from support.processes import Process, stop, wait_until

from softub.store import Store

pytestmark = vllm.MARKS

PROMPTS = [vllm.prompt(seed) for seed in range(5)]
SHARED = 3 * vllm.BLOCK_TOKENS


class Observer(pools.Borrower):
    def copies(self):
        """How many copies of blocks the store has."""
        with Store("mooncake", self.pool) as store:
            return sum(shard["objects"] for shard in store.describe()["shards"])

    def holders(self):
        with Store("mooncake", self.pool) as store:
            return [it["lender"] for it in store.describe()["shards"] if it["state"] == "ready"]


class Deployment:
    def __init__(self, servers, observer, plain):
        self.servers, self.observer = servers, observer
        self._prompts = zip(PROMPTS, plain, strict=True)

    def lenders(self):
        """Their pids, by host."""
        found = self.observer.on_pool("describe")["lenders"]
        return {each["address"].partition(":")[0]: each["pid"] for each in found}

    def compute(self, server):
        """A new prompt, which the server has saved, and the tokens that plain vLLM gives for it."""
        (prompt, tokens), before = next(self._prompts), self.observer.copies()
        done = server.complete(prompt)
        assert (done.tokens, done.cached) == (tokens, 0)
        wait_until(lambda: self.observer.copies() == before + 2 * 3)
        return prompt, tokens


def reuses(server, prompt, tokens):
    server.forget_prefixes()
    done = server.complete(prompt)
    return (done.tokens, done.cached) == (tokens, SHARED)


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    folder = tmp_path_factory.mktemp("mooncake")
    key, config = KeyFile(folder / "key"), folder / "mooncake.json"
    with ExitStack() as stack:
        stack.enter_context(keepers.private_keepers())
        hub, *hosts = stack.enter_context(namespaces.bridged_hosts(2))
        etcd = stack.enter_context(Etcd(folder, hub, hub.address))
        # Nothing listens at the master's address.
        settings = {"metadata_server": etcd.url.replace("http", "etcd")}
        settings |= {"master_server_address": f"{hub.address}:50051"}
        config.write_text(json.dumps(settings | {"global_segment_size": "256MB"}))
        variables = {"MOONCAKE_CONFIG_PATH": str(config), "SOFTUB_MOONCAKE_COPIES": "2"}
        servers = []
        for number, host in enumerate(hosts):
            connector = {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"}
            # Test hosts share /tmp, where vLLM has a socket of this number.
            connector["kv_connector_extra_config"] = {"lookup_rpc_port": 2 * os.getpid() + number}
            options = {"run": ["--mooncake", "--key", str(key)], "env": variables}
            servers.append(stack.enter_context(vllm.Server(host, connector=connector, **options)))
        with vllm.Server(hub) as server:
            plain = [server.complete(prompt).tokens for prompt in PROMPTS]
        assert all(a != b for a, b in itertools.combinations(plain, 2))
        for server in servers:
            server.wait()
        process = hub.adopt(stack.enter_context(Process()))
        device = {"address": hub.address, "key": key.path}
        pool = {"name": f"mooncake-{hub.address}-50051", "store": etcd.url}
        yield Deployment(servers, process.make(Observer, device, **pool), plain)


def test_each_reuses_the_others_prefix(deployment):
    for first, second in itertools.permutations(deployment.servers):
        assert reuses(second, *deployment.compute(first))


def test_it_does_while_either_lender_is_paused(deployment):
    first, second = deployment.servers
    known = deployment.compute(first)
    lenders = deployment.lenders()
    assert len(lenders) == 2
    for pid in lenders.values():
        stop(pid)
        try:
            assert reuses(second, *known)
        finally:
            os.kill(pid, signal.SIGCONT)
        # The other is paused next, so both servers must have heard from this one.
        assert all(reuses(server, *known) for server in deployment.servers)


@pytest.mark.parametrize("victim", [0, 1])
def test_it_does_after_either_lender_is_killed(deployment, victim):
    first, second = deployment.servers
    known = deployment.compute(first)
    address = deployment.servers[victim].host.address
    keepers.end(deployment.lenders()[address], signal.SIGKILL)
    assert reuses(second, *known)

    deployment.observer.on_pool("lend", "256MiB", f"spare-{victim}", until_exit=True)
    wait_until(lambda: address not in deployment.lenders())
    # Until a server has taken up its room, a new block has one copy.
    wait_until(lambda: f"spare-{victim}" in deployment.observer.holders())
