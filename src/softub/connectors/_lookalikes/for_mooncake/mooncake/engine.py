"""softub's transfer engine, under Mooncake's name."""

from softub.transfer import TransferEngine, TransferNotify, TransferOpcode

__all__ = ["Read", "TransferEngine", "TransferNotify", "TransferOpcode", "Write"]

Read, Write = TransferOpcode.Read, TransferOpcode.Write
SUPPORT_CUDA = True
SUPPORT_EFA = SUPPORT_HIP = False
SUPPORT_INTRA_NVLINK = SUPPORT_MNNVL = SUPPORT_MUSA = False
