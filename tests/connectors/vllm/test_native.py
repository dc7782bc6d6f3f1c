"""Two `vllm serve` on two hosts share prefixes through SoftubConnector, with a key."""

import itertools
import os
import signal
from contextlib import ExitStack

import pytest
from support import keepers, namespaces, vllm
from support.etcd import Etcd
from support.keys import KeyFile
from support.processes import Process, stop, wait_until
from support.vllm import BLOCK_TOKENS, Server

from softub.memory import Pool
from softub.store import Store

pytestmark = vllm.MARKS

SHARED = 3 * BLOCK_TOKENS
LENDERS = range(3)
CONNECTOR = {
    "kv_connector": "SoftubConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"copies": 2},
}
SMALL_CACHE = ["--num-gpu-blocks-override", "12"]
_seeds = itertools.count()


class Operator:
    """Runs in a process on one of the hosts."""

    def __init__(self, variables):
        os.environ.update(variables)
        self._pool = Pool()

    def lend(self, name):
        self._pool.lend("192MiB", name, until_exit=True)
        return next(it["pid"] for it in self._pool.describe()["lenders"] if it["name"] == name)

    def keys(self):
        with Store("vllm", self._pool) as store:
            return set(store.keys())

    def truncate(self, keys):
        with Store("vllm", self._pool, copies=2) as store:
            assert all(store.put_many(keys, [b"short"] * len(keys), replace=True))


class Fleet:
    """Three hosts, each with a lender. Two serve with the connector, and one without."""

    def __init__(self, stack, folder):
        hosts = stack.enter_context(namespaces.bridged_hosts(2))
        self.etcd = stack.enter_context(Etcd(folder, hosts[0]))
        shared = {"SOFTUB_POOL_STORE": self.etcd.url, "SOFTUB_KEY": str(KeyFile(folder / "key"))}
        variables = [shared | {"SOFTUB_ADDRESS": host.address} for host in hosts]
        self.plain = stack.enter_context(Server(hosts[0]))
        self.first, self.second = (
            stack.enter_context(Server(hosts[n], connector=CONNECTOR, env=env, options=SMALL_CACHE))
            for n in (1, 2)
            for env in [variables[n] | {"PYTHONHASHSEED": str(n)}]
        )
        self.operators = [
            host.adopt(stack.enter_context(Process())).make(Operator, its)
            for host, its in zip(hosts, variables, strict=True)
        ]
        self.lenders = [it.lend(f"lender{n}") for n, it in enumerate(self.operators)]

    def saved_prompt(self, **fields):
        """A new prompt that the first server has computed and saved, and plain vLLM's tokens."""
        prompt = vllm.prompt(next(_seeds))
        expected = self.plain.complete(prompt, 8).tokens
        assert outcome(self.first, prompt, **fields) == (expected, 0)
        self.first.await_idle()
        return prompt, expected


def outcome(server, prompt, **fields):
    completion = server.complete(prompt, 8, **fields)
    return completion.tokens, completion.cached


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with ExitStack() as stack:
        yield Fleet(stack, tmp_path_factory.mktemp("fleet"))


def test_the_second_server_reuses_the_prefix_of_the_first(fleet):
    prompt, expected = fleet.saved_prompt()
    assert outcome(fleet.second, prompt) == (expected, SHARED)


def test_a_load_continues_what_the_server_has_itself(fleet):
    prompt, expected = fleet.saved_prompt()
    branch = prompt[: BLOCK_TOKENS + 9] + prompt[:BLOCK_TOKENS]
    assert outcome(fleet.second, branch) == (fleet.plain.complete(branch, 8).tokens, BLOCK_TOKENS)
    assert outcome(fleet.second, prompt) == (expected, SHARED)


def test_only_requests_with_the_same_salt_share(fleet):
    prompt, expected = fleet.saved_prompt(cache_salt="ours")
    assert outcome(fleet.second, prompt, cache_salt="theirs") == (expected, 0)
    assert outcome(fleet.second, prompt, cache_salt="ours") == (expected, SHARED)


def test_requests_that_are_preempted_keep_their_tokens_and_free_their_blocks(fleet):
    # Three fit, until each starts its fourth block.
    prompts = [vllm.prompt(next(_seeds), SHARED - 2) for _ in range(3)]
    plain, first, second = (
        [choice["token_ids"] for choice in server.complete(prompts, 8).response["choices"]]
        for server in (fleet.plain, fleet.first, fleet.second)
    )
    assert plain == first == second
    assert fleet.first.metric("vllm:num_preemptions_total") > 0
    fleet.first.await_idle()
    wait_until(lambda: fleet.first.metric("vllm:kv_cache_usage_perc") == 0)


def test_a_load_that_fails_is_recomputed(fleet):
    operator = fleet.operators[0]
    fleet.second.await_idle()
    before = operator.keys()
    prompt, expected = fleet.saved_prompt()
    operator.truncate([min(operator.keys() - before)])
    assert fleet.second.complete(prompt, 8).tokens == expected
    assert "softub could not move blocks" in fleet.second.log()


def test_sharing_goes_on_while_the_directory_is_paused(fleet):
    fleet.etcd.stop()
    try:
        prompt, expected = fleet.saved_prompt()
        assert outcome(fleet.second, prompt) == (expected, SHARED)
    finally:
        fleet.etcd.resume()


@pytest.mark.parametrize("lender", LENDERS)
def test_sharing_goes_on_while_a_lender_is_paused(fleet, lender):
    prompt, expected = fleet.saved_prompt()
    stop(fleet.lenders[lender])
    try:
        assert outcome(fleet.second, prompt) == (expected, SHARED)
        prompt, expected = fleet.saved_prompt()
        assert outcome(fleet.second, prompt) == (expected, SHARED)
    finally:
        os.kill(fleet.lenders[lender], signal.SIGCONT)


@pytest.mark.parametrize("lender", LENDERS)
def test_sharing_goes_on_when_a_lender_is_killed(fleet, lender):
    prompt, expected = fleet.saved_prompt()
    keepers.end(fleet.lenders[lender], signal.SIGKILL)
    assert outcome(fleet.second, prompt) == (expected, SHARED)
    fleet.lenders[lender] = fleet.operators[lender].lend(f"successor{lender}")
    prompt, expected = fleet.saved_prompt()
    assert outcome(fleet.second, prompt) == (expected, SHARED)


def test_a_server_is_served_no_older_block_after_a_reset(fleet):
    """It runs last, since the second server then keeps to itself."""
    prompt, expected = fleet.saved_prompt()
    assert outcome(fleet.second, prompt) == (expected, SHARED)
    # Its blocks may still be on their way to the store at the reset.
    late = vllm.prompt(next(_seeds))
    token = fleet.second.complete(late, 1).tokens
    assert "true" in fleet.second.request("/reset_prefix_cache", {})
    assert outcome(fleet.second, prompt) == (expected, 0)
    again = fleet.second.complete(late, 1)
    assert (again.tokens, again.cached) == (token, 0)
