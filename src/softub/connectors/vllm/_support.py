"""Refuses, at start, the models and settings whose blocks are not a function of their prefix."""

from typing import Any, NoReturn

from vllm.v1.kv_cache_interface import FullAttentionSpec, MLAAttentionSpec, iter_layer_specs

from softub import Unsupported


def check_config(config: Any) -> None:
    model, parallel = config.model_config, config.parallel_config
    refused = {
        "models with Mamba or linear attention layers": model.is_hybrid or model.is_attention_free,
        "encoder-decoder models": model.is_encoder_decoder,
        "models that attend to later tokens": model.is_mm_prefix_lm,
        f"the {model.runner_type} runner": model.runner_type != "generate",
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        # Each rank then has a scheduler, and their lookups could differ.
        "the external_launcher executor": (
            parallel.distributed_executor_backend == "external_launcher"
        ),
    }
    for what, applies in refused.items():
        if applies:
            _refuse(config, what)


def check_cache(config: Any, cache: Any) -> None:
    for group in cache.kv_cache_groups:
        for spec in iter_layer_specs(group.kv_cache_spec):
            if type(spec) not in (FullAttentionSpec, MLAAttentionSpec):
                _refuse(config, f"a KV cache of the kind {type(spec).__name__}")
            if spec.non_causal:
                _refuse(config, "models that attend to later tokens")
    if len(cache.kv_cache_groups) != 1:
        _refuse(config, f"a KV cache in {len(cache.kv_cache_groups)} groups")


def _refuse(config: Any, what: str) -> NoReturn:
    raise Unsupported(
        f"SoftubConnector does not support {what}; "
        f"serve {config.model_config.architecture} without the connector"
    )
