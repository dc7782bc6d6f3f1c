"""One client's part in a deployment: its device, its lender and its handle on the store."""

import logging
import os
import secrets
import socket
import threading
from contextlib import ExitStack, suppress
from typing import Any

import softub
from softub.connectors._lookalikes._mooncake._deployment import Deployment, host_of, is_loopback
from softub.memory import Pool
from softub.store import Store

_STORE = "mooncake"

_log = logging.getLogger("softub.store")


class Member:
    def __init__(self, deployment: Deployment, size: int, engine: Any) -> None:
        """size: what to lend, or 0. engine: a TransferEngine whose device to use, or None."""
        self._pid = os.getpid()
        self.copies = _copies()
        with ExitStack() as stack:
            self.device = _device_of(engine, deployment) or stack.enter_context(
                softub.open(address=deployment.address)
            )
            pool = Pool(self.device, deployment.pool, store=deployment.directory)
            stack.enter_context(pool)
            if size:
                name = f"{socket.gethostname()[:30]}-{self._pid}-{secrets.token_hex(3)}"
                pool.lend(size, name, until_exit=True)
                stack.callback(_withdraw, pool, name)
            self.store = stack.enter_context(Store(_STORE, pool, size="all", copies=self.copies))
            self._check_company(pool, pool.describe())
            self._resources = stack.pop_all()

    def close(self) -> None:
        # A forked child has its parent's lender in here.
        if os.getpid() == self._pid:
            self._resources.close()

    def close_later(self) -> None:
        """For the garbage collector, whose thread may hold any lock."""

        def close() -> None:
            # Its engine may have been collected first.
            with suppress(softub.Error):
                self.close()

        with suppress(RuntimeError):
            threading.Thread(target=close, daemon=True).start()

    def _check_company(self, pool: Pool, found: dict[str, Any]) -> None:
        lenders = [each for each in found["lenders"] if each["state"] != "lost"]
        _log.info("Mooncake's store is in the pool %r of %s", pool.name, found["store"])
        if not lenders:
            _log.warning(
                "the pool %r of %s has no lender, so nothing is stored yet; start an engine with "
                "the same settings and a global_segment_size, or `softub pool lend SIZE --pool %s`",
                *(pool.name, found["store"], pool.name),
            )
        for each in lenders:
            is_local = each["address"] and is_loopback(host_of(each["address"]))
            if each["host"] != socket.gethostname() and (is_local or _is_local(self.device)):
                _log.warning(
                    "the lender on %s is out of reach, since it or this process is on loopback; "
                    "give both SOFTUB_KEY, and their host's address as local_hostname",
                    each["host"],
                )


def _copies() -> int:
    if (text := os.environ.get("SOFTUB_MOONCAKE_COPIES") or "1") not in ("1", "2"):
        raise softub.InvalidSetting(f"SOFTUB_MOONCAKE_COPIES must be 1 or 2, not {text!r:.40}")
    return int(text)


def _device_of(engine: Any, deployment: Deployment) -> softub.Device | None:
    """Unless the engine is on loopback and the store is not, or the reverse."""
    if engine is None:
        return None
    device: softub.Device = engine.devices[0]
    address = deployment.address
    return device if not address or is_loopback(host_of(address)) == _is_local(device) else None


def _is_local(device: softub.Device) -> bool:
    return bool(device.address) and is_loopback(host_of(device.address))


def _withdraw(pool: Pool, lender: str) -> None:
    # It may have been killed or drained already.
    with suppress(softub.InvalidSetting):
        pool.drain(lender, force=True)
