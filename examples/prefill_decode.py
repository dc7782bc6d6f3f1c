"""Prefill a prompt in one process, and decode it in another from the KV cache that the first left.

It needs torch and transformers, and downloads the model.
"""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from softub.kv import KVCache, block_keys
from softub.memory import Pool

MODEL, BLOCK_TOKENS, NEW_TOKENS = "distilbert/distilgpt2", 16, 24
PROMPT = (
    "The lighthouse keeper wrote down every ship that passed the island. In forty years he had "
    "filled ninety notebooks, and nobody had ever asked to see one. Then, on a wet morning in "
    "March, a woman rowed over from the mainland and said that"
)


def block_shape(model):
    """Layers, keys and values, heads, tokens and channels."""
    config = model.config
    return config.n_layer, 2, config.n_head, BLOCK_TOKENS, config.n_embd // config.n_head


def open_cache(pool, model):
    block_bytes = torch.Size(block_shape(model)).numel() * model.dtype.itemsize
    return KVCache(pool, "distilgpt2", size="48MiB", block_bytes=block_bytes)


def keys_of(tokens):
    # The decoder must run the last token itself, for its logits.
    return block_keys(tokens[:-1], BLOCK_TOKENS, salt=MODEL)


@torch.inference_mode()
def prefill(model, cache, tokens):
    past = model(torch.tensor([tokens])).cache
    state = torch.stack([torch.cat([layer.keys, layer.values]) for layer in past.layers])
    keys = keys_of(tokens)
    blocks = [block.contiguous() for block in state.split(BLOCK_TOKENS, dim=3)[: len(keys)]]
    return sum(cache.put(keys, blocks))


@torch.inference_mode()
def decode(model, cache, tokens):
    """Return the new tokens, and how many of the prompt's came from the cache."""
    keys = keys_of(tokens)
    keys = keys[: cache.lookup(keys)]
    blocks = torch.empty(len(keys), *block_shape(model), dtype=model.dtype)
    # A block may have been evicted since the lookup, and those after it are then of no use.
    usable = [*cache.get(keys, blocks), False].index(False)
    past = DynamicCache()
    if usable:
        for number, layer in enumerate(torch.cat(list(blocks[:usable]), dim=3)):
            past.update(layer[:1], layer[1:], number)
    return generate(model, tokens, past), usable * BLOCK_TOKENS


def generate(model, tokens, past=None):
    prompt = torch.tensor([tokens])
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        cache=past,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        pad_token_id=model.config.eos_token_id,
    )
    return output[0, len(tokens) :].tolist()


def prefill_worker(store, tokens):
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    with Pool(store=store) as pool, open_cache(pool, model) as cache:
        return prefill(model, cache, tokens)


def main(store, prompt):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    tokens = tokenizer.encode(prompt)
    if not 0 < len(tokens) <= (most := model.config.n_positions - NEW_TOKENS):
        sys.exit(f"the prompt must have 1 to {most} tokens, and it has {len(tokens)}")
    with Pool(store=store) as pool:
        lender = pool.lend("64MiB")
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
                stored = worker.submit(prefill_worker, store, tokens).result()
            print(f"another process prefilled {len(tokens)} tokens, and left {stored} blocks")
            with open_cache(pool, model) as cache:
                answer, cached = decode(model, cache, tokens)
        finally:
            pool.drain(lender, force=True)
    print(f"this one took {cached} tokens from the cache, and wrote {tokenizer.decode(answer)!r}")
    if answer != generate(model, tokens):
        sys.exit("one process writes something else")
    print("those are the same tokens as one process writes")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(f"{folder}/pool.db", " ".join(sys.argv[1:]) or PROMPT)
