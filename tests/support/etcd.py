"""A real etcd of one member, for as long as a test needs it."""

import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.processes import PATIENCE, wait_until

_PROBE = """
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1], timeout=2)
connection.request("GET", "/health")
sys.exit(b"true" not in connection.getresponse().read())
"""


def free_ports(count):
    """On loopback."""
    held = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in held]
    for each in held:
        each.close()
    return ports


class Etcd:
    """Serves `url` on loopback, or in a `namespaces.Host`. Skips the test if there is no etcd."""

    def __init__(self, folder, host=None, address=None):
        if shutil.which("etcd") is None:
            pytest.skip("needs etcd; run scripts/install-etcd")
        self._prefix = host.prefix if host else []
        port, peer_port = free_ports(2)
        self._where = f"{address or (host.address if host else '127.0.0.1')}:{port}"
        self.url = f"http://{self._where}"
        peer_url = f"http://127.0.0.1:{peer_port}"
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._log = Path(folder, "etcd.log")
        self._command = [
            "etcd",
            f"--data-dir={Path(folder, 'etcd')}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
        ]
        self.start()

    def start(self):
        """After `kill`, it comes back at the same URL with the same data."""
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                [*self._prefix, *self._command], stdout=log, stderr=log
            )
        try:
            wait_until(self._serves)
        except BaseException:
            self.kill()
            raise

    def _serves(self):
        assert self._process.poll() is None, self._log.read_text()
        probe = [*self._prefix, sys.executable, "-S", "-c", _PROBE, self._where]
        return subprocess.run(probe, capture_output=True, timeout=PATIENCE).returncode == 0

    def stop(self):
        """SIGSTOP it, so that it takes connections and never answers."""
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
