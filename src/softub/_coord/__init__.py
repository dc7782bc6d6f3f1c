"""The control plane: metadata, calls between processes, and daemons."""

from typing import TYPE_CHECKING

from softub._base import lazy_exports

if TYPE_CHECKING:
    from softub._coord import _keeper as keepers
    from softub._coord._envelope import Envelope, Message, checked, failure
    from softub._coord._etcd import EtcdStore
    from softub._coord._etcd_folder import FAILURES, EtcdFolder, Lease, _encoded, connect, text_of
    from softub._coord._keeper_service import Answer, Client, Service
    from softub._coord._store import MemoryStore, SqliteStore, Store, StoreError, keep_trying
else:
    __getattr__, __dir__ = lazy_exports(__name__)
