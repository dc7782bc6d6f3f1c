"""The arguments of open(), and their environment twins, as people type them."""

import re

import pytest
from support.homes import Home

import softub

MISTAKES = [
    ("path", "shm", "use auto, direct or wire"),
    ("path", "wire\x1b[0m", r"\\x1b"),
    ("path", "x" * 5000, "longer than"),
    ("trusted", "maybe", "use 1 or 0"),
    ("timeout", "soon", "such as"),
    ("timeout", "0", "at least 1 ms"),
    ("timeout", "-1", "from 0 to a day"),
    ("timeout", "nan", "from 0 to a day"),
    ("timeout", "inf", "from 0 to a day"),
    ("address", "0.0.0.0", "beyond loopback"),
    ("address", "[::]:4800", "beyond loopback"),
    ("address", "2001:db8::1", "beyond loopback"),
    ("address", "224.0.0.1", "cannot be multicast"),
    ("address", "fe80::1", "link-local"),
    ("address", "[::1", r"use \[HOST\]"),
    ("address", "[::1]80", r"use \[HOST\]"),
    ("address", "127.0.0.1:9-8", "LOW-HIGH"),
    ("address", "127.0.0.1:99999", "the port must be"),
    ("address", "127.0.0.1:http", "the port must be"),
    ("faults", "loss", "not name=value"),
    ("faults", "loss=5%", "probability from 0 to 1"),
    ("faults", "loss=5", "probability from 0 to 1"),
    ("faults", "loss=nan", "probability from 0 to 1"),
    ("faults", "loss=0.1 reorder=0.1", "commas between"),
    ("faults", "loss=0.1,loss=0.2", "given twice"),
    ("faults", "drop=0.1", "no fault 'drop'"),
    ("faults", "delay=5", "such as 200us"),
    ("faults", "seed=-1", "whole number"),
    ("faults", "loss=\udcff", "probability"),
]


@pytest.mark.parametrize(("name", "text", "cause"), MISTAKES, ids=lambda text: ascii(text)[:20])
def test_a_mistake_names_its_source_and_its_cause(monkeypatch, name, text, cause):
    with pytest.raises(softub.InvalidSetting, match=f"^{name}=.*{cause}"):
        softub.open(**{name: text})
    monkeypatch.setenv(f"SOFTUB_{name.upper()}", text)
    with pytest.raises(softub.InvalidSetting, match=f"^SOFTUB_{name.upper()}=.*{cause}"):
        softub.open()


def test_an_unknown_host(hosts, spawn):
    # In a namespace, where looking the name up asks no server.
    with pytest.raises(softub.InvalidSetting, match="not an IP address or a known host"):
        hosts[0].adopt(spawn()).make(Home, address="no such host")


@pytest.mark.parametrize("text", ["2", "2.0", "2s", " 2 S\r\n", "2000ms", "2e0"])
def test_spellings_of_a_timeout(monkeypatch, text):
    monkeypatch.setenv("SOFTUB_TIMEOUT", text)
    with softub.open() as device:
        assert device.timeout == 2


def taken(**settings):
    with softub.open(**settings) as device:
        return device.import_segment(device.alloc(8).grant()).path


def test_an_argument_beats_its_variable_and_an_empty_variable_is_unset(monkeypatch):
    monkeypatch.setenv("SOFTUB_PATH", " Wire ")
    assert (taken(), taken(path="auto")) == ("wire", "direct")
    monkeypatch.setenv("SOFTUB_PATH", "")
    assert taken() == "direct"


def test_faults_take_the_wire():
    assert taken(faults=" Loss = 0.01, delay=1 ms, seed=3,") == "wire"
    assert taken(faults="loss=0") == "direct"
    with pytest.raises(softub.InvalidSetting, match="faults act on the wire"):
        softub.open(path="direct", faults="loss=0.01")


@pytest.mark.parametrize("settings", [{"path": "wire"}, {"faults": "duplicate=0.1"}])
def test_a_home_that_wants_the_wire_gets_it(spawn, settings):
    ticket = spawn().make(Home, **settings).grant()
    with softub.open() as device:
        assert device.import_segment(ticket).path == "wire"
    with (
        softub.open(path="direct") as device,
        pytest.raises(softub.PathUnavailable, match="declined the direct path"),
    ):
        device.import_segment(ticket)


@pytest.mark.parametrize("address", [None, "localhost", "127.0.0.1:0"])
def test_loopback_is_the_default_and_needs_no_trust(address):
    with softub.open(address=address) as device:
        assert re.fullmatch(r"127\.0\.0\.1:\d+", device.address)


def test_a_port_is_free_again_once_its_device_closes():
    with softub.open() as device, pytest.raises(softub.InvalidSetting, match="another port"):
        softub.open(address=device.address)
    with softub.open(address=device.address) as successor:
        assert successor.address == device.address
        assert successor.eid != device.eid
