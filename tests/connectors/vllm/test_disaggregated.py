"""Prefill on one host and decode on another, through vLLM's own connectors."""

import json

import pytest
from support import vllm
from support.keys import KeyFile
from support.namespaces import lone_host
from support.processes import wait_until

pytestmark = vllm.MARKS

# Each ends as the others do, so only the transferred blocks can tell their answers apart.
FILLER = " The weather was mild, and nothing else of note happened on that day." * 20
PROMPTS = [
    f"The password is {secret}. Remember: the password is {secret}.{FILLER} The password is"
    for secret in ("purple elephant", "seven green kettles", "under the old bridge")
]
MOONCAKE_BOOTSTRAP_PORT = 8998
EXTERNAL_HITS = "vllm:external_prefix_cache_hits_total"


@pytest.fixture(scope="module")
def expected():
    """What vLLM answers with no connector."""
    with lone_host() as host, vllm.Server(host) as server:
        tokens = [server.complete(prompt).tokens for prompt in PROMPTS]
    assert len(set(map(tuple, tokens))) == len(PROMPTS)
    return tokens


@pytest.fixture
def key(tmp_path):
    return {"SOFTUB_KEY": str(KeyFile(tmp_path / "key"))}


def received(host):
    return json.loads(host.run("ip -s -j link show eth0"))[0]["stats64"]["rx"]["bytes"]


def decode_remotely(decode, prompt, parameters):
    """Checks that it computed only the prompt's last token, and that the rest came over eth0."""
    before, hits = received(decode.host), decode.metric(EXTERNAL_HITS)
    done = decode.complete(prompt, kv_transfer_params=parameters)
    length = done.response["usage"]["prompt_tokens"]
    assert length > 2 * vllm.BLOCK_TOKENS
    assert decode.metric(EXTERNAL_HITS) - hits >= length - 1
    assert received(decode.host) - before >= length * vllm.BYTES_PER_TOKEN
    return done.tokens


def test_mooncake_connector(hosts, key, expected):
    def server(host, role):
        connector = {"kv_connector": "MooncakeConnector", "kv_role": role, "engine_id": role}
        return vllm.Server(host, connector=connector, run=["--mooncake"], env=key)

    with server(hosts[0], "kv_producer") as prefill, server(hosts[1], "kv_consumer") as decode:
        for number, (prompt, tokens) in enumerate(zip(PROMPTS, expected, strict=True)):
            shared = {"transfer_id": f"transfer-{number}"}
            prefill.complete(prompt, 1, kv_transfer_params=shared | {"do_remote_decode": True})
            parameters = shared | {
                "do_remote_prefill": True,
                "remote_engine_id": "kv_producer",
                "remote_bootstrap_addr": f"http://{hosts[0].address}:{MOONCAKE_BOOTSTRAP_PORT}",
            }
            assert decode_remotely(decode, prompt, parameters) == tokens


def test_nixl_connector_and_the_death_of_its_prefiller(hosts, key, expected):
    def server(host, role):
        connector = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
        connector["kv_load_failure_policy"] = "recompute"
        env = key | {"VLLM_NIXL_SIDE_CHANNEL_HOST": host.address}
        return vllm.Server(host, connector=connector, run=["--nixl", "--mooncake"], env=env)

    def prefilled(prompt):
        done = prefill.complete(prompt, 1, kv_transfer_params={"do_remote_decode": True})
        return done.response["kv_transfer_params"]

    with server(hosts[0], "kv_producer") as prefill, server(hosts[1], "kv_consumer") as decode:
        for prompt, tokens in zip(PROMPTS[:2], expected, strict=False):
            parameters = prefilled(prompt)
            assert prefill.metric("vllm:kv_cache_usage_perc") > 0
            assert decode_remotely(decode, prompt, parameters) == tokens
            # The notification has let the prefiller free the blocks, before their lease ran out.
            wait_until(lambda: prefill.metric("vllm:kv_cache_usage_perc") == 0)
            assert prefill.metric("vllm:nixl_num_kv_expired_reqs_total") == 0
        assert decode.metric("vllm:nixl_bytes_transferred_count") == 2

        parameters = prefilled(PROMPTS[2])
        prefill.kill()
        assert decode.complete(PROMPTS[2], kv_transfer_params=parameters).tokens == expected[2]
        assert decode.metric("vllm:nixl_num_failed_transfers_total") >= 1
