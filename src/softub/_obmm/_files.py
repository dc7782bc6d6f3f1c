"""A folder that stands for / where the shim looks up a host's /dev and /sys/devices/obmm."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path


class Files:
    def __init__(self) -> None:
        self.root = Path(tempfile.mkdtemp(prefix="softub-obmm-")).absolute()
        self._nodes = self.root / "dev"
        self._devices = self.root / "sys/devices/obmm"
        self._nodes.mkdir()
        self._devices.mkdir(parents=True)

    def add(self, number: int, attributes: Mapping[str, str | bytes]) -> None:
        # Made aside, so that a listing finds all of it or none.
        draft = Path(tempfile.mkdtemp(dir=self.root))
        for name, value in attributes.items():
            file = draft / name
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(value if isinstance(value, bytes) else f"{value}\n".encode())
            file.chmod(0o400)
        (self._nodes / _name(number)).touch(0o600)
        draft.rename(self._devices / _name(number))

    def remove(self, number: int) -> None:
        (self._nodes / _name(number)).unlink(missing_ok=True)
        shutil.rmtree(self._devices / _name(number), ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)


def eid_attribute(eid: int) -> str:
    return "{:#x}:{:#x}".format(*divmod(eid, 1 << 64))


def _name(number: int) -> str:
    return f"obmm_shmdev{number}"
