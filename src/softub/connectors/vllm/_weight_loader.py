"""Loads published weights into a running server."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
)

from softub import Error
from softub._base import public
from softub.connectors.vllm._settings import DEFAULT_STORE
from softub.connectors.vllm._watch import WeightsWatch
from softub.connectors.weights import Version, Weights, WeightsNotFound
from softub.memory import Pool
from softub.store import Store


@public("softub.connectors.vllm")
class WeightLoader:
    """A class for `--worker-extension-cls`. vLLM makes it a base of each worker."""

    def load_softub_weights(
        self: Any,
        name: str,
        version: str | int | None = None,
        store: str = DEFAULT_STORE,
        pool: str | None = None,
    ) -> str:
        """Loads a version, by default the latest, and returns which. Pause the server first."""

        def fetch() -> Version:
            with Pool(name=pool) as opened, Store(store, opened) as source:
                return Weights(source, name).load(version)

        fetched = _on_every_rank(fetch)
        watch = WeightsWatch.of(self)
        # Until it is whole, the model must compute nothing.
        self.execute_model = _refuse
        with set_current_vllm_config(self.vllm_config):
            _apply(fetched, self.get_model(), self.vllm_config)
        self.model_runner.reset_lora_state()
        self.model_runner.reset_encoder_cache()
        self.model_runner.reset_mm_cache()
        del self.execute_model
        watch.name = fetched.id
        return fetched.version


def _on_every_rank(fetch: Callable[[], Version]) -> Version:
    """Raises on all ranks unless all have fetched the same version."""
    try:
        fetched = fetch()
    except Exception:
        _gather(None)
        raise
    if _gather(fetched.id) != {fetched.id}:
        raise WeightsNotFound(f"not every rank could read version {fetched.version}; load it again")
    return fetched


def _gather(value: str | None) -> set[str | None]:
    values = {value}
    for group in (get_tp_group(), get_pp_group()):
        if group.world_size > 1:
            each: list[Any] = [None] * group.world_size
            torch.distributed.all_gather_object(each, values, group.cpu_group)
            values = values.union(*each)
    return values


def _apply(version: Version, model: Any, config: Any) -> None:
    needed = {name.replace(".base_layer.", ".") for name, _ in model.named_parameters()}
    initialize_layerwise_reload(model)
    try:
        loaded = model.load_weights((it, torch.as_tensor(t)) for it, t in version.tensors.items())
    except Exception:
        # So that another version can be loaded.
        with suppress(Exception):
            finalize_layerwise_reload(model, config.model_config)
        raise
    finalize_layerwise_reload(model, config.model_config)
    # On a CPU, a head that is tied to the embedding has its own packed copy, which vLLM leaves.
    for layer in model.modules():
        if isinstance(layer, ParallelLMHead) and hasattr(layer, "cpu_linear"):
            layer.quant_method.process_weights_after_loading(layer)
    # A quantized model has parameters that no checkpoint holds.
    if loaded is not None and config.model_config.quantization is None:
        missing = needed - {name.replace(".base_layer.", ".") for name in loaded}
        if missing:
            raise ValueError(f"version {version.version} has no tensor for {min(missing)}")


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise Error("the weights are a mix of two versions, since load_softub_weights failed part way")
