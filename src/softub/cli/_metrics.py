"""`softub metrics`."""

import json
import sys
from typing import Annotated

from typer import Option

from softub import _observe
from softub._core import is_trusted
from softub.cli._failure import BadUsage, usage_errors
from softub.cli._options import PidsOption, PoolOption, StoreOption, WatchedFabricOption


def metrics(
    pids: PidsOption = None,
    fabric: WatchedFabricOption = None,
    pool: PoolOption = None,
    store: StoreOption = None,
    no_pool: Annotated[bool, Option("--no-pool", help="Leave the pool's metrics out.")] = False,
    host: Annotated[
        str,
        Option("--host", metavar="HOST", help="Where to listen."),
    ] = "127.0.0.1",
    port: Annotated[
        int, Option("--port", metavar="PORT", min=0, max=65535, help="0 picks a free one.")
    ] = 9542,
    trusted: Annotated[
        bool | None, Option("--trusted", help="Allow other users, and a --host beyond loopback.")
    ] = None,
    once: Annotated[bool, Option("--once", help="Print them, and exit.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print its URL as JSON.")] = False,
) -> None:
    """Serve the counters of `softub top`, and a pool's, to Prometheus."""
    if once and as_json:
        raise BadUsage("--once prints Prometheus's format; for JSON, use `softub top --json`")
    watcher = _observe.Watcher(pids, fabric)
    if no_pool and (pool or store):
        raise BadUsage("--no-pool contradicts --pool and --store; leave one out")
    wants_pool = pool or store or not (no_pool or pids or fabric)
    pools = _observe.PoolWatcher(pool, store) if wants_pool else None
    if once:
        sys.stdout.buffer.write(_observe.metrics_text(watcher, pools))
        return
    trusted = is_trusted(trusted)
    with usage_errors():
        server = _observe.metrics_server(watcher, pools, host, port, trusted=trusted)
    url = f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics"
    print(json.dumps({"url": url}) if as_json else f"Serving {url}", flush=True)
    server.serve_forever(poll_interval=3600)
