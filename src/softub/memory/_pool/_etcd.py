"""A pool's store across hosts: the keys under /softub/FABRIC/pools/POOL/ in etcd."""

from collections.abc import Mapping
from typing import Any

from softub._coord import EtcdFolder, _encoded, text_of

# etcd allows 128 operations in a transaction, but counts only along each line of nested ones.
_FAN_OUT = 32


class EtcdStore(EtcdFolder):
    def __init__(self, url: str, fabric: str, pool: str) -> None:
        super().__init__(url, fabric)
        self.name = self._name = f"the pool's store in etcd at {url}"
        self._folder = f"pools/{pool}"
        self._revision = f"{self._folder}/revision"

    def revision(self) -> str:
        found = self._read(self._range(self._revision))
        return text_of(found[0]) if found else ""

    def load(self) -> dict[str, str]:
        return self._read_under(self._folder)

    def commit(self, revision: str, changes: Mapping[str, str | None]) -> bool:
        unchanged = self._made_at(self._revision, 0)
        if revision:
            compare = {"target": "VALUE", "result": "EQUAL", "value": _encoded(revision)}
            unchanged = self._range(self._revision) | compare
        operations: list[dict[str, Any]] = [
            {"request_delete_range": self._range(f"{self._folder}/{key}")}
            if value is None
            else self._put(f"{self._folder}/{key}", value)
            for key, value in changes.items()
        ]
        while len(operations) > _FAN_OUT:
            operations = [
                {"request_txn": {"success": operations[start : start + _FAN_OUT]}}
                for start in range(0, len(operations), _FAN_OUT)
            ]
        return bool(self._transact([unchanged], operations).get("succeeded"))

    def close(self) -> None:
        self._client.session.close()
