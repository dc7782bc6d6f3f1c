"""A real model, through examples/prefill_decode.py. `make test-model` runs these."""

import functools
import os
import runpy
import types

import pytest
from support import keepers
from support.examples import EXAMPLES, run_example

import softub
from softub.memory import Pool

pytestmark = [
    pytest.mark.skipif(not os.environ.get("SOFTUB_TEST_MODEL"), reason="see `make test-model`"),
    pytest.mark.timeout(600),
]


@functools.cache
def load():
    example = types.SimpleNamespace(**runpy.run_path(str(EXAMPLES / "prefill_decode.py")))
    return example, example.AutoModelForCausalLM.from_pretrained(example.MODEL)


def prefill(tokens):
    example, model = load()
    with Pool(softub.open(path="wire")) as pool, example.open_cache(pool, model) as cache:
        return example.prefill(model, cache, tokens)


def test_the_example_decodes_the_same_tokens_as_one_process():
    printed = run_example("prefill_decode")
    assert "took 48 tokens from the cache" in printed
    assert "the same tokens as one process" in printed
    assert not keepers.names()


def test_the_decoder_really_uses_what_another_process_cached(pool, spawn):
    example, model = load()
    tokenizer = example.AutoTokenizer.from_pretrained(example.MODEL)
    prompt = tokenizer.encode(example.PROMPT)
    other = tokenizer.encode("To bake bread, mix flour, water, yeast and salt. " * 5)[:48]
    other += prompt[48:]
    expected, others = example.generate(model, prompt), example.generate(model, other)
    assert len(expected) == example.NEW_TOKENS
    assert expected != others

    pool.lend("64MiB")
    worker = spawn()
    for tokens in (prompt, other):
        worker.start(prefill, tokens)
        assert worker.result(timeout=300) == 3
    worker.kill()

    def decode():
        fed = []
        with model.get_input_embeddings().register_forward_pre_hook(
            lambda _, inputs: fed.append(inputs[0][0].tolist())
        ):
            return *example.decode(model, cache, prompt), fed[0]

    with example.open_cache(pool, model) as cache:
        # The model never sees the tokens that were cached.
        assert decode() == (expected, 48, prompt[48:])

        keys = example.keys_of(prompt)
        cache.remove(keys[1:2])
        assert decode() == (expected, 16, prompt[16:])

        # With another prompt's blocks under its keys, it goes on as from that prompt.
        blocks = [bytearray(cache.block_bytes) for _ in keys]
        assert all(cache.get(example.keys_of(other), blocks))
        cache.clear()
        assert decode() == (expected, 0, prompt)
        cache.put(keys, blocks)
        assert decode() == (others, 48, prompt[48:])


def test_tensors_must_be_in_host_memory(pool, make_cache):
    import torch

    pool.lend("4MiB")
    cache = make_cache("1KiB", 16)
    data, out = torch.rand(2, 8).bfloat16(), torch.empty(2, 8, dtype=torch.bfloat16)
    assert cache.put(["a", "b"], data) == cache.get(["a", "b"], out) == [True, True]
    assert torch.equal(data, out)
    for call in (cache.put, cache.get):
        with pytest.raises(TypeError, match="host memory only, and this tensor is on meta"):
            call(["a", "b"], data.to("meta"))
