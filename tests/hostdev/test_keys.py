"""The host-device mode on fabrics with a key."""

from contextlib import ExitStack

import pytest
from support import namespaces
from support.etcd import Etcd
from support.homes import pattern
from support.keys import KeyFile
from support.models import Probe, serve
from support.processes import Process
from support.topologies import TWO_PARTS, parse

import softub
import softub.fabric
from softub.hostdev import scan

SIZE = 100_000


def copy_through_the_card(fabric_name, key):
    with softub.open(fabric=fabric_name, node="host0", key=key) as host:
        card = scan(host, class_code=0x04)[0].claim()
        out = bytearray(SIZE)
        card.write(Probe.source, card.map(pattern(SIZE), "r").address)
        card.write(Probe.destination, card.map(out, "w").address)
        card.write(Probe.copy_later, SIZE)
        card.wait(1)
        return bytes(out)


def test_only_a_host_with_the_key_uses_a_model(tmp_path):
    key = str(KeyFile(tmp_path / "fabric.key"))
    with softub.fabric.start("star:hosts=2", key=key) as fabric, Process() as process:
        process.make(serve, Probe, fabric=fabric.name, node="host1", key=key)
        assert copy_through_the_card(fabric.name, key) == pattern(SIZE)
        with pytest.raises(softub.KeyMismatch):
            copy_through_the_card(fabric.name, "")


def start_part(part, url, key):
    return softub.fabric.start(parse(TWO_PARTS), name="pod", part=part, etcd=url, key=key)


@pytest.mark.slow
def test_a_model_on_another_machine_works_through_a_sealed_trunk(tmp_path):
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    key = str(KeyFile(tmp_path / "fabric.key"))
    with ExitStack() as stack:
        hub, *hosts = stack.enter_context(namespaces.bridged_hosts(2))
        etcd = stack.enter_context(Etcd(tmp_path, hub))
        on_a, on_b = (host.adopt(stack.enter_context(Process())) for host in hosts)
        for process, part in (on_a, "a"), (on_b, "b"):
            fabric = process.make(start_part, part, etcd.url, key)
            stack.callback(fabric.close)
        on_b.make(serve, Probe, fabric="pod", node="host1", key=key)
        assert on_a.call(copy_through_the_card, "pod", key) == pattern(SIZE)
        (trunk,) = (port for port in fabric.counters("leaf1")["ports"] if "key_exchanges" in port)
        assert trunk["key_exchanges"] > 0
        assert trunk["bytes_sent"] > SIZE
