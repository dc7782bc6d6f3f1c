"""PyTorch on softub. Importing this registers the torch.distributed backend "ub"."""

from softub.torch import _process_group

_process_group.register()
