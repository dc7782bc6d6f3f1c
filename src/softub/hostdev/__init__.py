"""The host-device mode: devices modelled in Python, and the drivers that use them."""

from softub.hostdev._claim import Claim, Mapping
from softub.hostdev._function import Function, scan
from softub.hostdev._model import Model
from softub.hostdev._register import Register
from softub.hostdev._target import DeviceFailed

__all__ = ["Claim", "DeviceFailed", "Function", "Mapping", "Model", "Register", "scan"]
