"""Digests of the weights in a folder."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}
_OTHERS = ("*.py", "*.index.json", "adapter_config.json", "*quant*.json")
_READ_BYTES = 1 << 20
_THREADS = 8


class WeightFiles:
    """The files of a model or an adapter. Raises OSError if it has no weights here."""

    def __init__(self, path: Path) -> None:
        self._path = path
        found = {path} if path.is_file() else {it for it in path.iterdir() if it.suffix in _WEIGHTS}
        for index in path.glob("*.index.json"):
            listed = json.loads(index.read_bytes()).get("weight_map", {}).values()
            found |= {path / name for name in set(listed) if (path / name).exists()}
        if not found:
            raise FileNotFoundError(f"{path} holds no weights")
        self._files = sorted(found.union(*map(path.glob, _OTHERS)))

    def changed_since(self, moment: float) -> bool:
        """Whether any was written, replaced or removed. No program can set a ctime back."""
        paths = (self._path, *self._files)
        try:
            return any(max(it.stat().st_ctime, it.lstat().st_ctime) >= moment for it in paths)
        except OSError:
            return True

    def digest(self) -> str:
        names = [str(file.relative_to(self._path)) for file in self._files]
        with ThreadPoolExecutor(_THREADS) as threads:
            digests = list(threads.map(_digest, self._files))
        return xxhash.xxh3_128_hexdigest(json.dumps([names, digests]).encode())


def _digest(path: Path) -> str:
    state, buffer = xxhash.xxh3_128(), memoryview(bytearray(_READ_BYTES))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            state.update(buffer[:count])
    return state.hexdigest()
