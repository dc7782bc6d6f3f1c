"""Finding peers by name, in a file, a real etcd, a real Redis and an HTTP server."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.engines import Peer, cause
from support.etcd import free_ports
from support.http_metadata import HttpServer
from support.processes import wait_until
from support.stores import Certificates, redis_server, started

import softub
from softub.transfer import TransferEngine, _directory

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["sqlite", "http", "etcd", "redis"])
def server(request, tmp_path_factory):
    with started(request.param, tmp_path_factory.mktemp("server")) as url:
        yield url


def test_engines_find_each_other_by_name_until_one_closes(server, peer, spawn, caplog):
    ours = peer(host="127.0.0.1:1", server=server)
    theirs = spawn().make(Peer, host="localhost:décode/0", server=server)
    where = theirs.where()

    assert ours.write(where) == 0
    assert theirs.bytes() == ours.bytes()

    theirs.call("close")
    assert ours.write(where) == -1
    assert "lists no engine by that name" in cause(caplog)


def test_a_name_is_kept_from_others_while_its_engine_lives(server, peer, spawn, path, caplog):
    ours = peer(host="127.0.0.1:2", server=server, path=path, timeout=1)
    options = {"host": "127.0.0.1:3", "server": server, "path": path}
    first = spawn().make(Peer, **options)
    assert ours.write(first.where()) == 0

    assert TransferEngine().initialize("127.0.0.1:3", server, "tcp", "") == -1
    assert "a running engine is called" in cause(caplog)

    first.process.kill()
    second = peer(**options)
    assert ours.write(second.where()) == 0
    assert second.bytes() == ours.bytes()


def test_clusters_do_not_see_each_other(server, peer, monkeypatch):
    monkeypatch.setenv("MC_METADATA_CLUSTER_ID", "one")
    ours, theirs = (peer(host=f"127.0.0.1:{n}", server=server) for n in (4, 5))
    monkeypatch.setenv("MC_METADATA_CLUSTER_ID", "two")
    stranger = peer(host="127.0.0.1:4", server=server)

    assert ours.write(theirs.where()) == 0
    assert stranger.write(theirs.where()) == -1


def test_the_kind_of_server_can_be_given_apart(server, peer):
    kind, _, address = server.rpartition("://")
    theirs = peer(host="127.0.0.1:6", server=server)
    with TransferEngine() as engine:
        assert engine.initialize_ext("127.0.0.1:7", address, "tcp", "", kind) == 0
        assert engine.get_first_buffer_address(theirs.name) == theirs.base


@pytest.mark.parametrize("kind", ["http", "etcd", "redis"])
def test_known_peers_outlast_the_server(kind, peer, tmp_path, caplog):
    with started(kind, tmp_path) as url:
        ours, known, unknown = (peer(host=f"127.0.0.1:{n}", server=url) for n in range(3))
        assert ours.write(known.where()) == 0

    more = known.base + known.size
    assert known.engine.register_memory(more, 64) == 0
    assert ours.write((known.name, more), 64) == 0
    assert known.bytes(known.size, 64) == ours.bytes(0, 64)

    assert ours.engine.send_probe(unknown.name) == -200
    assert f"cannot use {url}" in cause(caplog)
    assert TransferEngine().initialize("127.0.0.1:9", url, "tcp", "") == -1
    assert f"cannot use {url}" in cause(caplog)


def test_another_member_of_etcd_is_tried(peer, tmp_path):
    with started("etcd", tmp_path) as url, socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        both = url.replace("//", f"//127.0.0.1:{down.getsockname()[1]},")
        ours, theirs = peer(host="127.0.0.1:1", server=both), peer(host="127.0.0.1:2", server=url)
        assert ours.write(theirs.where()) == 0


def test_redis_takes_its_password_from_mooncakes_variable(peer, tmp_path, monkeypatch, caplog):
    with redis_server(tmp_path, "--requirepass", "sesame") as url:
        monkeypatch.setenv("MC_REDIS_PASSWORD", "barley")
        assert TransferEngine().initialize("127.0.0.1", url, "tcp", "") == -1
        message = cause(caplog)
        assert "password" in message
        assert "barley" not in message

        monkeypatch.setenv("MC_REDIS_PASSWORD", "sesame")
        ours, theirs = (peer(host=f"127.0.0.1:{n}", server=url) for n in (1, 2))
        assert ours.write(theirs.where()) == 0


def test_of_engines_that_race_for_a_name_one_gets_it(server):
    engines = [TransferEngine() for _ in range(6)]
    with ThreadPoolExecutor(len(engines)) as pool:
        codes = list(pool.map(lambda e: e.initialize("127.0.0.1:8", server, "tcp", ""), engines))
    for engine in engines:
        engine.close()
    assert sorted(codes) == [-1] * 5 + [0]


@pytest.mark.parametrize("kind", ["http", "redis"])
def test_an_engine_lists_itself_again_when_its_server_restarts(kind, peer, tmp_path, monkeypatch):
    def start():
        return HttpServer(port) if kind == "http" else redis_server(tmp_path, port=port)

    monkeypatch.setattr(_directory, "_CHECK_INTERVAL", 0.02)
    (port,) = free_ports(1)
    url = f"{kind}://127.0.0.1:{port}" + "/metadata" * (kind == "http")
    with start():
        theirs = peer(host="127.0.0.1:1", server=url)
    with start():
        ours = peer(host="127.0.0.1:2", server=url)
        wait_until(lambda: ours.write(theirs.where()) == 0)
        assert theirs.bytes() == ours.bytes()


def test_an_engine_takes_its_name_back_only_once_its_rival_has_died(
    peer, spawn, monkeypatch, caplog
):
    monkeypatch.setattr(_directory, "_CHECK_INTERVAL", 0.02)
    with HttpServer() as server, HttpServer() as other:
        first = peer(host="127.0.0.1:1", server=server.url)
        rival = spawn().make(Peer, host="127.0.0.1:1", server=other.url)
        server.values.update(other.values)
        wait_until(lambda: "another engine has taken the name" in caplog.text)
        assert server.values == other.values

        rival.process.kill()

        ours = peer(host="127.0.0.1:2", server=server.url)
        wait_until(lambda: ours.write(first.where()) == 0)
        for each in ours, first:
            each.engine.close()
        assert server.values == {}


def test_an_http_server_may_have_tls_and_a_password(peer, tmp_path, caplog):
    files = Certificates(tmp_path)
    with HttpServer(certificates=files, login="softub:sesame") as server:
        url = server.url.replace("//", "//softub:sesame@") + files.query
        ours, theirs = (peer(host=f"127.0.0.1:{n}", server=url) for n in (1, 2))
        assert ours.write(theirs.where()) == 0

        for wrong, why in [
            (url.replace("sesame", "barley"), "give a user and its password"),
            (url.replace("/metadata", "/other"), "check the URL's path"),
            (url.partition("?")[0], "certificate verify failed"),
            (url + "x", "check the files"),
        ]:
            assert TransferEngine().initialize("127.0.0.1:3", wrong, "tcp", "") == -1
            message = cause(caplog)
            assert why in message
            assert "sesame" not in message
            assert "barley" not in message


def test_only_an_engine_takes_an_http_metadata_server():
    with pytest.raises(softub.InvalidSetting, match="only an engine's HTTP metadata server"):
        softub.memory.Pool(store="http://127.0.0.1:1/metadata")
