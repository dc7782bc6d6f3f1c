"""Versions of a model's weights in a store: a trainer publishes them, and servers load them.

One object lists the versions that are whole. Each publication writes under a new random id, so
no key ever has two values, and whatever is under an id that is not listed can be freed.
"""

import json
import re
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from softub import Error
from softub._base import public
from softub.store import ObjectTooLarge, Outcome, Store, StoreFull, StoreUnavailable

__all__ = ["Version", "Weights", "WeightsNotFound"]

# Small enough to spread over the lenders, and to fit between other objects.
_CHUNK_BYTES = 4 << 20
_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_ERRORS = {Outcome.FULL: StoreFull, Outcome.TOO_LARGE: ObjectTooLarge}


@public("softub.connectors.weights")
class WeightsNotFound(Error, LookupError):
    """The version was never published, has been freed, or lost a part with a lender."""


@public("softub.connectors.weights")
@dataclass(frozen=True)
class Version:
    version: str
    # Differs between any two publications, even of one version.
    id: str
    tensors: dict[str, Any] = field(repr=False)


@public("softub.connectors.weights")
class Weights:
    """The last `keep` versions of the model `name`. One process at a time may publish them.

    Each call on the store waits up to `timeout` seconds for a silent lender.
    """

    def __init__(self, store: Store, name: str, *, keep: int = 2, timeout: float = 300) -> None:
        if keep < 1:
            raise ValueError(f"keep must be at least 1, got {keep}")
        self._store, self._name, self._keep, self._timeout = store, name, keep, timeout
        self._prefix = f"weights/{_checked('name', name)}/"
        self._list_key = self._prefix + "versions"

    def publish(
        self, version: str | int, tensors: Mapping[str, Any] | Iterable[tuple[str, Any]]
    ) -> None:
        """Stores torch tensors or numpy arrays as the latest version, or raises and lists none."""
        version, identity = _checked("version", str(version)), secrets.token_hex(16)
        listed = self._listed()
        self._free_all_but(listed)
        try:
            self._write(identity, tensors.items() if isinstance(tensors, Mapping) else tensors)
        except BaseException:
            with suppress(Error):
                self._free(key for key in self._keys() if self._id_in(key) == identity)
            raise
        listed.pop(version, None)
        listed = dict([*listed.items(), (version, identity)][-self._keep :])
        self._store.put(
            self._list_key,
            json.dumps(listed).encode(),
            pin=True,
            replace=True,
            copies=2,
            timeout=self._timeout,
        )
        self._free_all_but(listed)

    def versions(self) -> list[str]:
        """Oldest first."""
        return list(self._listed())

    def load(self, version: str | int | None = None) -> Version:
        """Reads all of a version, by default the latest, into new tensors in host memory."""
        listed = self._listed()
        wanted = next(reversed(listed), None) if version is None else str(version)
        if wanted is None or wanted not in listed:
            raise WeightsNotFound(
                f"{self._name} has no version {wanted or 'yet'}; it has {list(listed)}"
            )
        tensors = self._read(listed[wanted])
        if tensors is None:
            raise WeightsNotFound(
                f"version {wanted} of {self._name} was freed while it was read, or lost a part "
                "with a lender; load a newer one"
            )
        return Version(wanted, listed[wanted], tensors)

    def delete(self) -> None:
        """Frees every version, and whatever a trainer that died has left."""
        self._free([self._list_key.encode()])
        self._free_all_but({})

    def _listed(self) -> dict[str, str]:
        """Each version's id. With no timeout, a silent lender would make it look empty."""
        found = self._store.get(self._list_key, timeout=self._timeout)
        return dict(json.loads(found or b"{}"))

    def _write(self, identity: str, tensors: Iterable[tuple[str, Any]]) -> None:
        contents: dict[str, tuple[str, list[int]]] = {}
        written: list[str] = []
        for name, tensor in tensors:
            if not isinstance(name, str) or name in contents:
                raise ValueError(f"each tensor needs a name of its own, got {name!r}")
            chunks = _chunks(_dense(name, tensor))
            keys = self._chunk_keys(identity, len(contents), len(chunks))
            self._put(keys, chunks)
            contents[name] = (_dtype_name(tensor), list(tensor.shape))
            written += keys
        if not contents:
            raise ValueError("a version needs at least one tensor")
        self._put([self._contents_key(identity)], [json.dumps(contents).encode()])
        if not all(self._store.contains_many(written, timeout=self._timeout)):
            raise StoreUnavailable(
                f"a part of {self._name} was lost while it was published: a lender died, or "
                "another process publishes under that name"
            )

    def _put(self, keys: list[str], datas: list[Any]) -> None:
        for outcome in self._store.put_many(keys, datas, pin=True, timeout=self._timeout):
            if not outcome:
                raise _ERRORS.get(outcome, StoreUnavailable)(
                    f"the store {self._store.name} cannot take a new version of {self._name} "
                    f"({outcome.name}); it needs room for {self._keep + 1} versions"
                )

    def _read(self, identity: str) -> dict[str, Any] | None:
        contents = self._store.get(self._contents_key(identity), timeout=self._timeout)
        if contents is None:
            return None
        tensors = {name: _empty(*form) for name, form in json.loads(contents).items()}
        for index, tensor in enumerate(tensors.values()):
            chunks = _chunks(tensor)
            keys = self._chunk_keys(identity, index, len(chunks))
            if not all(self._store.get_many(keys, chunks, timeout=self._timeout)):
                return None
        return tensors

    def _contents_key(self, identity: str) -> str:
        return f"{self._prefix}{identity}/contents"

    def _chunk_keys(self, identity: str, tensor: int, count: int) -> list[str]:
        return [f"{self._prefix}{identity}/{tensor}.{chunk}" for chunk in range(count)]

    def _keys(self) -> list[bytes]:
        """Those of all publications."""
        prefix, listing = self._prefix.encode(), self._list_key.encode()
        return [key for key in self._store.keys() if key.startswith(prefix) and key != listing]  # noqa: SIM118

    def _id_in(self, key: bytes) -> str:
        return key[len(self._prefix) :].partition(b"/")[0].decode(errors="replace")

    def _free_all_but(self, listed: dict[str, str]) -> None:
        self._free(key for key in self._keys() if self._id_in(key) not in listed.values())

    def _free(self, keys: Iterable[bytes]) -> None:
        self._store.remove(list(keys), timeout=self._timeout)


def _checked(what: str, text: str) -> str:
    if not _NAME.fullmatch(text):
        raise ValueError(f"a {what} is 1 to 128 letters, digits and . _ -, got {text!r}")
    return text


def _dense(name: str, tensor: Any) -> Any:
    if isinstance(tensor, np.ndarray) and tensor.dtype.kind in "biufc":
        return np.ascontiguousarray(tensor)
    if hasattr(tensor, "full_tensor"):
        raise TypeError(f"{name} is a shard of a tensor; publish its full_tensor()")
    if hasattr(tensor, "detach"):
        return tensor.detach().contiguous()
    raise TypeError(f"{name} must be a torch tensor or a numpy array of numbers")


def _dtype_name(tensor: Any) -> str:
    return tensor.dtype.str if isinstance(tensor, np.ndarray) else str(tensor.dtype)


def _empty(dtype: str, shape: list[int]) -> Any:
    if not dtype.startswith("torch."):
        return np.empty(shape, dtype)
    import torch

    return torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device="cpu")


def _chunks(tensor: Any) -> list[Any]:
    """Views of a contiguous tensor's bytes."""
    if 0 in tensor.shape:
        return []
    if isinstance(tensor, np.ndarray):
        flat = tensor.reshape(-1).view(np.uint8)
    else:
        import torch

        flat = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
    return [flat[start : start + _CHUNK_BYTES] for start in range(0, len(flat), _CHUNK_BYTES)]
