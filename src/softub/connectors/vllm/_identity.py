"""All that the bytes of a block depend on, apart from its request."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import psutil
import torch
import vllm
from huggingface_hub import snapshot_download
from vllm.distributed import get_pp_group, get_tp_group
from vllm.platforms import current_platform

from softub.connectors.vllm._files import WeightFiles

_FILE_FORMATS = {
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt"),
    *("bitsandbytes", "gguf", "runai_streamer", "sharded_state"),
}
_MODEL_FIELDS = (
    *("architecture", "dtype", "quantization", "quantization_config", "model_impl"),
    *("model_class_overrides", "code_revision", "disable_sliding_window"),
    # Some kinds of rotary embedding choose their scale by it.
    "max_model_len",
)
_CACHE_FIELDS = (
    *("block_size", "cache_dtype", "kv_cache_layout", "kv_cache_dtype_skip_layers"),
    *("sliding_window", "kv_sharing_fast_prefill"),
)
_MULTIMODAL_FIELDS = (
    *("mm_processor_kwargs", "media_io_kwargs", "mm_encoder_attn_dtype"),
    *("video_pruning_rate", "video_pruning_method"),
)
_LORA_FIELDS = ("lora_dtype", "target_modules", "enable_tower_connector_lora")
# Where a model came from, which is not what it is.
_ORIGIN = {"_name_or_path", "_commit_hash", "transformers_version"}


def describe_model(config: Any) -> str:
    """The settings that shape a block, as text that is the same in every process."""
    facts = {
        "vllm": vllm.__version__,
        "device": _device(),
        "models": [
            [_fields(model, _MODEL_FIELDS), _without_origin(model.hf_config.to_dict())]
            for model in _models(config)
        ],
        "load": _fields(config.load_config, ("load_format", "ignore_patterns")),
        "cache": _fields(config.cache_config, _CACHE_FIELDS),
        "multimodal": _fields(config.model_config.multimodal_config, _MULTIMODAL_FIELDS),
        "lora": _fields(config.lora_config, _LORA_FIELDS),
    }
    return json.dumps(facts, sort_keys=True, default=_plain)


def describe_rank(config: Any, cache: Any, layout: object) -> str:
    """Which part of a block this worker holds, and in what form."""
    layers = config.compilation_config.static_forward_context
    names = cache.kv_cache_groups[0].layer_names
    tensor, pipeline = get_tp_group(), get_pp_group()
    facts = {
        "backends": [layers[name].get_attn_backend().get_name() for name in names],
        "layout": layout,
        # Ranks that hold the same heads share their objects.
        "tensor": [tensor.rank_in_group // cache.kv_tp_replicas, tensor.world_size],
        "pipeline": [pipeline.rank_in_group, pipeline.world_size],
    }
    return json.dumps(facts)


def loaded_weights(config: Any) -> str:
    """A digest of the weights that this process loaded. OSError says why there is none."""
    if config.load_config.load_format not in _FILE_FORMATS:
        raise OSError(f"--load-format {config.load_config.load_format} reads no folder")
    return " ".join(_digest(model, config.load_config.download_dir) for model in _models(config))


def _digest(model: Any, download_dir: str | None) -> str:
    source = model.model_weights or model.model
    if not Path(source).exists():
        # vLLM has resolved the revision to a commit, whose files it may just have downloaded.
        try:
            folder = snapshot_download(
                source, revision=model.revision, cache_dir=download_dir, local_files_only=True
            )
        except ValueError:
            raise OSError(f"{source} is not a folder") from None
        return WeightFiles(Path(folder)).digest()
    files = WeightFiles(Path(source))
    digest = files.digest()
    if files.changed_since(psutil.Process().create_time()):
        raise OSError(f"{source} changed while the server started")
    return digest


def _models(config: Any) -> list[Any]:
    """The model, and a draft model, whose layers are in the same blocks."""
    draft = getattr(config.speculative_config, "draft_model_config", None)
    model = config.model_config
    return [model] if draft is None or draft is model else [model, draft]


def _device() -> object:
    """Kernels for other hardware may pack a block in another way."""
    if current_platform.is_cpu():
        return sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)
    return [current_platform.device_type, current_platform.get_device_capability()]


def _fields(section: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(section, name, None) for name in names}


def _without_origin(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(key): _without_origin(it) for key, it in value.items() if key not in _ORIGIN}


def _plain(value: Any) -> object:
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return repr(value)
