"""IP traffic in a capture of the fabric's ports."""

import pytest
from support.captures import decode, needs_tshark
from support.keys import KeyFile
from support.nics import assert_reaches


@needs_tshark
def test_the_dissector_hands_it_to_the_ip_dissectors(lab, tmp_path):
    a, b, neighbour = lab.host(0, npi=5), lab.host(3, npi=5), lab.space()
    lab.open(neighbour, "host0", "10.0.0.9/24", npi=5)
    with lab.fabric.capture(tmp_path / "ip.pcapng", "host0"):
        assert_reaches(a.socket(a.v4), b.socket(b.v4))
        assert_reaches(a.socket(a.v6), b.socket(b.v6))
        assert_reaches(a.socket(a.v4), neighbour.socket("10.0.0.9"))
    fields = ["frame.interface_name", "ub.lph.cfg", "ub.nth.npi", "ip.dst", "ipv6.dst"]
    rows = decode(tmp_path / "ip.pcapng", fields, 'udp contains "hello"')
    assert [[row.get(name) for name in fields] for row in rows] == [
        ["host0:0", 3, 5, b.v4, None],
        ["host0:0", 4, 5, None, b.v6],
        ["host0:local", 3, 5, "10.0.0.9", None],
    ]


@pytest.mark.parametrize("keyed", [False, True])
def test_a_keyed_fabric_withholds_it(own_lab, tmp_path, keyed):
    key = str(KeyFile(tmp_path / "key")) if keyed else ""
    lab = own_lab(key=key)
    a, b = lab.host(0, key=key), lab.host(3, key=key)
    with lab.fabric.capture(tmp_path / "ip.pcapng", "host0:0") as capture:
        assert_reaches(a.socket(a.v4), b.socket(b.v4), b"a private word")
    assert capture.counters()["packets"] > 0
    assert (b"a private word" in (tmp_path / "ip.pcapng").read_bytes()) != keyed
