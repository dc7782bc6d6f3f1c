"""softub under vLLM: a KV connector, and a worker extension that loads published weights."""

from typing import TYPE_CHECKING

from softub._base import lazy_exports

__all__ = ["SoftubConnector", "WeightLoader"]

# Every vLLM process imports this package, whether or not it uses the connector.
if TYPE_CHECKING:
    from softub.connectors.vllm._connector import SoftubConnector
    from softub.connectors.vllm._weight_loader import WeightLoader
else:
    __getattr__, __dir__ = lazy_exports(__name__)


def register() -> None:
    """The entry point in `vllm.general_plugins`."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    KVConnectorFactory.register_connector("SoftubConnector", __name__, "SoftubConnector")
