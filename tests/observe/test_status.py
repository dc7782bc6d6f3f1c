"""`softub top` and `softub metrics`, and the socket by which they reach a device."""

import ctypes
import json
import os
import pty
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import namespaces, urma_programs
from support.keys import KeyFile
from support.observing import is_readable
from support.processes import MAX_WAIT, wait_until
from support.watched import only

import softub.fabric
from softub._core import _control
from softub._observe._status import _program

QUICK = ("--interval", 0.1)


def top(cli, *options, **how):
    return json.loads(cli.output("top", "--json", *QUICK, *options, **how))


def rename(name):
    namespaces.checked(ctypes.CDLL(None).prctl(15, name))


def test_it_counts_direct_requests_that_use_no_jetty(cli, program):
    home, user = (program(path="direct") for _ in range(2))
    assert user.write(home.grant()) is None

    (device,) = top(cli, *only(user))["devices"]

    # One is the import's.
    assert device["counters"]["requests"] == 2
    assert device["counters"]["bytes_requested"] == user.counters()["bytes_requested"] > 0


@pytest.mark.parametrize("path", ["auto", pytest.param("wire", marks=pytest.mark.slow)])
def test_it_shows_queues_and_refusals_and_no_secret(cli, program, path, tmp_path):
    key = KeyFile(tmp_path / "key")
    home, user = (program(path=path, key=str(key)) for _ in range(2))
    ticket, revoked = home.grant(), home.grant()
    home.revoke(revoked)
    assert isinstance(user.write(revoked), softub.AccessDenied)
    queued = user.leave_queued(ticket, writes=5, receives=3)

    def jetty():
        devices = {device["pid"]: device for device in top(cli, *only(user))["devices"]}
        return next(j for j in devices[user.process.pid]["jetties"] if j["id"] == queued.id)

    wait_until(lambda: jetty()["completions"] == 5)
    text = cli.output("top", "--json", *QUICK, *only(home, user))
    devices = {device["eid"]: device for device in json.loads(text)["devices"]}
    assert devices.keys() == {home.eid(), user.eid()}
    assert devices[home.eid()]["counters"]["access_denied"] == 1
    assert devices[user.eid()]["counters"]["bytes_requested"] >= 500
    assert devices[user.eid()]["counters"].keys() == user.counters().keys()
    shown = devices[user.eid()]["jetties"][0]
    assert (shown["outstanding"], shown["depth"], shown["receives"]) == (5, 16, 3)

    table = cli.output("top", *QUICK, *only(home, user))
    assert any({str(queued.id), "5/16"} <= set(line.split()) for line in table.splitlines())
    for value in (ticket.token_value, queued.token_value):
        assert all(form not in text + table for form in (str(value), f"{value:08x}"))
    assert key.secret.hex() not in text + table


@pytest.mark.slow
def test_rates_are_those_of_a_busy_device(cli, program):
    home, user = program(), program(faults="loss=0.05,seed=1")
    user.stream(home.grant(), 64 << 10)
    before = user.counters()
    view = json.loads(cli.output("top", "--json", "--interval", 0.5, *only(user)))
    after = user.counters()
    (device,) = view["devices"]
    for name in ("requests", "bytes_sent", "retransmits"):
        assert 0 < round(device["rates"][name] * view["seconds"]) <= after[name] - before[name]
    assert device["rates"]["bytes_requested"] == pytest.approx(device["rates"]["requests"] * 65536)
    assert max(j["rate"] for j in device["jetties"]) == device["rates"]["requests"]


@pytest.mark.slow
def test_a_c_program_needs_no_preparation(cli, tmp_path):
    peer = urma_programs.build(tmp_path / "c-peer", [urma_programs.PROGRAMS / "python_peer.c"])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([peer], env=urma_programs.environment("wire"), **pipes) as running:
        try:
            eid, jetty, *_ = running.stdout.readline().split()
            (device,) = top(cli, "--pid", running.pid)["devices"]
        finally:
            running.kill()
    assert (device["program"], device["eid"]) == ("c-peer", eid)
    assert [j["receives"] for j in device["jetties"] if j["id"] == int(jetty)] == [1]


@pytest.mark.slow
def test_devices_of_a_managed_fabric_are_seen_and_take_rules(cli, program):
    with softub.fabric.start("star:hosts=2") as fabric, softub.fabric.start("star:hosts=2") as twin:
        home = program(fabric=fabric.name, node="host1", name="store")
        user = program(fabric=fabric.name, node="host0")
        assert program(fabric=twin.name, node="host0").eid() == user.eid()
        assert user.write(home.grant()) is None
        view = top(cli, *only(home, user))
        places = {(d["fabric"], d["node"], d["name"]) for d in view["devices"]}
        assert places == {(fabric.name, "host1", "store"), (fabric.name, "host0", None)}
        (shown,) = view["fabrics"]
        (port,) = shown["nodes"]["host0"]["ports"]
        assert 0 < port["packets_sent"] <= fabric.counters("host0")["packets_sent"]
        assert port["credit_stalls"] == 0
        assert "store@host1" in cli.output("top", *QUICK, *only(home))

        assert user.eid() in cli.output("inject", user.process.pid, "status=rem_access_abort")
        assert isinstance(user.write(home.grant()), softub.AccessDenied)


def test_a_stopped_process_holds_nothing_up_and_takes_no_rules_later(cli, program):
    stopped, running = program(), program()
    stopped.process.stop()
    states = {d["pid"]: d["state"] for d in top(cli, *only(stopped, running))["devices"]}
    assert states == {stopped.process.pid: "stopped", running.process.pid: "running"}
    assert "is stopped" in cli.failure("inject", stopped.process.pid, "status=loc_len")
    # Far more calls than its socket can queue.
    for _ in range(200):
        (answer,) = _control.ask(_control.sockets_of(stopped.process.pid), b"status 1", MAX_WAIT)
        assert answer.text is None
    assert [d["state"] for d in top(cli, *only(stopped))["devices"]] == ["stopped"]
    stopped.process.resume()
    assert stopped.write(running.grant()) is None
    assert [d["state"] for d in top(cli, *only(stopped))["devices"]] == ["running"]


def test_callers_that_say_nothing_or_nonsense_do_no_harm(program):
    device = program()
    device.make_jetties(300)
    names = _control.sockets_of(device.process.pid)
    with ExitStack() as stack:
        for _ in range(40):
            caller = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            stack.enter_context(caller).connect(f"\0{names[0]}")
        for request in (b"status 2", b"inject 1\nstatus=bad", b"\xff" * 9000):
            assert _control.ask(names, request, MAX_WAIT)[0].text == b"refused"
        status = json.loads(_control.ask(names, b"status 1", MAX_WAIT)[0].text)
    assert (status["jetty_count"], len(status["jetties"])) == (300, 128)


def test_an_idle_device_is_never_woken(program):
    pid = program().process.pid

    def switches():
        tasks = Path(f"/proc/{pid}/task").iterdir()
        (controller,) = [task for task in tasks if (task / "comm").read_text() == "softub\n"]
        return (controller / "status").read_text().split("voluntary_ctxt_switches:")[1]

    def sleeps_on():
        before = switches()
        time.sleep(0.2)
        return switches() == before

    assert _control.ask(_control.sockets_of(pid), b"status 1", MAX_WAIT)[0].text
    wait_until(sleeps_on, 5)


@pytest.mark.slow
def test_a_programs_name_stays_text_on_a_live_screen(cli, program):
    device = program()
    device.process.call(rename, b"\x1b[31m[b]\n\xff")
    ours, theirs = pty.openpty()
    cli.env |= {"TERM": "xterm", "COLUMNS": "150", "LINES": "30"}
    watching = cli.start("top", *QUICK, *only(device), stdout=theirs)
    os.close(theirs)
    screen = b""
    while screen.count(b"PROGRAM") < 3:
        assert is_readable(ours, MAX_WAIT)
        screen += os.read(ours, 4096)
    watching.terminate()
    while not screen.count(b"\x1b[?1049l"):  # which gives the user's screen back
        assert is_readable(ours, MAX_WAIT)
        screen += os.read(ours, 4096)
    os.close(ours)
    assert rb"\x1b[31m[b]\n" in screen
    assert b"\x1b[31m" not in screen


@pytest.mark.slow
def test_with_no_pid_it_finds_every_device_of_the_namespace(cli, program):
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with namespaces.joined_hosts() as (here, there):
        assert "No softub device" in cli.output("top", *QUICK, inside=here.prefix)
        eids = {program(here).eid(), program(here).eid()}
        far = program(there)
        assert {d["eid"] for d in top(cli, inside=here.prefix)["devices"]} == eids
        assert "nsenter" in cli.failure("top", *only(far), inside=here.prefix)


def test_a_process_that_is_exiting_still_has_a_name():
    with subprocess.Popen([sys.executable, "-c", ""]) as exiting:
        os.waitid(os.P_PID, exiting.pid, os.WEXITED | os.WNOWAIT)
        assert Path(f"/proc/{exiting.pid}/cmdline").read_bytes() == b""
        assert _program(exiting.pid) == Path(sys.executable).name


def test_bad_options(cli):
    assert "there is no process" in cli.failure("top", "--pid", 1 << 30)
    assert "--interval" in cli.failure("top", "--pid", os.getpid(), "--interval", "nan", status=2)


def test_metrics_beyond_loopback_take_trust_even_with_a_key(cli, tmp_path):
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    cli.env["SOFTUB_KEY"] = str(KeyFile(tmp_path / "fabric.key"))
    with namespaces.joined_hosts() as (here, _):
        for host in ("0.0.0.0", here.address):
            assert "--trusted" in cli.failure(
                "metrics", "--host", host, status=2, inside=here.prefix
            )
        server = cli.start("metrics", "--host", here.address, "--trusted", inside=here.prefix)
        assert server.stdout.readline() == f"Serving http://{here.address}:9542/metrics\n"


def test_prometheus_can_scrape_the_same_counters(cli, program):
    with softub.fabric.start("star:hosts=2") as fabric:
        home = program(fabric=fabric.name, node="host1", name="store")
        user = program(fabric=fabric.name, node="host0")
        odd = 'a"b\\c\nd'
        user.process.call(rename, odd.encode())
        server = cli.start("metrics", "--port", 0, "--json", *only(home, user))
        url = json.loads(server.stdout.readline())["url"]
        assert url.startswith("http://127.0.0.1:")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def scrape(name, /, **labels):
            with direct.open(url, timeout=MAX_WAIT) as page:
                families = list(text_string_to_metric_families(page.read().decode()))
            return [
                (family.type, sample.value)
                for family in families
                for sample in family.samples
                if sample.name == name and labels.items() <= sample.labels.items()
            ]

        assert scrape("softub_device_requests_total", program=odd) == [("counter", 0)]
        queued = user.leave_queued(home.grant(), writes=4, receives=0)
        requests = user.counters()["requests"]
        assert scrape("softub_device_requests_total", program=odd) == [("counter", requests)]
        labels = {"jetty": str(queued.id), "node": "host0"}
        assert scrape("softub_jetty_outstanding", **labels) == [("gauge", 4)]
        assert scrape("softub_port_credit_stalls_total", node="host0") == [("counter", 0)]
        assert scrape("softub_node_wrong_partition_total", node="host1") == [("counter", 0)]
        home.process.stop()
        assert scrape("softub_device_up", name="store") == [("gauge", 0)]

        port = url.split(":")[2].split("/")[0]
        assert "another --host or --port" in cli.failure("metrics", "--port", port, *only(user))
        assert "softub_fabric_up{" in cli.output("metrics", "--once", *only(user))


def test_idle_connections_cannot_keep_the_metrics_from_a_scrape(cli):
    server = cli.start("metrics", "--port", 0, "--json", "--pid", os.getpid())
    url = json.loads(server.stdout.readline())["url"]
    address = "127.0.0.1", int(url.split(":")[2].split("/")[0])
    with ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address, 5)) for _ in range(65)]
        assert idle[0].recv(1) == b""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(url, timeout=MAX_WAIT) as page:
            assert page.status == 200
