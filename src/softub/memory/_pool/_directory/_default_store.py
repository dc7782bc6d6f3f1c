"""Where the directory is when no store is named: an SQLite file for this user on this host.

softub 0.1 keeps it in /tmp/softub-UID. Whichever of the two places has no file links to the other,
so programs of both versions, and those with different homes, share one pool.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from softub._base import InvalidSetting
from softub._coord import keepers, make_private_folder

# SQLite's locks and write-ahead log cannot be trusted on the others, such as NFS and Lustre.
_LOCAL = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
# Not TMPDIR, which job schedulers set differently for each job.
_TMP, _VAR_TMP = Path("/tmp"), Path("/var/tmp")


def default_store(boot: str, network: str) -> str:
    """Keepers, and devices on loopback, are found only within one boot and network namespace."""
    name = f"pools-{keepers.namespace()}-{network}"
    shared = _in(_TMP) / f"{name}.db"
    can_share = _is_private(shared.parent)
    folder = next((each for each in _lasting() if _is_local(each) and _is_private(each)), None)
    own = folder / f"{name}-boot-{boot}.db" if folder else shared
    with suppress(OSError):
        if can_share and folder:
            _link(own, shared, boot)
    found = Path(os.path.realpath(own))
    if found.name == shared.name and not can_share:
        raise InvalidSetting(
            f"{shared.parent} is not a folder that only this user can write to; remove it, or set "
            "SOFTUB_POOL_STORE to the path of a file"
        )
    return str(found)


def restore_folder(store: str) -> None:
    """Make a default file's folder again. Any other may be on a disk that is not mounted."""
    if re.search(rf"/softub(-{os.geteuid()})?/pools-[^/]+\.db$", store):
        _is_private(Path(store).parent)


def _link(own: Path, shared: Path, boot: str) -> None:
    if not os.path.lexists(own):
        _remove_earlier_boots(own.parent, boot)
        if shared.is_symlink():
            target = shared.readlink()
            if target.name != own.name or not target.parent.is_dir():
                shared.unlink(missing_ok=True)
    # Of several processes that start at once, the first to make this link chooses the file.
    if (target := Path(os.path.realpath(own))).name != shared.name:
        with suppress(FileExistsError):
            shared.symlink_to(target)
    if not os.path.lexists(own) and (chosen := Path(os.path.realpath(shared))) != target:
        own.symlink_to(chosen)


def _remove_earlier_boots(folder: Path, boot: str) -> None:
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    for file in folder.glob("pools-*-boot-*"):
        with suppress(OSError):
            if boot not in file.name and file.lstat().st_mtime < booted:
                file.unlink()


def _lasting() -> Iterator[Path]:
    """The folders that outlast /tmp, best first."""
    if os.path.isabs(base := os.environ.get("XDG_STATE_HOME", "")):
        yield Path(base, "softub")
    # A service may have no home, and `sudo` may have left another user's in HOME.
    with suppress(OSError, RuntimeError):
        if (home := Path.home()).is_absolute() and home.stat().st_uid == os.geteuid():
            yield home / ".local/state/softub"
    yield _in(_VAR_TMP)


def _in(base: Path) -> Path:
    return base / f"softub-{os.geteuid()}"


def _is_private(folder: Path) -> bool:
    """It is made if need be."""
    with suppress(OSError):
        return make_private_folder(folder) and os.access(folder, os.W_OK)
    return False


def _is_local(folder: Path) -> bool:
    real, kinds = Path(os.path.realpath(folder)), {}
    with suppress(OSError):
        for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines():
            _, point, kind, *_ = line.split(" ")
            kinds[re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point)] = kind
    mounted = (kinds[str(each)] for each in (real, *real.parents) if str(each) in kinds)
    return next(mounted, None) in _LOCAL
