import json

import pytest

import softub.sim


def plan(cli, *args):
    return json.loads(cli.output("plan", *args, "--json"))


def write_us(topology, nbytes):
    with softub.sim.start(topology) as fabric:
        user, home = fabric.open("host0"), fabric.open("host1")
        remote = user.import_segment(home.alloc(nbytes).grant())
        # The channel is set up, and its window opened, before the clock starts.
        remote.write(bytes(nbytes))
        fabric.sleep(20e-6)
        began = fabric.now
        remote.write(bytes(nbytes))
        return (fabric.now - began) * 1e6


def test_the_operators_example_gets_32_kb(cli):
    found = plan(cli, "link", "--rate", "100Gbps", "--rtt", "2us")
    assert (found["in_flight_bytes"], found["credit_bytes"]) == (25_000, 31_360)
    assert found == plan(cli, "link", "--rate", "12.5 GB/s", "--delay", "1000ns")


@pytest.mark.parametrize(
    ("rate", "delay", "mtu"),
    [("100Gbps", "1us", 4096), ("400Gbps", "500ns", 8192), ("25Gbps", "4us", 1024)],
)
def test_the_planned_buffer_fills_a_link_and_half_of_it_does_not(cli, rate, delay, mtu):
    found = plan(cli, "link", "--rate", rate, "--delay", delay, "--mtu", mtu, "--size", "4MiB")
    link = f"mesh:2,rate={rate},delay={delay},mtu={mtu},buffer="
    planned = found["transfers"][0]["write_us"]
    assert write_us(f"{link}{found['buffer_bytes']}", 4 << 20) == pytest.approx(planned, rel=0.01)
    assert write_us(f"{link}{found['buffer_bytes'] // 2}", 4 << 20) > 1.2 * planned


@pytest.mark.parametrize(
    ("shape", "hops"), [("mesh:2", 1), ("star:hosts=2", 2), ("clos:hosts=2,leaves=2,spines=1", 4)]
)
def test_planned_times_are_those_of_a_virtual_fabric(cli, shape, hops):
    sizes = [word for size in (8, 4096, 70_001, 1 << 20) for word in ("--size", size)]
    found = plan(cli, "link", "--rate", "100Gbps", "--delay", "200ns", "--hops", hops, *sizes)
    assert len(found["transfers"]) == 4
    for transfer in found["transfers"]:
        measured = write_us(f"{shape},rate=100Gbps,delay=200ns", transfer["bytes"])
        assert transfer["write_us"] == pytest.approx(measured, rel=0.02)


def test_an_all_reduce_takes_twice_its_bytes_at_the_share_that_hardware_reaches(cli):
    args = ("link", "--rate", "8Gbps", "--rtt", "0", "--size", "1GB", "--ranks", 2)
    assert plan(cli, *args)["transfers"][0]["all_reduce_us"] == pytest.approx(
        [1e6 / 0.85, 1e6 / 0.7]
    )
    assert "1.18 s to 1.43 s" in cli.output("plan", *args)


def test_a_link_too_long_for_one_lane_is_warned_of(cli):
    assert "at most 655,200 bytes" in cli.output(
        "plan", "link", "--rate", "400Gbps", "--rtt", "40us"
    )


def test_a_plan_with_room_passes(cli):
    fields = ("--field", "node:10=512", "--field", "port:8=4", "--field", "process:6=16")
    found = plan(cli, "eids", *fields)
    assert [(f["room"], f["bits_needed"]) for f in found["fields"]] == [(2, 10), (64, 3), (4, 5)]
    assert "24 bits" in found["notes"][0]
    assert "node holds 1,024 of 2,048, so give it 11 bits" in cli.failure(
        "plan", "eids", *fields, "--growth", 4
    )


def test_wide_fields_are_judged_exactly(cli):
    assert plan(cli, "eids", "--field", f"tenant:64={1 << 63}")["problems"] == []
    assert "give it 65 bits" in cli.failure("plan", "eids", "--field", f"tenant:64={(1 << 63) + 1}")


def test_an_empty_topology_is_no_plan_that_passes(cli):
    assert "either a TOPOLOGY" in cli.failure("plan", "eids", "", status=2)


def test_a_topology_is_full_exactly_when_the_plan_says_so(cli, tmp_path):
    file = tmp_path / "pod.toml"
    file.write_text('shape = "star:hosts=2"\n[eids]\nnode_bits = 2\nentity_bits = 2\n')
    assert plan(cli, "eids", file, "--endpoints", 3, "--growth", 1)["problems"] == []
    message = cli.failure("plan", "eids", file, "--endpoints", 4, "--growth", 1)
    assert "entity_bits holds 3 of 4, so give it 3 bits" in message
    with softub.sim.start(file) as fabric:
        devices = [fabric.open("host0") for _ in range(3)]
        with pytest.raises(softub.LimitReached, match=f"only {len(devices)} EIDs"):
            fabric.open("host0")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("link --rate 100Gbps", "--rtt or its --delay"),
        ("link --rate fast --rtt 1us", "--rate must be a number and a unit"),
        ("link --rate 100 --rtt 1us", "--rate must be from 1Mbps"),
        ("link --rate 1Gbps --rtt 2", "--rtt must be a number and a unit"),
        ("link --rate 1Gbps --rtt 1us --mtu 1500", "--mtu must be"),
        ("eids", "either a TOPOLOGY"),
        ("eids --field node=3", "NAME:BITS=COUNT"),
        ("eids --field node:3=0", "count above 0"),
        ("eids star:hosts=2 --growth nan", "--growth must be"),
    ],
)
def test_bad_usage_names_its_cause(cli, args, cause):
    assert cause in cli.failure("plan", *args.split(), status=2)
