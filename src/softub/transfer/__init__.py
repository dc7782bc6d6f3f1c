"""A transfer engine with the Python interface of Mooncake's."""

from softub.transfer._engine import TransferEngine, TransferNotify, TransferOpcode
from softub.transfer._switch import python_path, replace_mooncake

__all__ = ["TransferEngine", "TransferNotify", "TransferOpcode", "replace_mooncake"]
