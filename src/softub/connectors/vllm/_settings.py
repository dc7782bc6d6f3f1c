"""What `kv_connector_extra_config` may hold, and the store that it names."""

from dataclasses import dataclass, fields
from typing import Any, Self

from softub import InvalidSetting
from softub.memory import Pool
from softub.store import Store

DEFAULT_STORE = "vllm"


@dataclass(frozen=True)
class Settings:
    lend: int | str | None = None
    copies: int = 1
    store: str = DEFAULT_STORE
    size: int | str | None = None
    pool: str | None = None

    @classmethod
    def parse(cls, extra_config: dict[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        if unknown := sorted(extra_config.keys() - known):
            raise InvalidSetting(
                f"SoftubConnector has no setting {unknown[0]!r}; it has {', '.join(known)}"
            )
        return cls(**extra_config)

    def open_store(self, pool: Pool) -> Store:
        if self.size is not None:
            return Store(self.store, pool, size=self.size, copies=self.copies)
        try:
            return Store(self.store, pool, size="all", copies=self.copies)
        except InvalidSetting:
            # It was made with a size.
            return Store(self.store, pool, copies=self.copies)
