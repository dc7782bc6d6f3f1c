"""The samples of a `Watcher` and a `PoolWatcher`, for Prometheus."""

import os
import socket
import threading
from collections.abc import Iterator
from ipaddress import ip_address

from softub._base import Error, InvalidSetting
from softub._observe._http import Server
from softub._observe._pools import PoolWatcher
from softub._observe._reading import Series
from softub._observe._status import GAUGES, Record, Sample, Watcher, counters_of

try:
    from prometheus_client import CollectorRegistry, generate_latest, make_wsgi_app
    from prometheus_client.metrics_core import Metric
    from prometheus_client.registry import Collector
except ImportError:
    raise Error("metrics need prometheus-client: pip install 'softub[metrics]'") from None

_MANUALS = {
    "device": "docs/reference/python.md",
    "jetty": "docs/guides/operations.md",
    "fabric": "docs/guides/operations.md",
    "store": "docs/guides/operations.md",
    "node": "docs/reference/switches.md",
    "port": "docs/reference/switches.md",
    **dict.fromkeys(("pool", "pool_lender", "pool_tenant"), "docs/guides/lenders.md"),
}
_JETTY_GAUGES = ("outstanding", "depth", "receives", "receive_depth", "completions")
_POOL_GAUGES = ("lenders", "regions", "region_bytes", "size_bytes", "used_bytes", "quota_bytes")
_STORE_GAUGES = ("stores", "shards", "objects", "capacity_bytes", "pinned_bytes")
_GAUGES = GAUGES.union(
    _JETTY_GAUGES, _POOL_GAUGES, _STORE_GAUGES, ("problem", "up", "jetties", "peers")
)


def metrics_text(watcher: Watcher, pool: PoolWatcher | None) -> bytes:
    return generate_latest(_registry(watcher, pool))


def metrics_server(
    watcher: Watcher, pool: PoolWatcher | None, host: str, port: int, *, trusted: bool
) -> Server:
    try:
        # Resolved once, so that the address that is checked is the one that listens.
        address = str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])
        if not (trusted or ip_address(address).is_loopback):
            raise InvalidSetting(
                f"{host!r:.60} is beyond loopback, where anyone on the network could read the "
                "metrics, and a fabric key does not protect them. If you trust them all, add "
                "--trusted; otherwise put a proxy that authenticates in front of 127.0.0.1"
            )
        return Server(address, port, make_wsgi_app(_registry(watcher, pool)), trusted)
    except (OSError, UnicodeError) as error:
        raise Error(
            f"cannot listen on {host!r:.60}, port {port}: {error}; give another --host or --port"
        ) from None


def _registry(watcher: Watcher, pool: PoolWatcher | None) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_Collector(watcher, pool))
    return registry


class _Collector(Collector):
    """Devices are asked only when there is a scrape."""

    def __init__(self, watcher: Watcher, pool: PoolWatcher | None) -> None:
        self._watcher = watcher
        self._pool = pool
        self._lock = threading.Lock()

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            series = [
                *_series(self._watcher.sample()),
                *(self._pool.series() if self._pool else ()),
            ]
        families: dict[str, Metric] = {}
        for subject, labels, values in series:
            texts = {key: "" if value is None else str(value) for key, value in labels.items()}
            for key, value in values.items():
                name, gauge = f"softub_{subject}_{key}", key in _GAUGES
                if name not in families:
                    meaning = (
                        f"The {key} of a {subject.replace('_', ' ')}: see {_MANUALS[subject]}."
                    )
                    families[name] = Metric(name, meaning, "gauge" if gauge else "counter")
                families[name].add_sample(name if gauge else f"{name}_total", texts, float(value))
        yield from families.values()


def _series(sample: Sample) -> Iterator[Series]:
    for device in sample.devices.values():
        # Its own is only for asking the pool's lenders.
        if device["pid"] != os.getpid():
            yield from _of_device(device)
    for fabric in sample.fabrics.values():
        yield "fabric", {"fabric": fabric["name"]}, {"up": fabric["state"] == "running"}
        for name, node in fabric["nodes"].items():
            labels = {"fabric": fabric["name"], "node": name}
            yield "node", labels, node["counters"]
            for port in node["ports"]:
                way = labels | {"port": port["port"], "to": port["to"]}
                yield "port", way, counters_of(port) | {"up": port["up"]}


def _of_device(device: Record) -> Iterator[Series]:
    labels = {key: device[key] for key in ("pid", "program", "eid", "fabric", "node", "name")}
    yield "device", labels, {"up": device["state"] == "running"}
    if "counters" not in device:
        return
    amounts = {"jetties": device["jetty_count"], "peers": device["peer_count"]}
    yield "device", labels, device["counters"] | amounts | {"outstanding": device["outstanding"]}
    for jetty in device["jetties"]:
        values = {key: jetty[key] for key in ("requests", *_JETTY_GAUGES)}
        yield "jetty", labels | {"jetty": jetty["id"]}, values
