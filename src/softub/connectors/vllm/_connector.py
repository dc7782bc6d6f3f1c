"""vLLM's connector interface. vLLM makes one in its scheduler, and one in each worker."""

from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
)

from softub._base import public
from softub.connectors.vllm._messages import Report, Step
from softub.connectors.vllm._scheduler import Scheduler
from softub.connectors.vllm._settings import Settings
from softub.connectors.vllm._support import check_cache, check_config
from softub.connectors.vllm._worker import Worker


@public("softub.connectors.vllm")
class SoftubConnector(KVConnectorBase_V1):
    """Shares the blocks of vLLM's KV cache between servers, through a `softub.store.Store`."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_config(vllm_config)
        check_cache(vllm_config, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        settings = Settings.parse(transfer.kv_connector_extra_config)
        # vLLM's default fails the request, and an eviction is no reason to.
        transfer.kv_load_failure_policy = "recompute"
        if role == KVConnectorRole.SCHEDULER:
            self._scheduler = Scheduler(vllm_config, kv_cache_config, settings)
        else:
            self._worker = Worker(vllm_config, kv_cache_config, settings)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> None:
        """Any will do. vLLM asks before it would refuse a hybrid model without saying why."""
        if vllm_config.model_config is not None:
            check_config(vllm_config)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        (self._scheduler if self.role == KVConnectorRole.SCHEDULER else self._worker).close()

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        self._scheduler.bind(kv_cache_manager)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.update(connector_output)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        self._scheduler.remove(request)
        return False, None

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.saving

    def has_pending_push_work(self) -> bool:
        return self._scheduler.saving

    def reset_cache(self) -> bool:
        """The reset of vLLM's own cache, which comes first, has already changed the keys."""
        return True

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker.register(kv_caches)

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        self._worker.begin(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is scheduled only once all its layers are loaded."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """All layers are saved together, which also works under a whole CUDA graph."""

    def wait_for_save(self) -> None:
        self._worker.start_saves(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.ended_loads()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.report()
