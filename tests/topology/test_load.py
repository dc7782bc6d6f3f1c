import dataclasses
from collections import Counter

import pytest
from support.topologies import parse

import softub
from softub._topology._loading._load import load_topology
from softub._topology._loading._schema import SettingsSection
from softub._topology._model import EidPlan, EndpointRule, Link, Node
from softub._topology._settings import Settings

LAB = """\
version = 1
name = "lab"
notes = ["Delays are assumed \N{EN DASH} not measured"]
nodes = [
  { name = "a", kind = "host" },
  { name = "b", kind = "host", ports = 4 },
  { name = "hub", kind = "switch" },
]
links = [
  { a = "a", b = "hub" },
  { a = "b", b = "hub", b_port = 0, rate = "12.5GB/s", error_rate = 1e-9 },
]

[cables]
delay = "1.5us"

[settings]
weights = [3, 1]
timeout = "50ms"
max_registered = "1GiB"

[eids]
prefix = "fd00:1::"
node_bits = 10

[endpoints.store]
partition = "blue"
allow = ["trainer*"]

[endpoints.hermit]
allow = []

[parts.left]
address = "192.0.2.1:4800"
nodes = ["a", "h*"]

[parts.right]
address = "192.0.2.2:4800"
nodes = ["b"]
"""


def neighbours(topology, name):
    names = [node.name for node in topology.nodes]
    ends = [(names[link.a], names[link.b]) for link in topology.links]
    return sorted([b for a, b in ends if a == name] + [a for a, b in ends if b == name])


@pytest.mark.parametrize(
    ("spec", "node", "expected"),
    [
        ("star:hosts=3", "switch0", "host0 host1 host2"),
        ("star:hosts=2,ports=2", "host1", "switch0 switch0"),
        ("clos:hosts=4,leaves=2,spines=2", "leaf1", "host2 host3 spine0 spine1"),
        ("clos:hosts=5,leaves=4,spines=1", "leaf0", "host0 host1 spine0"),
        ("clos:hosts=5,leaves=4,spines=1,uplinks=2", "leaf3", "host4 spine0 spine0"),
        ("mesh:2x3", "host4", "host1 host3 host5"),
        (" mesh: 4 , ports = 1, ", "host0", "host1 host2 host3"),
        ("torus:2x5", "host0", "host1 host4 host5"),
    ],
)
def test_shapes_are_wired_as_described(spec, node, expected):
    topology = load_topology(spec)
    assert neighbours(topology, node) == expected.split()
    ends = Counter(end for link in topology.links for end in (link[:2], link[2:4]))
    ports = [(n, port) for n, node in enumerate(topology.nodes) for port in range(node.ports)]
    assert ends == Counter(ports)


def test_a_short_form_takes_link_figures_and_settings():
    topology = load_topology(
        "star:hosts=2,rate=100Gbps,delay=1us,error_rate=1e-9,balancing=packet,mtu=1024,"
        "credit_share=0.9,weights=3/1,timeout=50ms,buffer=1MiB,moderation=64\N{MICRO SIGN}s"
    )
    assert {link[4:] for link in topology.links} == {(100e9, 1_000_000, 1e-9)}
    assert topology.settings == Settings(
        balancing="packet",
        mtu=1024,
        credit_share=0.9,
        weights=(3, 1),
        timeout=50 * 10**9,
        buffer=1 << 20,
        moderation=64 * 10**6,
    )


def test_every_setting_has_a_key_and_keeps_its_default():
    assert dict(SettingsSection()) == dataclasses.asdict(Settings())


def test_a_file_gives_everything():
    lab = parse(LAB)
    assert lab.nodes == (
        Node("a", "host", 1, "left"),
        Node("b", "host", 4, "right"),
        Node("hub", "switch", 2, "left"),
    )
    assert lab.links == (
        Link(0, 0, 2, 1, 400e9, 1_500_000),
        Link(1, 0, 2, 0, 100e9, 1_500_000, 1e-9),
    )
    assert lab.settings == Settings(weights=(3, 1), timeout=50 * 10**9, max_registered=1 << 30)
    assert lab.eids == EidPlan(0xFD00_0001 << 96, 10, 6)
    assert lab.endpoints == {
        "store": EndpointRule("blue", ("trainer*",)),
        "hermit": EndpointRule("default", ()),
    }
    assert lab.parts == {"left": "192.0.2.1:4800", "right": "192.0.2.2:4800"}


def test_a_file_adds_to_its_shape(tmp_path):
    path = tmp_path / "pod.toml"
    path.write_text('shape = "mesh:2x2,layers=4"\ncables.rate = "1Gbps"\nsettings.paths = "all"')
    same = load_topology("mesh:2x2,layers=4,rate=1Gbps,paths=all")
    assert load_topology(path) == load_topology(str(path)) == dataclasses.replace(same, name="pod")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_load_however_an_editor_saves_them(tmp_path, encoding, newline):
    path = tmp_path / "lab.toml"
    path.write_text(LAB, encoding=encoding, newline=newline)
    assert load_topology(path) == parse(LAB)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_named_as_the_cause(tmp_path, encoding):
    path = tmp_path / "lab.toml"
    path.write_text(LAB, encoding=encoding)
    with pytest.raises(softub.InvalidTopology, match=r"lab\.toml.*save it as UTF-8"):
        load_topology(path)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("ring:4", "no shape 'ring'; choose from star, clos, mesh, torus"),
        ("star", "hosts: is required"),
        ("star:4", "'4' must be key=value"),
        ("star:host=4", "no key 'host' (did you mean hosts?)"),
        ("star:hosts=4,hosts=5", "hosts: is given twice"),
        ("star:hosts=0", "hosts: must be a whole number from 1 to 65535, not '0'"),
        ("star:hosts=1025", "switch0 would have more than 1024 ports"),
        ("clos:hosts=2,leaves=3,spines=1", "leaves must be from 1 to hosts (2)"),
        ("mesh:4x", "size: must be sides of 2 or more"),
        ("torus:1000x1000", "size: makes 1000000 nodes"),
        ("mesh:4,rate=400", "rate: must be from 1Mbps to 100Tbps"),
        ("mesh:4,rate=400GBps", "rate: must be a number and a unit"),
        ("mesh:4,delay=20", "the units are ps, ns, us, ms, s"),
        ("mesh:4,delay=-1ns", "delay: must be from 0 to 1s"),
        ("mesh:4,error_rate=nan", "error_rate: must be a number from 0 to 0.001"),
        ("mesh:4,flow_control=pfc", "must be 'credits', 'shared' or 'none', not 'pfc'"),
        ("mesh:4,mtu=1500", "mtu: must be 1024, 4096 or 8192"),
        ("mesh:4,credit_share=0", "credit_share: must be a number above 0 and at most 0.9"),
        ("mesh:4,credit_share=0.91", "credit_share: must be a number above 0 and at most 0.9"),
        ("mesh:4,buffer=8KiB", "buffer: must be at least 11200 bytes"),
        ("mesh:4,credit_share=1e-320", "buffer: must be at least"),
        ("mesh:4,layers=17", "layers: must be a whole number from 1 to 16"),
        ("mesh:4,channels=65", "channels: must be a whole number from 1 to 64"),
        ("mesh:4,weights=3/0", "weights[1]: must be a whole number from 1 to 255"),
        ("no/such.toml", "no/such.toml: No such file or directory; give a TOML file"),
    ],
)
def test_a_mistake_in_a_short_form_is_named(spec, message):
    with pytest.raises(softub.InvalidTopology) as caught:
        load_topology(spec)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("version = 1", "version = 2\nnovelty = 1", "version: is 2, and this softub reads 1"),
        ("version = 1", "version = ", "not valid TOML: Invalid value (at line 1"),
        ("version = 1", 'shape = "mesh:2"', "either a shape or nodes and links"),
        ("version = 1", "version =\N{NO-BREAK SPACE}1", r"in 'version =\xa01'"),
        ("[cables]", "[cable]", "cable: there is no key 'cable' (did you mean cables?)"),
        ("b_port", "bport", "links[1].bport: there is no key 'bport' (did you mean b_port?)"),
        ("partition", "upi", "endpoints.store.upi: there is no key 'upi'; choose from partition"),
        ("endpoints.store", 'endpoints."a b"', "endpoints.a b: must be 1 to 48 letters"),
        ('["trainer*"]', '"trainer"', "endpoints.store.allow: must be a list"),
        ('"switch"', '"router"', "nodes[2].kind: must be 'host' or 'switch'"),
        ('name = "b"', 'name = "a"', "nodes[1].name: a already names nodes[0]"),
        ("ports = 4", "ports = true", "nodes[1].ports: must be a whole number from 0 to 1024"),
        ('a = "a"', 'a = "c"', "links[0].a: there is no node 'c'; choose from a, b, hub"),
        ('a = "a"', 'a = "hub"', "links[0]: both ends are on hub"),
        ('a = "a"', 'a = "a", b_port = 0', "links[1].b_port: port 0 of hub is already used"),
        ("b_port = 0", "a_port = 4", "links[1].a_port: b has no port 4; it has 4"),
        ('"50ms"', "0.05", "settings.timeout: must be a number and a unit"),
        ("fd00:1::", "5542::", "eids.prefix: must not begin with 5542"),
        ("fd00:1::", "fd00::1", "eids: prefix must end in 16 zero bits"),
        ("node_bits = 10", "node_bits = 1", "eids.node_bits: must be from 2 to 32"),
        ("192.0.2.2:4800", "192.0.2.2", "parts.right.address: must be a host's IPv4 address"),
        ("192.0.2.2", "192.0.2.1", "is also that of part left"),
        ('["b"]', '["?"]', "parts.right.nodes: a is already in part left"),
        ('["b"]', '["c*"]', "parts.right.nodes: there is no node 'c*'"),
        ('["b"]', "[]", "parts: no part has b"),
        (
            "[parts.right]",
            '[parts.c]\naddress = "192.0.2.3:1"\nnodes = []\n[parts.right]',
            "parts.c.nodes: is empty",
        ),
        ('"trainer*"', '"trainer[0-3]"', "endpoints.store.allow: expected an endpoint's name"),
        ('"trainer*"', '"a",' * 257, "endpoints.store.allow: expected a list of at most 256"),
        ("version = 1", "version = " + "[" * 5000, "nested too deeply"),
        ("version = 1", "version = " + "1" * 5000, "not valid TOML"),
        (LAB, "", "give shape"),
        (LAB, 'shape = "mesh:2,layers=1"\nsettings.layers = 3', "layers: is also given in shape"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_in_a_file_is_named(right, wrong, message):
    with pytest.raises(softub.InvalidTopology) as caught:
        parse(LAB.replace(right, wrong))
    assert message in str(caught.value)


def test_several_mistakes_are_reported_together():
    with pytest.raises(softub.InvalidTopology, match=r"\n  cables.delay: .*\n  eids.node_bits: "):
        parse(LAB.replace("1.5us", "soon").replace("node_bits = 10", "node_bits = 0"))


def test_a_file_is_read_only_up_to_its_limit(tmp_path):
    with (tmp_path / "huge.toml").open("wb") as file:
        file.truncate(257 << 20)
    with pytest.raises(softub.InvalidTopology, match="larger than 256 MiB"):
        load_topology(file.name)


def test_rules_for_more_endpoints_than_a_fabric_holds_are_refused():
    rules = "".join(f"[endpoints.e{n}]\n" for n in range(4096))
    assert len(parse(f'shape = "mesh:2"\n{rules}').endpoints) == 4096
    with pytest.raises(softub.InvalidTopology, match=r"endpoints: .*at most 4,096"):
        parse(f'shape = "mesh:2"\n{rules}[endpoints.more]')
