"""PyTorch on softub. Importing this registers the torch.distributed backend "ub"."""

from typing import TYPE_CHECKING

from softub._base import lazy_exports
from softub.torch import _process_group

__all__ = ["Checkpoint", "CheckpointLost", "CheckpointNotFound", "Checkpoints"]

_process_group.register()

# torch's checkpoint package takes as long to import as torch does.
if TYPE_CHECKING:
    from softub.torch._checkpoint._records import Checkpoint, CheckpointLost, CheckpointNotFound
    from softub.torch._checkpoint._series import Checkpoints
else:
    __getattr__, __dir__ = lazy_exports(__name__)
