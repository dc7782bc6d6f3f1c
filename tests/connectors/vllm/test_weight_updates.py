"""Running servers load weights from a store, on a host where only a server lends."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import namespaces, vllm
from support.vllm import BLOCK_TOKENS, Server

pytestmark = vllm.MARKS

PROMPT = vllm.prompt(0)
SHARED = 3 * BLOCK_TOKENS
OPTIONS = ["--worker-extension-cls", "softub.connectors.vllm.WeightLoader"]


def connector(**settings):
    named = {"kv_connector": "SoftubConnector", "kv_role": "kv_both"}
    return named | {"kv_connector_extra_config": settings}


def outcome(server, prompt=PROMPT):
    completion = server.complete(prompt, 8)
    server.await_idle()
    return completion.tokens, completion.cached


def call(server, method, **arguments):
    body = {"method": method, "kwargs": arguments}
    return json.loads(server.request("/collective_rpc", body))["results"]


def update(server, method="load_softub_weights", **arguments):
    server.request("/pause", {})
    results = call(server, method, **arguments)
    server.request("/resume", {})
    return results


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Two servers with the weights of the files, and the tokens that each set of weights gives."""
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    env = {"SOFTUB_POOL_STORE": str(tmp_path_factory.mktemp("pool") / "pool.db")}
    with ExitStack() as stack:
        host, _ = stack.enter_context(namespaces.joined_hosts())
        servers = [
            stack.enter_context(Server(host, connector=its, env=env, options=OPTIONS, port=port))
            for port, its in ((8000, connector(lend="1GiB")), (8001, connector()))
        ]
        servers[0].wait()
        trainer = [vllm.PYTHON, Path(__file__).with_name("trainer.py"), vllm.model_folder()]
        printed = subprocess.check_output(
            [*host.prefix, *trainer, json.dumps(PROMPT)],
            env=stack.enter_context(vllm.environment(**env)),
        )
        expected = json.loads(printed)
        assert expected["files"] != expected["published"]
        yield *servers, expected["files"], expected["published"]


def test_servers_share_blocks_only_while_they_have_the_same_weights(site):
    first, second, old, new = site
    assert outcome(first) == (old, 0)

    assert update(first, name="policy") == ["1"]
    assert outcome(first) == (new, 0)
    assert outcome(second) == (old, SHARED)

    assert update(second, name="policy", version=1) == ["1"]
    assert outcome(second) == (new, SHARED)


def test_a_version_that_is_missing_changes_nothing(site):
    first, _, _, new = site
    update(first, name="policy")
    with pytest.raises(AssertionError, match="policy has no version 2"):
        call(first, "load_softub_weights", name="policy", version=2)
    assert outcome(first)[0] == new


def test_an_update_from_elsewhere_is_served_no_older_block(site):
    first, _, _, new = site
    update(first, name="policy")
    assert outcome(first)[0] == new
    update(first, "reload_weights")
    tokens, cached = outcome(first)
    assert (tokens != new, cached) == (True, 0)


def test_an_update_with_no_reset_neither_loads_nor_saves(site):
    first, second, _, _ = site
    for server in (first, second):
        update(server, name="policy")
        outcome(server)
    call(first, "reload_weights")
    theirs, ours = vllm.prompt(1), vllm.prompt(2)
    assert [outcome(server, ours)[1] for server in (first, second)] == [0, 0]
    assert [outcome(server, theirs)[1] for server in (second, first)] == [0, 0]


def test_a_version_that_lacks_tensors_is_never_served(site):
    first, second, _, new = site
    for server in (second, first):
        with pytest.raises(AssertionError, match="version 1 has no tensor for"):
            update(server, name="partial")
    update(first, name="policy")
    assert outcome(first)[0] == new

    second.request("/resume", {})
    with pytest.raises(AssertionError, match="a mix of two versions"):
        second.complete(PROMPT)
