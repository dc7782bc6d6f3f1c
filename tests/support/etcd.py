"""A real etcd, for as long as a test needs it."""

import base64
import json
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from support.processes import MAX_WAIT, stop, wait_until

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


def encoded(text):
    return base64.b64encode(text.encode()).decode()


def call(url, path, **request):
    """A request to etcd that owes nothing to softub's client."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{url}/v3/{path}", json.dumps(request).encode(), MAX_WAIT) as reply:
        return json.load(reply)


def stored_in(url, prefix="/softub/"):
    found = call(url, "kv/range", key=encoded(prefix), range_end=encoded(prefix + "\x7f"))
    return {
        base64.b64decode(kv["key"]).decode(): base64.b64decode(kv.get("value", ""))
        for kv in found.get("kvs", [])
    }


class Etcd:
    """One member, which serves `url` on loopback, or in a `namespaces.Host`.

    Skips the test if there is no etcd. With `certificates` it also serves `secure_url`.
    """

    def __init__(self, folder, host=None, address=None, *, options=(), certificates=None, peers=()):
        """`peers` is this member's index and every member's peer port. It then starts unchecked."""
        if shutil.which("etcd") is None:
            pytest.skip("needs etcd; run scripts/install-etcd")
        self._prefix = host.prefix if host else []
        port, secure_port, peer_port = free_ports(3)
        address = address or (host.address if host else "127.0.0.1")
        self._where = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
        self.url = urls = f"http://{self._where}"
        if certificates:
            self.secure_url = f"https://127.0.0.1:{secure_port}"
            urls += f",{self.secure_url}"
            options = [
                *options,
                "--client-cert-auth",
                f"--trusted-ca-file={certificates.ca}",
                f"--cert-file={certificates.cert}",
                f"--key-file={certificates.key}",
            ]
        me, peer_ports = peers or (0, [peer_port])
        peer_urls = [f"http://127.0.0.1:{each}" for each in peer_ports]
        Path(folder).mkdir(parents=True, exist_ok=True)
        self._log = Path(folder, "etcd.log")
        self._data = Path(folder, "etcd")
        self._command = [
            "etcd",
            f"--name=m{me}",
            f"--data-dir={self._data}",
            f"--listen-client-urls={urls}",
            f"--advertise-client-urls={urls}",
            f"--listen-peer-urls={peer_urls[me]}",
            f"--initial-advertise-peer-urls={peer_urls[me]}",
            f"--initial-cluster={','.join(f'm{n}={url}' for n, url in enumerate(peer_urls))}",
            *options,
        ]
        self.start(wait=not peers)

    def start(self, wait=True):
        """After `kill`, it comes back at the same URL with the same data."""
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                [*self._prefix, *self._command], stdout=log, stderr=log
            )
        try:
            wait_until(lambda: not wait or self.serves())
        except BaseException:
            self.kill()
            raise

    def serves(self):
        assert self._process.poll() is None, self._log.read_text()
        probe = [*self._prefix, sys.executable, "-S", "-c", _PROBE, self._where]
        return subprocess.run(probe, capture_output=True, timeout=MAX_WAIT).returncode == 0

    def leads(self):
        status = call(self.url, "maintenance/status")
        return status.get("leader") == status["header"]["member_id"]

    def require_login(self, user, password):
        """The user may use softub's keys and no others."""
        for name in ("root", user):
            call(self.url, "auth/user/add", name=name, password=password)
            call(self.url, "auth/role/add", name=name)
            call(self.url, "auth/user/grant", user=name, role=name)
        for prefix in ("/softub", "softub-transfer"):
            keys = {"key": encoded(f"{prefix}/"), "range_end": encoded(f"{prefix}0")}
            call(self.url, "auth/role/grant", name=user, perm={"permType": "READWRITE", **keys})
        call(self.url, "auth/enable")

    def fill(self):
        """Write until its quota is full."""
        with suppress(urllib.error.HTTPError):
            for _ in range(1000):
                call(self.url, "kv/put", key=encoded("filler"), value=encoded("x" * 100_000))
        assert call(self.url, "maintenance/alarm")["alarms"][0]["alarm"] == "NOSPACE"

    def empty(self):
        """What an operator does about a full quota."""
        deleted = call(self.url, "kv/deleterange", key=encoded("filler"))["header"]
        call(self.url, "kv/compaction", revision=deleted["revision"], physical=True)
        call(self.url, "maintenance/defragment")
        alarm = {"action": "DEACTIVATE", "memberID": deleted["member_id"], "alarm": "NOSPACE"}
        call(self.url, "maintenance/alarm", **alarm)

    def back_up(self, folder):
        self.stop()
        shutil.copytree(self._data, folder, ignore=shutil.ignore_patterns("*.tmp"))
        self.resume()

    def restore(self, folder=None, wait=True):
        """It comes back with the data of a `back_up`, or with none."""
        self.kill()
        shutil.rmtree(self._data)
        if folder:
            shutil.copytree(folder, self._data)
        self.start(wait)

    def stop(self):
        """SIGSTOP it, so that it takes connections and never answers."""
        stop(self._process.pid)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


@contextmanager
def three_members(folder):
    """A cluster, with its leader first."""
    ports = free_ports(3)
    with ExitStack() as stack:
        members = [stack.enter_context(Etcd(folder / str(n), peers=(n, ports))) for n in range(3)]
        wait_until(lambda: all(member.serves() for member in members))
        yield sorted(members, key=Etcd.leads, reverse=True)
