"""How long keys last, in a process that can move its clock forward."""

import ctypes
import secrets
import shutil
import socket
import subprocess
from contextlib import suppress
from ipaddress import IPv6Address
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from support.keys import CHALLENGE, GRANT, PROOF, REFUSAL, REQUEST, kind_of
from support.processes import MAX_WAIT, run_script, wait_until

import softub

# ASan must be the first library to be preloaded.
pytestmark = pytest.mark.unsanitized

HERE = Path(__file__).parent


def skip(seconds):
    ctypes.CDLL(None).skip_seconds(seconds)


class Peer(socket.socket):
    """Talks to one device by the documented formats."""

    def __init__(self, device, key):
        super().__init__(socket.AF_INET, socket.SOCK_DGRAM)
        host, port = device.address.split(":")
        self.bind(("127.0.0.1", 0))
        self.connect((host, int(port)))
        self.settimeout(MAX_WAIT)
        self._key = key

    def tell(self, kind, nonce, answer=bytes(16)):
        ends = self.getsockname(), self.getpeername()
        self.send(self._key.message(*ends, kind, nonce, answer, 7))

    def hear(self, kind):
        while kind_of(datagram := self.recv(1 << 16)) != kind:
            pass
        return datagram

    def associate(self):
        self.tell(REQUEST, nonce := secrets.token_bytes(16))
        self.tell(PROOF, nonce, self.hear(CHALLENGE)[20:36])
        return self.hear(GRANT)

    def send_empty(self, grant, sn):
        """It is genuine, and if the device opens it, malformed."""
        headers = b"\1\3" + bytes(14) + grant[36:40] + bytes(4) + sn.to_bytes(8)
        cipher = AESGCM(self._key.packet_key(grant, True, 0, 0))
        self.send(headers + cipher.encrypt(headers[-12:], b"", headers)[:12])


def idle_keys_open_nothing(key):
    with softub.open(key=key) as device, Peer(device, key) as peer:
        grant = peer.associate()

        def counts():
            return [device.counters()[name] for name in ("malformed", "auth_failures")]

        for sn, (idle, expected) in enumerate([(100, [1, 0]), (100, [2, 0]), (150, [2, 1])]):
            skip(idle)
            peer.send_empty(grant, sn)
            wait_until(lambda sn=sn: sum(counts()) > sn)
            assert counts() == expected
        assert peer.hear(REFUSAL)[3] == 5


def an_idle_association_is_made_anew(key):
    settings = {"key": key, "path": "wire", "timeout": 3600}
    with softub.open(**settings) as home, softub.open(**settings) as user:
        segment = home.alloc(8)
        remote = user.import_segment(segment.grant())
        assert user.counters()["key_exchanges"] == 1
        for count, idle in enumerate((120, 150, 1000)):
            before = user.counters()["key_exchanges"]
            skip(idle)
            assert remote.fetch_add(0, 1) == count
            assert user.counters()["key_exchanges"] > before


def a_late_grant_releases_nothing(key):
    with softub.open(key=key, path="wire", timeout=0.25) as device, Peer(device, key) as peer:
        eid = IPv6Address(int(IPv6Address(device.eid)) & ~0xFFFF | peer.getsockname()[1])
        with suppress(softub.PeerLost, softub.Timeout):
            device.ping(eid.exploded)
        nonce = peer.hear(REQUEST)[4:20]
        skip(5)
        peer.tell(GRANT, nonce, secrets.token_bytes(16))
        wait_until(lambda: device.counters()["replays"] or device.counters()["key_exchanges"])
        assert device.counters()["key_exchanges"] == 0


@pytest.fixture(scope="module")
def clock(tmp_path_factory):
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler")
    library = tmp_path_factory.mktemp("clock") / "clock.so"
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "skipping_clock.c", "-o", library], check=True)
    return library


@pytest.mark.parametrize(
    "case",
    [idle_keys_open_nothing, an_idle_association_is_made_anew, a_late_grant_releases_nothing],
)
def test_as_time_passes(clock, tmp_path, case):
    source = f"""
        import pathlib, sys
        sys.path[:0] = sys.argv[2:]
        import support.keys, test_expiry
        test_expiry.{case.__name__}(support.keys.KeyFile(pathlib.Path(sys.argv[1])))
    """
    done = run_script(
        source, tmp_path / "key", HERE, HERE.parents[1], env={"LD_PRELOAD": str(clock)}
    )
    assert done.returncode == 0, done.stderr
