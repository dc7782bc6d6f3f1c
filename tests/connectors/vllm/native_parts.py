"""Identity, hashes, layouts and refusals, on vLLM's own objects. test_native_parts.py runs it."""

import ctypes
import json
import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from vllm import EngineArgs, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.request import Request

from softub import Unsupported
from softub.connectors.vllm import SoftubConnector
from softub.connectors.vllm._files import WeightFiles
from softub.connectors.vllm._hashes import Adapters, BlockHashes
from softub.connectors.vllm._identity import describe_model, loaded_weights
from softub.connectors.vllm._pages import Pages
from softub.connectors.vllm._support import check_cache

MODEL = Path(os.environ["MODEL_FOLDER"])
SPEC = {"block_size": 4, "num_kv_heads": 3, "head_size": 2, "dtype": torch.float32}


def configured(model=MODEL, **options):
    options = {"skip_tokenizer_init": True, "dtype": "float32", "enforce_eager": True} | options
    return EngineArgs(str(model), **options).create_engine_config()


def folder_of(path, weights=b"weights"):
    path.mkdir(exist_ok=True)
    shutil.copy(MODEL / "config.json", path)
    (path / "model.safetensors").write_bytes(weights)
    return path


def test_each_setting_that_shapes_a_block_changes_the_identity():
    changes = [
        {},
        {"dtype": "bfloat16"},
        {"block_size": 64},
        {"max_model_len": 512},
        {"hf_overrides": {"layer_norm_epsilon": 0.1}},
        {"enable_lora": True},
    ]
    assert len({describe_model(configured(**it)) for it in changes}) == len(changes)


def test_the_place_and_name_of_a_model_do_not(tmp_path):
    shutil.copy(MODEL / "config.json", tmp_path)
    moved = configured(tmp_path, served_model_name="other", max_num_seqs=3, seed=5)
    assert describe_model(moved) == describe_model(configured())


def test_weights_are_known_by_their_bytes(tmp_path):
    contents = [bytes(3 << 20), bytes(3 << 20), bytes((3 << 20) - 1) + b"\1"]
    a, b, c = (
        WeightFiles(folder_of(tmp_path / str(n), it)).digest() for n, it in enumerate(contents)
    )
    assert a == b != c


def test_a_model_has_the_same_weights_by_its_name_and_by_its_folder():
    assert loaded_weights(configured("distilbert/distilgpt2")) == loaded_weights(configured())


def test_weights_that_may_not_be_those_loaded_have_no_digest(tmp_path):
    config = configured(shutil.copy(MODEL / "config.json", tmp_path) and tmp_path)
    with pytest.raises(OSError, match="holds no weights"):
        loaded_weights(config)
    folder_of(tmp_path)
    with pytest.raises(OSError, match="changed while the server started"):
        loaded_weights(config)
    with pytest.raises(OSError, match="dummy"):
        loaded_weights(configured(load_format="dummy"))


def test_adapters_are_known_by_their_bytes_until_those_change(tmp_path):
    contents = {"a": b"one", "b": b"one", "c": b"two"}
    a, b, c = (
        LoRARequest("name", 1, str(folder_of(tmp_path / name, it))) for name, it in contents.items()
    )
    adapters = Adapters()
    assert adapters.digest(a) == adapters.digest(b) != adapters.digest(c)
    time.sleep(0.05)  # Files are stamped by a coarse clock.
    folder_of(tmp_path / "a", b"new")
    assert adapters.digest(a) is None
    assert adapters.digest(LoRARequest("name", 1, "some/repository")) is None


def hashes(tokens=range(12), adapter="", **fields):
    request = Request("id", list(tokens), SamplingParams(), None, **fields)
    return BlockHashes(request, 4, adapter).between(0, 3)


def image(identifier):
    place = PlaceholderRange(offset=5, length=2)
    return [MultiModalFeatureSpec(None, "image", identifier, place)]


def test_a_hash_covers_all_that_comes_before_the_end_of_its_block():
    def same(one, other):
        return [a == b for a, b in zip(one, other, strict=True)]

    assert same(hashes(), hashes([*range(5), 99, *range(6, 12)])) == [True, False, False]
    assert same(hashes(), hashes(cache_salt="salt")) == [False] * 3
    assert same(hashes(), hashes(adapter="digest")) == [False] * 3
    cat, dog = (hashes(mm_features=image(it)) for it in ("cat", "dog"))
    assert same(cat, dog) == [True, False, False]
    zeros, ones = (hashes(prompt_embeds=torch.full((12, 2), it)) for it in (0.0, 1.0))
    assert same(zeros, ones) == [False] * 3
    here, there = (hashes(adapter="digest", lora_request=LoRARequest(it, 1, it)) for it in "ab")
    assert here == there


def cache_of(*group_specs, layers=("a", "b")):
    groups = [specs.KVCacheGroupSpec(list(layers), spec) for spec in group_specs]
    return specs.KVCacheConfig(num_blocks=5, kv_cache_tensors=[], kv_cache_groups=groups)


@pytest.mark.parametrize(
    ("layout", "parts"),
    [("LBHNC", 2), ("LBNHC", 2), ("BLHNC", 1), ("LHBNC", 6), ("BHLNC", 6)],
)
def test_the_parts_of_a_block_are_all_its_bytes_and_no_others(layout, parts):
    sizes = {"L": 2, "B": 5, "H": 3, "N": 4, "C": 4}
    memory = torch.arange(1.0, 481.0).view([sizes[axis] for axis in layout])
    layers = memory.permute([layout.index(axis) for axis in "LBHNC"])
    pages = Pages({"a": layers[0], "b": layers[1]}, cache_of(specs.FullAttentionSpec(**SPEC)))
    found = pages.addresses([3, 0])
    assert found.addresses.shape == (2, parts)
    for block, starts, lengths in zip([3, 0], found.addresses, found.sizes, strict=True):
        data = b"".join(map(ctypes.string_at, starts.tolist(), lengths.tolist()))
        values = torch.frombuffer(bytearray(data), dtype=torch.float32)
        assert sorted(values.tolist()) == sorted(layers[:, block].flatten().tolist())
    pages.zero([3])
    assert [bool(layers[:, block].any()) for block in range(5)] == [True, True, True, False, True]


def test_caches_that_drop_blocks_are_refused_by_name():
    config = SimpleNamespace(model_config=SimpleNamespace(architecture="Some"))
    with pytest.raises(Unsupported, match=r"SlidingWindowSpec; serve Some without"):
        check_cache(config, cache_of(specs.SlidingWindowSpec(**SPEC, sliding_window=8)))
    with pytest.raises(Unsupported, match="2 groups"):
        check_cache(config, cache_of(*[specs.FullAttentionSpec(**SPEC)] * 2))


def test_a_model_with_state_is_refused_by_name(tmp_path):
    described = {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(described))
    with pytest.raises(Unsupported, match=r"Mamba .* serve MambaForCausalLM without"):
        SoftubConnector.get_required_kvcache_layout(configured(tmp_path))
