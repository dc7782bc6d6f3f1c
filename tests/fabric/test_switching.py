"""Route lookup, balancing, and how a port is shared."""

import pytest
from support.managed import assert_bytes_move, start, total
from support.traffic import Stream, jain, measure, port

import softub.sim
from softub._topology._tables import Table, Ways

FOUR_SPINES = "clos:hosts=2,leaves=2,spines=4"


def uplink_bytes(fabric):
    return [port(fabric, "leaf0", f"spine{n}")["bytes_sent"] for n in range(4)]


def growth(fabric, action):
    before = uplink_bytes(fabric)
    action()
    return [now - then for now, then in zip(uplink_bytes(fabric), before, strict=True)]


def test_the_longest_prefix_wins_then_the_exact_route_then_the_default():
    fabric, backend = start(FOUR_SPINES)
    with fabric:
        user, home = fabric.open("host0"), fabric.open("host1")
        ports = [each["to"] for each in fabric.counters("leaf0")["ports"]]
        leaf = list(fabric.counters()).index("leaf0")
        own, far = (int(device.address, 16) for device in (user, home))
        via = [Ways((ports.index(f"spine{n}"),)) for n in range(4)]
        back = {(own, 24): Ways((ports.index("host0"),))}
        exact = {far - 1: via[2]}
        tables = [
            Table(back | {(far, 24): via[0], (far, 19): via[1]}, exact, via[3], {}),
            Table(back | {(far, 19): via[1]}, exact, via[3], {}),
            Table(back | {(far ^ 1 << 20, 19): via[1]}, exact, via[3], {}),
            Table(back, {}, via[3], {}),
        ]
        for spine, table in enumerate(tables):
            backend.network.set_routes(leaf, table)
            grown = growth(fabric, lambda: assert_bytes_move(user, home))
            assert [n for n, size in enumerate(grown) if size > 20_000] == [spine]

        backend.network.set_routes(leaf, Table(back, {}, None, {}))
        with pytest.raises(softub.PeerLost):
            assert_bytes_move(user, home)
        assert fabric.counters("leaf0")["no_route"] > 0


@pytest.mark.parametrize(("balancing", "used"), [("flow", 1), ("packet", 4), ("adaptive", 4)])
def test_a_flow_keeps_to_one_path_unless_it_is_sprayed(balancing, used):
    with softub.sim.start(f"{FOUR_SPINES},balancing={balancing}") as fabric:
        stream = Stream(fabric.open("host0"), fabric.open("host1"), 4)
        grown = growth(fabric, lambda: stream.start().finish())
        assert sum(size > 900_000 for size in grown) == used
        assert stream.user.counters()["retransmits"] == 0


def test_flows_spread_over_equal_paths():
    with softub.sim.start(FOUR_SPINES) as fabric:
        home = fabric.open("host1")
        users = [fabric.open("host0") for _ in range(40)]
        grown = growth(fabric, lambda: [assert_bytes_move(user, home) for user in users])
        assert min(grown) > 2 * 20_000


def test_adaptive_balancing_avoids_a_slow_path(tmp_path):
    def rate(balancing):
        file = tmp_path / "uneven.toml"
        file.write_text(f"""
            nodes = [
              {{ name = "a", kind = "host" }}, {{ name = "b", kind = "host" }},
              {{ name = "x", kind = "switch" }}, {{ name = "y", kind = "switch" }},
            ]
            links = [
              {{ a = "a", b = "x" }}, {{ a = "b", b = "y" }},
              {{ a = "x", b = "y", rate = "300Gbps" }}, {{ a = "x", b = "y", rate = "50Gbps" }},
            ]
            settings = {{ balancing = "{balancing}" }}
        """)
        with softub.sim.start(file) as fabric:
            home = fabric.open("b")
            stream = Stream(fabric.open("a"), home, 16)
            began = fabric.now
            stream.start().finish()
            assert home.counters()["out_of_order"] > 0
            return (16 << 20) * 8 / (fabric.now - began)

    assert rate("packet") < 110e9
    assert rate("adaptive") > 300e9


def seconds_to_write(spec, far="host1"):
    with softub.sim.start(spec) as fabric:
        user, home = fabric.open("host0"), fabric.open(far)
        segment = home.alloc(16 << 20)
        remote = user.import_segment(segment.grant())
        data = bytes(range(256)) * (1 << 16)
        began = fabric.now
        remote.write(data)
        assert segment.buffer == data
        return fabric.now - began


def test_a_group_of_channels_uses_every_port():
    one = seconds_to_write("star:hosts=2,ports=4,channels=1")
    assert one == pytest.approx(seconds_to_write("star:hosts=2"))
    assert one / seconds_to_write("star:hosts=2,ports=4") == pytest.approx(4, rel=0.05)


def test_longer_paths_add_bandwidth_in_a_mesh():
    assert seconds_to_write("mesh:4") / seconds_to_write("mesh:4,paths=all") > 2.5


@pytest.mark.parametrize(
    ("spec", "switch"), [("star:hosts=17", "switch0"), ("clos:hosts=17,leaves=4,spines=2", "leaf0")]
)
def test_incast_under_credits_loses_nothing_and_is_fair(spec, switch):
    with softub.sim.start(spec) as fabric:
        home = fabric.open("host0")
        streams = [Stream(fabric.open(f"host{n}"), home, 3) for n in range(1, 17)]
        measured = measure(fabric, streams, switch, "host0", warm_up=1e-4, span=4e-4)
        for stream in streams:
            stream.finish()
        assert jain(measured.rates) >= 0.95
        assert measured.carried > 0.99 * 400e9
        assert total(fabric, "credit_stalls") > 0
        assert total(fabric, "dropped") == 0
        assert sum(stream.user.counters()["retransmits"] for stream in streams) == 0


def test_incast_without_credits_drops_and_the_transport_recovers():
    with softub.sim.start("star:hosts=5,flow_control=none,buffer=32KiB") as fabric:
        home = fabric.open("host0")
        streams = [Stream(fabric.open(f"host{n}"), home, 2).start() for n in range(1, 5)]
        for stream in streams:
            stream.finish()
        assert fabric.counters("switch0")["dropped"] > 0


def rates_of_two_levels(settings, senders):
    with softub.sim.start(f"star:hosts=3,{settings}") as fabric:
        home = fabric.open("host0")
        streams = [
            Stream(fabric.open(host), home, 32, service_level=level)
            for level, host in enumerate(senders)
        ]
        rates = measure(fabric, streams, "switch0", "host0", warm_up=1e-4, span=4e-4).rates
        for stream in streams:
            stream.finish()
        return rates


@pytest.mark.parametrize("senders", [("host1", "host2"), ("host1", "host1")])
@pytest.mark.parametrize(("weights", "ratio"), [("3/1", 3), ("1/3", 1 / 3), ("1/1", 1)])
def test_weights_share_a_link(senders, weights, ratio):
    first, second = rates_of_two_levels(f"scheduler=dwrr,weights={weights}", senders)
    assert first / second == pytest.approx(ratio, rel=0.02)
    assert first + second > 0.95 * 400e9


def test_under_strict_priority_the_lower_level_wins():
    first, second = rates_of_two_levels("scheduler=priority", ("host1", "host2"))
    assert first > 0.95 * 400e9
    assert second < 0.01 * first


@pytest.mark.parametrize("spec", ["torus:6", "torus:3x4", "mesh:3x3,paths=all,balancing=packet"])
def test_all_to_all_through_relaying_hosts_does_not_deadlock(spec):
    with softub.sim.start(f"{spec},buffer=16KiB") as fabric:
        devices = [fabric.open(name) for name in fabric.counters()]
        pairs = [(a, b) for a in devices for b in devices if a is not b]
        streams = [Stream(a, b, 1, 128 << 10) for a, b in pairs]
        for stream in streams:
            stream.start()
        for stream in streams:
            stream.finish()
        assert total(fabric, "credit_stalls") > 0
        assert total(fabric, "dropped") == total(fabric, "out_of_layers") == 0


def test_a_deadlock_between_unchecked_tables_ends_with_the_queue_timeout():
    fabric, backend = start("torus:4,buffer=16KiB")
    with fabric:
        devices = [fabric.open(f"host{n}") for n in range(4)]
        streams = [Stream(devices[n], devices[(n + 2) % 4], 1) for n in range(4)]
        for node in range(4):
            toward = [each["to"] for each in fabric.counters(f"host{node}")["ports"]]
            clockwise = Ways((toward.index(f"host{(node + 1) % 4}"),))
            backend.network.set_routes(node, Table({}, {}, clockwise, {}))
        for stream in streams:
            stream.start()
        fabric.sleep(0.005)
        stuck = total(fabric, "packets_sent")
        fabric.sleep(0.005)
        assert (total(fabric, "packets_sent"), total(fabric, "dropped")) == (stuck, 0)
        fabric.sleep(0.005)
        assert total(fabric, "dropped") > 0
        assert total(fabric, "packets_sent") > stuck


def test_a_level_that_is_starved_for_long_loses_nothing():
    with softub.sim.start("clos:hosts=4,leaves=2,spines=1,rate=10Gbps") as fabric:
        home = fabric.open("host3")
        urgent = Stream(fabric.open("host2"), home, 24)
        starved = Stream(fabric.open("host0"), home, 1, transport="ctp", service_level=1)
        for stream in (urgent.start(), starved.start()):
            stream.finish()
        assert total(fabric, "dropped") == 0
