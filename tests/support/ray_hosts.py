"""Where a real Ray may run. It listens on any interface, so its namespace has only loopback."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import namespaces
from support.processes import Process

WANTED = "SOFTUB_TEST_RAY" in os.environ
REASON = "needs Ray; `make test-ray` runs it"
needs_ray = pytest.mark.skipif(not WANTED, reason=REASON)


@contextmanager
def isolated():
    """A host, and the environment for Ray on it. Its HOME also serves as Ray's `_temp_dir`."""
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    # Not pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, Process() as holder:
        host = namespaces.Host(holder, "127.0.0.1")
        host.run("ip link set lo up")
        # Without this file Ray asks the clouds' metadata servers where it runs, even when usage
        # reporting is off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        settings = {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            # Ray then uses loopback, and looks for no outward address.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        yield host, os.environ | settings
