"""The control plane: metadata, calls between processes, and daemons."""

from typing import TYPE_CHECKING

from softub._base import lazy_exports

if TYPE_CHECKING:
    from softub._coord import _keeper as keepers
    from softub._coord._envelope import Envelope, Message, checked, failure
    from softub._coord._keeper_service import Answer, Client, Service
    from softub._coord._metadata._interface import Metadata, StoreError, keep_trying, wrong_format
    from softub._coord._metadata._sqlite import LOCAL_FABRIC
    from softub._coord._metadata._url import IN_MEMORY, Url
else:
    __getattr__, __dir__ = lazy_exports(__name__)
