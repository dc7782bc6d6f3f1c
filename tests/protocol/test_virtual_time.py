"""The timing model, and runs that repeat."""

from support.bench import NS, US, Network, Profile
from support.virtual_pair import finish, pattern


def test_ns3_ub_takes_138_50_ns_for_a_write_through_one_switch():
    network = Network(frame_sizes=(78, 79, 62), instant_setup=True, allocation_time=10 * NS)
    a, b, switch = network.add_node(), network.add_node(), network.add_node()
    for host in (a, b):
        network.link(host, switch, gbps=400, delay=20 * NS)
    profile = Profile(ack_every=1)
    with network.open(a, profile) as user, network.open(b, profile) as home:
        memory = bytearray(64)
        remote = user.import_segment(home.register(memory).grant())
        network.run_for(10 * US)

        start = network.now
        jetty = user.create_jetty(mode="roi")
        jetty.post_write(remote, pattern(64))
        finish(jetty)
        assert network.now - start == 138_500
        assert memory == pattern(64)


def test_one_seed_gives_one_trace(make_pair):
    def trace(seed):
        faults = f"loss=0.05,reorder=0.1,duplicate=0.05,corrupt=0.02,seed={seed}"
        pair = make_pair(seed=seed, faults=faults)
        pair.remote.write(pattern(200_000))
        pair.remote.read(200_000)
        # These come from the system's allocator and its source of secrets.
        unseeded = {"transaction.address": 0, "transaction.token_value": 0}
        return [(frame.time, frame.sender, frame.fields | unseeded) for frame in pair.frames]

    assert trace(1) == trace(1)
    assert trace(1) != trace(2)
