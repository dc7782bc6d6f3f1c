"""IP over UB: a TUN interface on a managed fabric."""

from softub.nic._nic import Nic, open

__all__ = ["Nic", "open"]
