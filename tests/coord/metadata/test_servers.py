"""Servers that fail, refuse and lose requests."""

import select
import shutil
import socket
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from urllib.parse import urlsplit

import pytest
from support.etcd import Etcd, call, encoded, free_ports, three_members
from support.processes import MAX_WAIT
from support.stores import PASSWORD, Certificates, redis_server, started

from softub._coord import StoreError, Url
from softub._coord._metadata import _etcd

pytestmark = pytest.mark.slow


def opened(text):
    return closing(Url.parse(text).open("/softub/test/"))


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as server:
        yield server


@contextmanager
def proxy(url, intercept):
    """The first request that has "intercept-me" goes to `intercept`, and its connection closes.

    `intercept` gets a function that passes it on, and waits for the answer.
    """
    armed = [True]

    def relay(client):
        server = socket.create_connection(("127.0.0.1", urlsplit(url).port), MAX_WAIT)
        stack.callback(server.close)
        with client, suppress(OSError, ValueError):
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 20)):
                    return
                # The second is the same in base64.
                if (b"intercept-me" in data or b"aW50ZXJjZXB0LW1l" in data) and armed:
                    armed.clear()
                    intercept(lambda data=data: (server.sendall(data), server.recv(1 << 20)))
                    return
                (server if source is client else client).sendall(data)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=relay, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        threading.Thread(target=accept, daemon=True).start()
        yield f"{urlsplit(url).scheme}://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)
    assert not armed


@pytest.mark.parametrize("kind", ["etcd", "redis"])
class TestUnknownOutcomes:
    def test_a_transaction_whose_answer_is_lost_is_known_to_have_applied(self, kind, tmp_path):
        def apply_and_overwrite(send):
            send()
            assert other.transact({"a": "intercept-me"}, {"a": "theirs"})

        with (
            started(kind, tmp_path) as url,
            opened(url) as other,
            proxy(url, apply_and_overwrite) as lossy,
            opened(lossy) as keys,
        ):
            assert keys.transact({"a": None}, {"a": "intercept-me"})
            assert keys.get("a") == "theirs"

    @pytest.mark.parametrize("expected", [None, "later"], ids=["applied", "refused"])
    def test_a_first_try_that_arrives_late_does_nothing(self, kind, expected, tmp_path):
        held = []
        with started(kind, tmp_path) as url, proxy(url, held.append) as slow, opened(slow) as keys:
            assert keys.transact({"a": expected}, {"a": "intercept-me"}) == (expected is None)
            assert keys.transact({}, {"a": expected})
            held[0]()
            assert keys.get("a") == expected


@pytest.mark.parametrize("kind", ["etcd", "redis"])
def test_an_absent_server_is_named(kind):
    where = f"127.0.0.1:{free_ports(1)[0]}"
    complaint = f"(?i)use {kind}://{where}.*connection refused.*; check that {kind}"
    with opened(f"{kind}://me:sesame@{where}") as keys, pytest.raises(StoreError, match=complaint):
        keys.get("a")


def test_a_server_that_is_not_etcd_is_an_error(tmp_path):
    with (
        redis_server(tmp_path) as url,
        opened(url.replace("redis", "http")) as keys,
        pytest.raises(StoreError, match="check that etcd"),
    ):
        keys.get("a")


@pytest.mark.parametrize("size", [1_700_000, 3_000_000])
def test_too_large_a_change_is_refused_whole(etcd, size):
    with opened(etcd.url) as keys:
        with pytest.raises(StoreError, match="--max-request-bytes"):
            keys.transact({}, {"a": "1", "b": "x" * size})
        assert keys.list() == {}


def test_a_change_of_tiny_keys_fits_the_limit_on_operations(etcd):
    """Four levels of nesting, which is as many as the limit on bytes leaves room for."""
    with closing(Url.parse(etcd.url).open("t/")) as keys:
        assert keys.transact({}, dict.fromkeys(map(str, range(33_000))) | {"last": "1"})
        assert keys.list() == {"last": "1"}


def test_a_client_outlives_the_lease_of_its_receipts(etcd):
    with closing(Url.parse(etcd.url).open("receipts/")) as keys:
        assert keys.transact({}, {"a": "1"})
        for lease in call(etcd.url, "lease/leases")["leases"]:
            call(etcd.url, "lease/revoke", **lease)
        with pytest.raises(StoreError, match="lease not found"):
            keys.transact({}, {"a": "2"})
        assert keys.transact({"a": "1"}, {"a": "3"})


@pytest.mark.parametrize("failure", [Etcd.kill, Etcd.stop])
def test_updates_apply_once_each_through_an_election(tmp_path, failure):
    with three_members(tmp_path) as members, opened(",".join(m.url for m in members)) as keys:
        lease = keys.lease(30)
        assert keys.transact({}, {"n": "0"}, lease)
        failing = threading.Timer(0.1, failure, members[:1])
        failing.start()
        count = after = 0
        while after < 20:
            assert keys.transact({"n": str(count)}, {"n": str(count + 1)}, lease)
            count, after = count + 1, after + (not failing.is_alive())
        assert any(member.leads() for member in members[1:])
        assert keys.renew(lease)
        assert keys.get("n") == str(count)

        # With no quorum it gives up.
        members[1].kill()
        with pytest.raises(StoreError, match="no leader"):
            keys.get("n")


def test_an_expired_token_is_replaced(tmp_path):
    files = Certificates(tmp_path)
    tokens = f"--auth-token=jwt,priv-key={files.key},sign-method=ES256,ttl=2s"
    with Etcd(tmp_path, options=[tokens]) as etcd, opened(f"me:sesame@{etcd.url[7:]}") as keys:
        assert keys.transact({}, {"a": "1"})
        etcd.require_login("me", "sesame")
        assert keys.get("a") == "1"
        first = keys._client._token
        time.sleep(3.1)
        assert keys.transact({"a": "1"}, {"a": "2"})
        assert keys._client._token != first


@pytest.mark.parametrize("kind", ["secure-etcd", "secure-redis"])
def test_a_wrong_password_or_certificate_is_explained(kind, tmp_path):
    stranger = Certificates(tmp_path / "stranger")
    with started(kind, tmp_path) as url:
        scheme, server = url.partition("//")[0], url.rpartition("@")[2]
        for text, complaint in [
            (url.replace("sesame", "sesame2"), "password"),
            (f"{scheme}//{server}", "password"),
            (url.partition("?")[0], "certificate verify failed"),
            (url.replace(str(tmp_path / "ca.pem"), str(stranger.ca)), "certificate verify failed"),
            (url.replace("127.0.0.1", "localhost"), "(?i)hostname mismatch"),
            (url.partition("&")[0], "cert"),
            (url.replace("ca.pem", "absent.pem"), "No such file"),
        ]:
            with opened(text) as keys, pytest.raises(StoreError, match=complaint) as caught:
                keys.get("a")
            assert "sesame" not in str(caught.value)
        with opened(f"{scheme}//softub:{PASSWORD}@{server}") as keys:
            assert keys.get("a") is None


def test_a_full_redis_is_read_and_not_written(tmp_path):
    with redis_server(tmp_path) as url, opened(url) as keys:
        assert keys.transact({}, {"a": "1"})
        keys._client.config_set("maxmemory", 1)
        with pytest.raises(StoreError, match="maxmemory"):
            keys.transact({}, {"a": None, "b": "2"})
        assert (keys.get("a"), keys.list()) == ("1", {"a": "1"})


@pytest.mark.parametrize("other", [None, "/registry/pod", "mooncake/x", "zone"])
def test_history_is_compacted_unless_others_use_the_etcd(tmp_path, monkeypatch, other):
    monkeypatch.setattr(_etcd, "_HISTORY", 10)
    with Etcd(tmp_path) as etcd, opened(etcd.url) as keys:
        call(etcd.url, "kv/put", key=encoded(other or "softub-transfer/name"), value="")
        keys.transact({}, {"revision": "start"})
        start = keys.changes(None, "#n/")
        for n in range(30):
            keys.transact({}, {"revision": str(n)})
        # It is whole if a watch cannot go back that far.
        assert keys.changes(start, "#n/")[:3] == ("29", {"revision": "29"}, other is None)


def test_a_long_listing_comes_in_pages(etcd, monkeypatch):
    monkeypatch.setattr(_etcd, "_PAGE", 3)
    values = {f"page/{n}": str(n) for n in range(10)}
    with opened(etcd.url) as keys:
        keys.transact({}, values)
        assert keys.list("page/") == {str(n): str(n) for n in range(10)}


def test_a_watch_goes_on_after_a_restart_but_not_in_another_etcd(tmp_path):
    with (
        Etcd(tmp_path) as etcd,
        closing(Url.parse(etcd.url).open("/softub/test/", resident=True)) as keys,
    ):
        seen = None
        for n in "012":
            keys.transact({}, {"revision": n, n: ""})
            seen = keys.changes(seen, "#n/")
        etcd.kill()
        etcd.start()
        keys.transact({}, {"revision": "3", "3": ""})
        seen = keys.changes(seen, "#n/")
        assert seen[:3] == ("3", {"revision": "3", "3": ""}, False)
        etcd.kill()
        shutil.rmtree(tmp_path / "etcd")
        etcd.start()
        with opened(etcd.url) as other:
            for n in "abcdefgh":
                other.transact({}, {"revision": n})
        assert keys.changes(seen, "#n/")[:3] == ("h", {"revision": "h"}, True)
