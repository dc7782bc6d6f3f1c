"""With no key, softub's listeners and their clients deal only with their own user."""

import errno
import json
import os
import socket
import subprocess
import urllib.error
import urllib.request
from contextlib import suppress
from dataclasses import replace
from ipaddress import IPv6Address

import numpy as np
import pytest
from support import keepers, namespaces, obmm, pools, urma_programs
from support.confinement import ANOTHER_UID, become_another_user, forbid_sock_diag
from support.engines import Peer, cause
from support.homes import Home
from support.processes import MAX_WAIT, Process, wait_until
from support.ranks import Ranks
from support.users import User

import softub
from softub._coord import Envelope, JettyServer, _keeper, call_over_jetty, make_private_folder
from softub._core import Key, Trust, _native, _services, control
from softub._topology import Link, Settings
from softub.memory import Pool
from softub.transfer import TransferNotify, TransferOpcode

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")

REFUSAL = r"runs as another user.*softub keygen.*SOFTUB_TRUSTED=1"
TOY = Envelope("toy", version=1, max_request=2000, max_answer=2000)
# For commands and C programs.
AS_ANOTHER_USER = [
    "setpriv",
    f"--reuid={ANOTHER_UID}",
    f"--regid={ANOTHER_UID}",
    "--clear-groups",
    "--inh-caps=+dac_override",
    "--ambient-caps=+dac_override",
]


@pytest.fixture
def stranger(spawn):
    """A process of another user's."""
    process = spawn()
    process.call(become_another_user)
    return process


@pytest.fixture(params=["key", "trusted"])
def sharing(request, key):
    """The settings with which two users share."""
    return {"key": key.path} if request.param == "key" else {"trusted": True}


def hide_proc_net():
    namespaces.unshare(namespaces.MOUNT)
    subprocess.run(["mount", "-n", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "-n", "-t", "tmpfs", "tmpfs", f"/proc/{os.getpid()}/net"], check=True)


# Jetty 1, and tickets that were handed over.


class Publisher:
    def __init__(self, **settings):
        self.device = softub.open(timeout=MAX_WAIT, **settings)
        self.segment = self.device.alloc(8)
        self.ticket = self.segment.grant()
        self.device.publish("weights", self.ticket)

    def granted(self):
        return self.ticket

    def call(self, method, *arguments):
        return getattr(self.device, method)(*arguments)


@pytest.mark.parametrize("tables", ["sock_diag", "proc"])
def test_a_published_ticket_goes_to_its_own_user_only(spawn, stranger, tables):
    process = spawn()
    if tables == "proc":
        process.call(forbid_sock_diag)
    home = process.make(Publisher)
    ticket = home.granted()
    # It is trusting, so the refusal is the Home's.
    with pytest.raises(softub.AccessDenied, match="published no ticket"):
        stranger.make(Publisher, trusted=True).call("fetch", ticket.eid, "weights")
    assert home.call("counters")["access_denied"] == 1
    with pytest.raises(softub.AccessDenied, match=REFUSAL):
        stranger.make(Publisher).call("fetch", ticket.eid, "weights")
    for path in ("direct", "wire"):
        with softub.open(path=path) as own:
            assert own.fetch(ticket.eid, "weights") == ticket


def test_no_ticket_is_taken_from_another_user(stranger):
    ticket = stranger.make(Publisher, trusted=True).granted()
    with softub.open() as device, pytest.raises(softub.AccessDenied, match=REFUSAL):
        device.fetch(ticket.eid, "weights")


def test_users_who_share_fetch_each_others_tickets(stranger, sharing):
    ticket = stranger.make(Publisher, **sharing).granted()
    with softub.open(**sharing) as device:
        assert device.fetch(ticket.eid, "weights") == ticket


def test_a_fetch_takes_only_the_answer_to_its_question(monkeypatch):
    with softub.open() as device, softub.open() as other:
        home, sender = Publisher(), other.create_jetty()
        post_send = softub.Jetty.post_send

        def answer_first(asker, *_, **__):
            forged = str(other.alloc(8).grant()).encode()
            post_send(sender, other.import_jetty(asker.grant()), forged)

        monkeypatch.setattr(_services.Jetty, "post_send", answer_first)
        with home.device, pytest.raises(softub.RequestFailed, match="another device answered"):
            device.fetch(home.device.eid, "weights")


def send(ticket, text):
    with softub.open() as device:
        jetty = device.create_jetty()
        jetty.post_send(device.import_jetty(ticket), text)
        device.ping(ticket.eid)
        return jetty.wait()[0].ok


def test_a_ticket_that_was_handed_over_works_across_users(stranger):
    with softub.open() as device:
        segment, jetty, inbox = device.alloc(8), device.create_jetty(), bytearray(5)
        user = stranger.make(User, segment.grant())
        user.write(b"a prompt")
        assert bytes(segment.buffer) == user.read(8) == b"a prompt"
        jetty.post_recv(inbox)
        assert stranger.call(send, jetty.grant(), b"hello")
        assert (jetty.wait()[0].ok, inbox) == (True, b"hello")


class Successor:
    """Has the port of a device that has ended, and the name of its direct link."""

    def __init__(self, port, link):
        self.wire = socket.socket(type=socket.SOCK_DGRAM)
        self.wire.bind(("127.0.0.1", port))
        self.link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.link.bind(f"\0{link}")
        self.link.listen()

    def has_heard(self):
        try:
            return bool(self.wire.recv(1, socket.MSG_DONTWAIT))
        except BlockingIOError:
            return False


@pytest.mark.parametrize("path", ["auto", "wire"])
def test_nothing_is_sent_to_another_user_who_took_a_dead_homes_place(spawn, stranger, path):
    home = spawn().make(Home, 8)
    ticket = home.grant()
    eid = IPv6Address(ticket.eid).packed
    (link,) = (name for name in control.listeners("softub") if name.endswith(eid.hex()))
    home.process.kill()
    successor = stranger.make(Successor, int.from_bytes(eid[-2:]), link)
    with softub.open(path=path, timeout=2) as device, pytest.raises(softub.PeerLost):
        device.import_segment(ticket).write(b"a prompt")
    assert not successor.has_heard()


def call_toy(ticket):
    with softub.open() as device:
        request = {"op": "do", "fields": {}}
        return call_over_jetty(device, lambda: ticket, TOY, "the callee", request, MAX_WAIT)


def test_a_call_over_a_jetty_is_not_obeyed_for_its_token_alone(stranger):
    calls = []
    with softub.open() as device:
        server = JettyServer(device, TOY, {"do": lambda: calls.append(1)})
        with pytest.raises(softub.AccessDenied, match=REFUSAL):
            stranger.call(call_toy, server.ticket)
        assert not calls
        call_toy(server.ticket)
        assert calls == [1]
        server.close()


# What a URMA program offers with no token.


def use_tokenless(words, path):
    """Whether a write, a read, an atomic and a message each succeed."""
    eid, (jetty_id, token_id, address) = words[0], map(int, words[1:])
    inbox = softub.Ticket(kind="jetty", eid=eid, id=jetty_id, token_value=0)
    memory = replace(inbox, kind="segment", id=token_id, address=address, size=64, access="rwa")
    with softub.open(path=path) as device:
        jetty, remote = device.create_jetty(), device.import_segment(memory)
        jetty.post_write(remote, b"written\0")
        jetty.post_read(remote, bytearray(8))
        jetty.post_atomic(remote, "add", 32, 1)
        jetty.post_send(device.import_jetty(inbox), b"sent")
        return [done.ok for done in jetty.wait(4, timeout=MAX_WAIT)]


@pytest.fixture(scope="module")
def tokenless(tmp_path_factory):
    source = urma_programs.PROGRAMS / "tokenless.c"
    return urma_programs.build(tmp_path_factory.mktemp("urma") / "tokenless", [source])


@pytest.mark.parametrize(
    ("own_user", "trusted", "admitted"), [(False, 0, False), (False, 1, True), (True, 0, True)]
)
def test_what_has_no_token_is_for_its_own_user(tokenless, spawn, own_user, trusted, admitted):
    peer = spawn()
    if not own_user:
        peer.call(become_another_user)
    variables = urma_programs.environment("auto") | {"SOFTUB_TRUSTED": str(trusted)}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([tokenless], env=variables, text=True, **pipes) as program:
        words = program.stdout.readline().split()
        assert peer.call(use_tokenless, words, "wire") == [admitted] * 4
        reached, said = program.communicate("\n", MAX_WAIT)
    assert reached == ("written,sent\n" if admitted else "untouched,\n")
    assert said.count("another user has that port") == (0 if admitted else 1)


# TCP.


def say(name, line):
    """What a client that checks nothing is answered."""
    host, port = name.split(":")
    with socket.create_connection((host, int(port)), MAX_WAIT) as connection:
        connection.sendall(line)
        return json.loads(connection.makefile().readline())


@pytest.mark.parametrize("tables", ["sock_diag", "proc"])
def test_an_engine_answers_its_own_user_only(spawn, stranger, tables):
    process, own = spawn(), spawn()
    if tables == "proc":
        process.call(forbid_sock_diag)
        own.call(forbid_sock_diag)
    engine = process.make(Peer)
    name, _ = where = engine.where()
    before = engine.bytes()
    request = b'{"softub_transfer":2,"op":"find","at":[%d]}\n' % where[1]
    assert len(say(name, request)["ranges"]) == 1
    answer = stranger.call(say, name, request)
    assert answer.keys() == {"softub_transfer", "error", "bases", "message"}
    assert "another user" in answer["message"]
    assert stranger.make(Peer, trusted=True).write(where) == -1
    assert (engine.bytes(), engine.call("get_notifies")) == (before, [])

    writer = own.make(Peer)
    assert writer.write(where) == 0
    assert engine.bytes() == writer.bytes()


def connect_and_close(address):
    socket.create_connection(address).close()


def test_a_socket_that_has_closed_is_not_taken_for_roots(stranger):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        stranger.call(connect_and_close, listener.getsockname())
        with listener.accept()[0] as accepted:
            assert _native.owner_of_tcp_peer(accepted.fileno(), True) is _native.Owner.NOBODY


@pytest.mark.parametrize("accepting", [True, False])
def test_an_engine_sends_nothing_to_another_users(stranger, caplog, accepting):
    theirs = stranger.make(Peer, trusted=True)
    where, before = theirs.where(), theirs.bytes()
    if not accepting:
        stranger.stop()
    with Peer() as ours:
        assert ours.write(where) == -1
    assert "runs as another user" in cause(caplog)
    stranger.resume()
    assert theirs.bytes() == before


def test_engines_of_users_who_share_transfer_and_notify(stranger, sharing):
    theirs = stranger.make(Peer, **sharing)
    name, base = theirs.where()
    with Peer(**sharing) as ours:
        note = TransferNotify("done", "all of it")
        write = TransferOpcode.Write
        assert ours.engine.transfer_sync(name, ours.base, base, ours.size, write, note) == 0
        assert theirs.bytes() == ours.bytes()
    assert [each.msg for each in theirs.call("get_notifies")] == ["all of it"]


def check_own_connection():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as connection,
    ):
        Trust(Key(), trusted=False).check_peer(connection, "the callee", accepted=False)


def test_where_the_kernel_names_no_owner_only_a_key_or_the_direct_path_will_do(spawn, key):
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    blind = spawn()
    blind.call(hide_proc_net)
    blind.call(forbid_sock_diag)
    advice = r"does not say which user.*softub keygen"
    with pytest.raises(softub.AccessDenied, match=advice):
        blind.call(check_own_connection)
    with Peer(trusted=True) as ours:
        assert ours.write(blind.make(Peer).where()) == -1
    with Peer(key=key.path) as ours:
        assert ours.write(blind.make(Peer, key=key.path).where()) == 0

    ticket = blind.make(Publisher).granted()
    with pytest.raises(softub.AccessDenied, match=advice):
        blind.make(Publisher, path="wire").call("fetch", ticket.eid, "weights")
    assert blind.make(Publisher).call("fetch", ticket.eid, "weights") == ticket


def test_softub_perf_keeps_waiting_for_its_own_user(cli):
    server = cli.start("perf", "--listen", "-P", 0)
    port = server.stderr.readline().rpartition(":")[2].strip()
    client = "perf", "read_lat", "-n", 5, "-S", "127.0.0.1", "-P", port
    assert "the server at" in cli.failure(*client, inside=AS_ANOTHER_USER)
    assert "the client at" in cli.failure(*client, "--trusted", inside=AS_ANOTHER_USER)
    assert "Checked" in cli.output(*client)
    assert server.wait() == 0


def scrape(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            return page.status, ""
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_metrics_go_to_another_user_only_if_trusted(cli, stranger, host):
    if host == "::1" and not os.path.exists("/proc/net/if_inet6"):
        pytest.skip("needs IPv6")

    def serve(*options):
        words = "metrics", "--host", host, "--port", 0, "--pid", os.getpid(), "--json", *options
        return json.loads(cli.start(*words).stdout.readline())["url"]

    with softub.open():
        url = serve()
        status, text = stranger.call(scrape, url)
        assert (status, "--trusted" in text) == (403, True)
        assert scrape(url)[0] == 200
        assert stranger.call(scrape, serve("--trusted"))[0] == 200


# What is built on those.


def test_another_user_with_the_pools_directory_gets_no_region(pool_apart, stranger):
    with softub.open() as device, Pool(device) as pool:
        pool.lend("8MiB", "ours")
        with pool.alloc("1MiB", "prompts") as region:
            region.write(b"a prompt")
            store = os.environ["SOFTUB_POOL_STORE"]
            with pytest.raises(softub.AccessDenied, match=REFUSAL):
                stranger.make(pools.Borrower, store=store).open("prompts")
            # The refusal was not taken for the lender's death.
            assert pools.listing(pool, "prompts")["state"] == "ready"
            lender = pools.lenders(pool)["ours"]
            assert lender["state"] == "lending"
            assert region.read(8) == b"a prompt"

        (record,) = pool._state().lenders.values()
        with pytest.raises(softub.AccessDenied):
            stranger.make(Publisher, trusted=True).call(
                "fetch", record.peer.eid, f"softub-pool/{record.peer.id}"
            )
        assert device.fetch(record.peer.eid, f"softub-pool/{record.peer.id}").kind == "jetty"


def test_users_who_share_use_one_pool(pool_apart, stranger, sharing):
    with softub.open(**sharing) as device, Pool(device) as pool:
        pool.lend("8MiB")
        with pool.alloc("1MiB", "prompts") as region:
            region.write(b"a prompt")
            theirs = stranger.make(pools.Borrower, sharing, store=os.environ["SOFTUB_POOL_STORE"])
            theirs.open("prompts")
            assert theirs.read(8) == b"a prompt"


def total(group):
    values = np.full(4, group.rank + 1)
    group.all_reduce(values)
    return values.tolist()


def test_a_rendezvous_store_holds_no_ticket_and_leads_to_none(spawn, stranger, tmp_path):
    ranks = Ranks([spawn(), spawn()], tmp_path).join()
    asker = stranger.make(Publisher, trusted=True)
    entries = [path.read_text() for path in tmp_path.glob("softub-collectives-*")]
    assert len(entries) == 2
    for entry in entries:
        assert "softub-1-" not in entry
        eid, identity = json.loads(entry)["eid"], json.loads(entry)["identities"][0]
        label = f"softub-collectives/{identity:x}/0"
        with pytest.raises(softub.AccessDenied):
            asker.call("fetch", eid, label)
        with softub.open() as own:
            assert own.fetch(eid, label).kind == "segment"
    assert ranks.run(total) == [[3] * 4] * 2


def test_ranks_of_two_users_must_choose_to_share(spawn, stranger, tmp_path, sharing):
    ranks = Ranks([spawn(), stranger], tmp_path)
    assert ranks.join(sharing).run(total) == [[3] * 4] * 2
    with pytest.raises(softub.AccessDenied, match=REFUSAL):
        ranks.join()


def test_another_user_cannot_import_an_obmm_export(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    puppet = obmm.build(obmm.PROGRAMS / "puppet.c", tmp_path)
    with keepers.private_keepers():
        theirs = obmm.environment(obmm_host="b", log_dir=tmp_path / "logs")
        with (
            obmm.Puppet([puppet], obmm.environment(obmm_host="a"), tmp_path / "a") as exporter,
            obmm.Puppet([*AS_ANOTHER_USER, puppet], theirs, tmp_path / "b") as importer,
        ):
            _, descriptor = exporter.export()
            with pytest.raises(OSError, match=REFUSAL) as refusal:
                importer.import_(*descriptor)
            assert refusal.value.errno == errno.ENODEV


class TrunkEnd:
    def __init__(self, own, far, trusted):
        self.network = _native.Network(Settings(), live=True)
        self.network.add_node(1, 1)
        self.network.open_trunks(0x7F000001 << 16 | own, 1, None, trusted)
        self.network.add_trunk(0, 0, 0, Link(0, 0, 0, 0), 0x7F000001 << 16 | far)

    def is_up(self):
        return self.network.port(0, 0)["up"]

    def close(self):
        self.network.close()


def test_a_trunk_comes_up_to_another_users_part_only_if_trusted(stranger, capfd):
    with socket.socket(type=socket.SOCK_DGRAM) as a, socket.socket(type=socket.SOCK_DGRAM) as b:
        for each in (a, b):
            each.bind(("127.0.0.1", 0))
        near, far = a.getsockname()[1], b.getsockname()[1]
    theirs = stranger.make(TrunkEnd, far, near, trusted=True)
    ours = TrunkEnd(near, far, trusted=True)
    wait_until(lambda: ours.is_up() and theirs.is_up())
    ours.close()

    ours = TrunkEnd(near, far, trusted=False)
    wait_until(lambda: not theirs.is_up())
    assert not ours.is_up()
    ours.close()
    assert f"refused the trunks to port {far}, since another user" in capfd.readouterr().err


# Unix sockets and folders, whose names anyone can reach or take first.


def ask_unix(address, request):
    """The first packet that comes back, or nothing if the other end hangs up."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(address)
        with suppress(ConnectionError):
            connection.send(request)
            return connection.recv(1 << 17)
    return b""


def test_a_keeper_and_a_control_socket_answer_their_own_user_only(pool_apart, stranger):
    with softub.open(trusted=True) as device, Pool(device) as pool:
        pool.lend("1MiB")
        (keeper,) = map(_keeper.address_of, keepers.names())
        (device_socket,) = control.sockets_of(pools.lenders(pool).popitem()[1]["pid"])
        for address, request in ((keeper, b"{}"), (f"\0{device_socket}", b"status 1")):
            assert stranger.call(ask_unix, address, request) == b""
            assert ask_unix(address, request).startswith(b"{")


def test_a_keeper_of_another_users_under_this_ones_name_is_not_used():
    with keepers.private_keepers(), Process() as stranger:
        stranger.call(become_another_user)
        stranger.make(Successor, 0, _keeper.address_of("shelf")[1:])
        with pytest.raises(softub.InvalidSetting, match=r"another user's.*SOFTUB_KEEPER"):
            _keeper.find("shelf")


def test_a_folder_that_another_user_made_first_is_not_private(stranger, tmp_path):
    stranger.call(os.mkdir, tmp_path / "theirs", 0o700)
    assert make_private_folder(tmp_path / "ours")
    stranger.call(os.symlink, tmp_path / "ours", tmp_path / "link")
    assert not make_private_folder(tmp_path / "theirs")
    assert not make_private_folder(tmp_path / "link")
