"""`softub doctor` names each fault that is really planted, and none where there is none."""

import json
import os
import secrets
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support.etcd import Etcd
from support.keys import KeyFile
from support.managed import CLOS
from support.processes import MAX_WAIT, wait_until
from support.watched import only

import softub
import softub.fabric
from softub._core._control import is_stopped
from softub.fabric._live._start import bring_down

IMPATIENT = {"timeout": 0.3}
SLOW_LINK = """
nodes = [
  { name = "a", kind = "host" }, { name = "b", kind = "host" }, { name = "sink", kind = "host" },
  { name = "near", kind = "switch" }, { name = "far", kind = "switch" },
]
links = [
  { a = "a", b = "near" }, { a = "b", b = "near" }, { a = "near", b = "far" },
  { a = "far", b = "sink", rate = "20Mbps" },
]
"""


def examine(cli, *options, machine=False, interval=0.1, **how):
    words = ["--machine" if machine else "--no-machine", "--interval", interval, *options]
    doctor = cli.start("doctor", "--json", *words, **how)
    out, errors = doctor.communicate(timeout=MAX_WAIT)
    assert out, errors
    findings = json.loads(out)["findings"]
    faults = [each for each in findings if each["level"] == "fault"]
    assert doctor.returncode == (1 if faults else 0), errors
    assert all(each["cause"] and each["next_step"] for each in faults)
    return findings


def faults(cli, *options, **how):
    return [each for each in examine(cli, *options, **how) if each["level"] == "fault"]


def the_fault(cli, kind, *options, **how):
    (fault,) = faults(cli, *options, **how)
    assert fault["kind"] == kind, fault
    return f"{fault['subject']}: {fault['cause']} {fault['next_step']}"


@pytest.fixture(scope="module")
def fabric():
    with softub.fabric.start(CLOS) as fabric:
        yield fabric


def test_it_tries_the_machine(cli, program):
    # Settings that would spoil a trial do not reach it.
    cli.env |= {"SOFTUB_FAULTS": "loss=1", "SOFTUB_INJECT": "status=loc_len"}
    found = {each["subject"]: each for each in examine(cli, *only(program()), machine=True)}
    assert all(each["level"] != "fault" for each in found.values())
    assert {found[name]["level"] for name in ("direct path", "wire path")} == {"ok"}
    sealing = found["aes-256-gcm"]
    assert sealing["cause"].startswith("a sealed write arrived intact, by ")
    is_slow = "OpenSSL 3.0." in sealing["cause"] and os.uname().machine == "x86_64"
    assert sealing["level"] == ("note" if is_slow else "ok")
    assert {"segmentation offload", "socket buffers", "sm4-gcm"} < found.keys()


@pytest.mark.slow
def test_it_sees_what_a_container_forbids(cli, program):
    idle = program()
    allowed = {each["subject"]: each["level"] for each in examine(cli, *only(idle), machine=True)}
    if {allowed["process_vm_writev"], allowed["userfaultfd"]} != {"ok"}:
        pytest.skip("this machine forbids them already")
    cli.sabotage(
        f"import sys; sys.path.append({os.path.dirname(os.path.dirname(__file__))!r})\n"
        "from support.confinement import forbid\n"
        "forbid('process_vm_readv', 'process_vm_writev', 'userfaultfd')"
    )
    found = {each["subject"]: each for each in examine(cli, *only(idle), machine=True)}
    assert found["direct path"]["level"] == "ok"
    assert found["process_vm_writev"]["level"] == found["userfaultfd"]["level"] == "note"
    assert "seccomp" in found["userfaultfd"]["next_step"]


@pytest.mark.slow
def test_healthy_fabrics_at_full_speed_have_no_fault(cli, program, fabric):
    flat_home, flat_user = program(), program(path="wire")
    home, user = (program(fabric=fabric.name, node=node) for node in ("host3", "host0"))
    flat_user.stream(flat_home.grant())
    user.stream(home.grant())
    findings = examine(cli, *only(flat_home, flat_user, home, user), interval=0.5)
    assert [each for each in findings if each["level"] == "fault"] == []
    assert any("tables of 8 nodes agree" in each["cause"] for each in findings)
    assert user.counters()["bytes_sent"] > 1 << 20


@pytest.mark.slow
def test_devices_that_come_and_go_are_no_fault(cli, program, fabric):
    device, done = program(fabric=fabric.name, node="host0"), threading.Event()

    def come_and_go():
        while not done.is_set():
            fabric.open("host1", name="restless").close()

    with ThreadPoolExecutor() as pool:
        churn = pool.submit(come_and_go)
        try:
            assert [faults(cli, *only(device)) for _ in range(4)] == [[]] * 4
        finally:
            done.set()
    churn.result()


@pytest.mark.parametrize("managed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_dead_peer(cli, program, fabric, managed):
    place = {"fabric": fabric.name, "node": "host1"} if managed else {}
    user, dead, alive = (program(**place) for _ in range(3))
    ticket = dead.grant()
    assert user.write(ticket) is user.write(alive.grant()) is None
    assert faults(cli, *only(user, dead)) == []
    dead.process.kill()
    assert isinstance(user.write(ticket), softub.PeerLost)
    words = the_fault(cli, "dead_peer", *only(user))
    assert f"process {user.process.pid}" in words
    assert "still reaches 1 other" in words


@pytest.mark.slow
def test_a_stopped_peer_while_it_is_awaited_and_once_it_is_back(cli, program, fabric):
    home = program(fabric=fabric.name, node="host2")
    user = program(fabric=fabric.name, node="host0", timeout=MAX_WAIT)
    ticket = home.grant()
    home.process.stop()
    user.start("write", ticket)
    wait_until(lambda: len(faults(cli, *only(user, home))) == 2)
    for fault in faults(cli, *only(user, home)):
        assert fault["kind"] == "dead_peer"
        assert f"kill -CONT {home.process.pid}" in fault["next_step"]
    home.process.resume()
    assert user.process.result() is None
    assert faults(cli, *only(user, home)) == []


@pytest.mark.slow
def test_an_address_that_another_device_has_taken(cli, program):
    user, first = program(path="wire"), program()
    ticket = first.grant()
    first.process.kill()
    port = int(ticket.eid[-4:], 16)
    program(address=f"127.0.0.1:{port}")
    assert isinstance(user.write(ticket), softub.PeerLost)
    assert f"127.0.0.1:{port}: Another device" in the_fault(cli, "wrong_address", *only(user))


@pytest.mark.slow
def test_wrong_addresses_between_hosts(cli, program, hosts):
    here, there = hosts
    open_here = program(here, address=here.address, trusted=True, **IMPATIENT)
    open_there = program(there, address=there.address, trusted=True)
    shut_there = program(there)
    assert open_here.write(open_there.grant()) is None
    assert isinstance(open_here.write(shut_there.grant()), softub.PeerLost)
    inside = {"inside": here.prefix}
    assert "names loopback" in the_fault(cli, "wrong_address", *only(open_here), **inside)

    idle = only(program(here))
    from_loopback = [*idle, "--peer", open_there.eid()]
    assert "listens on loopback" in the_fault(cli, "wrong_address", *from_loopback, **inside)
    own = ["--address", there.address, "--trusted"]
    assert there.address in the_fault(cli, "wrong_address", *idle, *own, machine=True, **inside)
    ping = [*from_loopback, "--address", here.address, "--trusted"]
    assert faults(cli, *ping, **inside) == []
    there.filter("drop")
    assert "UDP port" in the_fault(cli, "dead_peer", *ping, **inside)
    here.run("ip route del 192.0.2.0/24")
    assert "no route" in the_fault(cli, "wrong_address", *ping, **inside)


def test_a_wrong_key(cli, program, tmp_path):
    right, wrong = KeyFile(tmp_path / "right"), KeyFile(tmp_path / "wrong")
    home, user = program(key=str(right)), program(key=str(wrong))
    assert isinstance(user.write(home.grant()), softub.KeyMismatch)
    assert "another fabric key" in the_fault(cli, "wrong_key", *only(user))
    ping = [*only(home), "--peer", home.eid()]
    assert "this end has none" in the_fault(cli, "wrong_key", *ping)
    assert faults(cli, *ping, "--key", right) == []


@pytest.mark.slow
def test_the_key_of_a_managed_fabric_is_tried_with_no_peer(cli, tmp_path):
    right, wrong = KeyFile(tmp_path / "right"), KeyFile(tmp_path / "wrong")
    with softub.fabric.start("star:hosts=2", key=str(right)) as fabric:
        place = ["--fabric", fabric.name, "--node", "host1"]
        words = the_fault(cli, "wrong_key", *place, "--key", wrong, machine=True)
        assert "another fabric key" in words
        findings = examine(cli, *place, "--key", right, machine=True)
        assert "a device opens, on host1" in [each["cause"] for each in findings]


@pytest.mark.slow
def test_a_ping_does_not_bring_old_losses_back(cli, program):
    user, dead, alive = (program() for _ in range(3))
    ticket = dead.grant()
    dead.process.kill()
    assert isinstance(user.write(ticket), softub.PeerLost)
    recent = [*only(user), "--since", 1]
    findings = examine(cli, *recent, "--peer", alive.eid(), interval=1.1)
    assert {each["level"] for each in findings} == {"ok"}
    assert "1 running, and none has lost a peer in the last 1 s" in str(findings)
    # Its own loss counts however old it is, and is told once.
    findings = examine(cli, *recent, "--peer", ticket.eid, interval=1.1)
    (fault,) = (each for each in findings if each["level"] != "ok")
    assert (fault["level"], fault["kind"]) == ("fault", "dead_peer")
    assert "the doctor's own device" in fault["cause"]


def test_a_process_with_no_device_is_not_passed_as_healthy(cli):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as launcher:
        (note,) = (each for each in examine(cli, "--pid", launcher.pid) if each["level"] == "note")
        shown = cli.output("top", "--pid", launcher.pid, "--interval", 0.05)
    assert note["subject"] == f"process {launcher.pid}"
    assert f"in process {launcher.pid}, whose children" in shown


def test_a_partition_mismatch_and_an_access_list(cli, program, fabric):
    fabric.allow("vault", "nobody-*")
    red = program(fabric=fabric.name, node="host0", partition="red", **IMPATIENT)
    blue = program(fabric=fabric.name, node="host3", partition="blue", name="vault")
    stranger = program(fabric=fabric.name, node="host1", partition="blue", **IMPATIENT)
    for user in (red, stranger):
        assert "softub doctor" in str(user.write(blue.grant()))
    words = the_fault(cli, "partition_mismatch", *only(red))
    assert "vault: It is in the partition 'blue' and its caller in 'red'" in words
    assert "Fabric.allow('vault'" in the_fault(cli, "access_list", *only(stranger))


@pytest.mark.slow
def test_a_route_table_that_disagrees_and_its_remedy(cli, program):
    # On a signal, leaf0's register for the way to host3 is made to lead back to host0.
    cli.sabotage("""
import asyncio, signal
from softub._management import _registers
from softub.fabric._live._nodes import Nodes
begin = Nodes.__init__
def init(self, plan, *rest):
    begin(self, plan, *rest)
    names = [node.name for node in plan.topology.nodes]
    leaf, host = (self.part.agents[names.index(name)].space for name in ("leaf0", "host3"))
    spoil = lambda: leaf.write(_registers.ROUTE_ENTRIES + 1 + host.read(_registers.CNA), 1)
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, spoil)
Nodes.__init__ = init
""")
    name = f"doctor-{secrets.token_hex(4)}"
    pid = json.loads(cli.output("fabric", "up", CLOS, "--name", name, "--json"))["pid"]
    try:
        home, user = program(fabric=name, node="host3"), program(fabric=name, node="host0")
        assert faults(cli, *only(user)) == []
        os.kill(pid, signal.SIGUSR1)
        wait_until(lambda: faults(cli, *only(user)))
        words = the_fault(cli, "route_table", *only(user))
        assert words.startswith("leaf0: ")
        cli.output(*words.split("`")[1].split()[1:])
        assert faults(cli, *only(user)) == []
        assert user.write(home.grant()) is None
    finally:
        bring_down(name)


@pytest.mark.slow
def test_backpressure_and_the_port_where_it_starts(cli, program, tmp_path):
    (tmp_path / "slow.toml").write_text(SLOW_LINK)
    with softub.fabric.start(tmp_path / "slow.toml") as fabric:
        sink, *senders = (
            program(fabric=fabric.name, node=node, timeout=MAX_WAIT) for node in ("sink", "a", "b")
        )
        for sender in senders:
            sender.stream(sink.grant())
        wait_until(lambda: fabric.counters("a")["credit_stalls"])
        words = the_fault(cli, "backpressure", *only(sink), interval=0.5)
        assert words.startswith("far:1 > sink: it starts at this port")
        assert all(way in words for way in ("near:2 > far", "a:0 > near", "b:0 > near"))


@pytest.mark.slow
def test_a_pulled_cable_in_words(cli, program, fabric):
    device = program(fabric=fabric.name, node="host0")
    fabric.link_down("leaf0", "spine1")
    try:
        fabric.settle()
        doctor = cli.start("doctor", "--no-machine", "--interval", 0.1, *only(device))
        out, errors = doctor.communicate(timeout=MAX_WAIT)
    finally:
        fabric.link_up("leaf0", "spine1")
        fabric.settle()
    assert (doctor.returncode, errors) == (1, "softub: the doctor found 1 fault\n")
    assert "FAULT  link down: leaf0:3 > spine1" in out
    assert "Next: `softub fabric link leaf0 spine1 up" in out


@pytest.mark.slow
@pytest.mark.parametrize(("which", "kind"), [("ubfm", "ubfm"), ("part", "fabric_down")])
def test_a_stopped_fabric_process_holds_nothing_up(cli, program, fabric, which, kind):
    device = program(fabric=fabric.name, node="host0")
    found = fabric.describe()
    pid = found["ubfm"]["pid"] if which == "ubfm" else found["pid"]
    # A command that waited for the fabric's usual 30 s would never return.
    cli.sabotage(
        "import socket\n"
        "real = socket.socket.settimeout\n"
        "socket.socket.settimeout = lambda s, t: real(s, t if t is None or t < 20 else None)"
    )
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: is_stopped(pid))
        the_fault(cli, kind, *only(device))
        if which == "ubfm":
            assert f"{pid}, is stopped" in cli.failure("fabric", "show", "--name", fabric.name)
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_ticket_given_as_a_peer_is_not_echoed(cli, program):
    home = program()
    ticket = str(home.grant())
    assert ticket not in cli.failure("doctor", *only(home), "--peer", ticket, status=2)


@pytest.mark.slow
def test_the_page_draws_load_and_a_link_that_is_down(cli, program, tmp_path):
    topology, page = tmp_path / "pod.toml", tmp_path / "pod.html"
    topology.write_text(f'name = "<script>pod"\nshape = "{CLOS}"')
    with softub.fabric.start(topology) as fabric:
        fabric.link_down("leaf0", "spine1")
        fabric.settle()
        home = program(fabric=fabric.name, node="host3", name="store")
        program(fabric=fabric.name, node="host0").stream(home.grant())
        cli.output("fabric", "show", "--name", fabric.name, "--html", page)
        missing = tmp_path / "missing" / "pod.html"
        assert "cannot write" in cli.failure(
            "fabric", "show", "--name", fabric.name, "--html", missing
        )
    text = page.read_text()
    assert "<script" not in text
    assert "&lt;script&gt;pod" in text
    assert "leaf0 and spine1: down" in text
    assert "<td>store</td>" in text
    assert "<td>leaf0 → spine0</td>" in text
    assert "<td>host1 → leaf0</td>" not in text


@pytest.mark.slow
def test_fabrics_across_hosts(cli, hosts, tmp_path):
    here, there = hosts
    topology = tmp_path / "pod.toml"
    topology.write_text(f"""
        shape = "{CLOS}"
        parts.left.address = "{here.address}:4800"
        parts.left.nodes = ["host0", "host1", "leaf0", "spine*"]
        parts.right = {{ address = "{there.address}:4800", nodes = ["host2", "host3", "leaf1"] }}
    """)
    right, wrong = KeyFile(tmp_path / "right"), KeyFile(tmp_path / "wrong")

    def kinds():
        return {each["kind"] for each in faults(cli, interval=0.5, inside=here.prefix)}

    with Etcd(tmp_path, here) as etcd, ExitStack() as stack:

        def up(host, part, name, key):
            words = ["--name", name, "--part", part, "--etcd", etcd.url, "--key", key, "--json"]
            pid = json.loads(cli.output("fabric", "up", topology, *words, inside=host.prefix))[
                "pid"
            ]
            running = stack.enter_context(ExitStack())
            running.callback(cli.ends, pid)
            running.callback(os.kill, pid, signal.SIGTERM)
            return running

        up(here, "left", "pod", right)
        with up(there, "right", "pod", right):
            agreed = "tables of 8 nodes agree"
            wait_until(lambda: agreed in str(examine(cli, inside=here.prefix)))
            assert kinds() == set()
        wait_until(lambda: kinds() == {"link_down"})
        here.run("ip route add unreachable 192.0.2.2/32")
        wait_until(lambda: kinds() == {"wrong_address"})
        here.run("ip route del unreachable 192.0.2.2/32")
        # Under its own name, since etcd would show the mismatch before any trunk did.
        with up(there, "right", "other", wrong):
            wait_until(lambda: kinds() == {"wrong_key"})
            assert [kinds() for _ in range(3)] == [{"wrong_key"}] * 3
        # A key that was wrong once is not the cause of every later failure.
        assert kinds() == {"link_down"}
