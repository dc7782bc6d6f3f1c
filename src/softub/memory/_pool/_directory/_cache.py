"""What a process has read of the store at one revision, so that it asks for nothing twice."""

from collections.abc import Mapping

from softub._coord import Metadata

# The most keys that are carried over to the next revision.
_MAX_KEPT = 512


class Cache:
    """Each text is from its revision or a later one, so all hold while that is the store's."""

    def __init__(self, metadata: Metadata, texts: Mapping[str, str | None] | None = None) -> None:
        self._metadata = metadata
        self._texts = dict(texts or {})
        self._lists: dict[str, Mapping[str, str]] = {}

    def get(self, key: str) -> str | None:
        if key not in self._texts:
            self._texts[key] = self._metadata.get(key)
        return self._texts[key]

    def list(self, prefix: str) -> Mapping[str, str]:
        if prefix not in self._lists:
            self._lists[prefix] = self._metadata.list(prefix)
        return self._lists[prefix]

    def after(self, changes: Mapping[str, str | None]) -> "Cache":
        """That of the next revision, which has made these changes and no others."""
        if len(self._texts) + len(self._lists) > _MAX_KEPT:
            return Cache(self._metadata, changes)
        cache = Cache(self._metadata, self._texts | dict(changes))
        for prefix, listed in self._lists.copy().items():
            if new := {
                k.removeprefix(prefix): t for k, t in changes.items() if k.startswith(prefix)
            }:
                listed = {key: text for key, text in {**listed, **new}.items() if text is not None}
            cache._lists[prefix] = listed
        return cache
