"""Objects of any size, by key, in the memory of a pool."""

from softub.store._arguments import (
    Addresses,
    Key,
    Keys,
    Verb,
    has_rows,
    listed,
    make_batch,
    must_be_apart,
)
from softub.store._errors import ObjectTooLarge, StoreFull, StoreNotFound, StoreUnavailable
from softub.store._shards import Shards, checked_store_name, delete_family
from softub.store._sizing import Sizing
from softub.store._store import FOUND, Outcome, Store

__all__ = [
    "Addresses",
    "ObjectTooLarge",
    "Outcome",
    "Store",
    "StoreFull",
    "StoreNotFound",
    "StoreUnavailable",
]
