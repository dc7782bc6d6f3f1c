"""The choice of an algorithm, and how its choices fare in the simulator."""

import pytest

from softub import sim
from softub._schedules import Network, choose_algorithm

# 1,024 bytes are sent in the time that a step takes to start.
NETWORK = Network(latency=2**-20, bandwidth=2**30)


@pytest.mark.parametrize("nbytes", [0, 1 << 40])
def test_a_grid_or_a_clique_exchanges_along_its_lines(nbytes):
    assert choose_algorithm((4, 4), nbytes, NETWORK) == "dimensions"
    assert choose_algorithm((8,), nbytes, NETWORK._replace(clique=8)) == "dimensions"
    assert choose_algorithm((9,), nbytes, NETWORK._replace(clique=8)) != "dimensions"


@pytest.mark.parametrize(
    ("network", "chunk"),
    [
        (NETWORK, 1024),
        (NETWORK._replace(latency=2**-18), 4096),
        (NETWORK._replace(bandwidth=2**29), 512),
    ],
)
def test_a_ring_begins_where_a_chunk_takes_as_long_as_a_step(network, chunk):
    assert choose_algorithm((12,), 12 * chunk - 1, network) == "halving-doubling"
    assert choose_algorithm((12,), 12 * chunk, network) == "ring"


@pytest.mark.parametrize("chunk", [256, 256 << 10, 16 << 20])
@pytest.mark.parametrize(
    ("topology", "ranks", "others"),
    [
        ("ub-mesh-64", 6, ["dimensions"]),
        ("mesh:8", 8, ["dimensions"]),
        # Ranks behind one link each are no clique, here as in a live group.
        ("star:hosts=12", 12, []),
    ],
)
def test_the_simulator_chooses_the_fastest(tmp_path, topology, ranks, others, chunk):
    scenario = tmp_path / "scenario.toml"
    scenario.write_text(
        f'version = 1\ntopology = "{topology}"\nmode = "flow"\n'
        f'[workload]\nkind = "all-reduce"\nranks = {ranks}\nsize = {ranks * chunk}\n'
    )

    def time_of(algorithm):
        return sim.run(scenario, changes={"workload.algorithm": algorithm}).makespan_us

    assert time_of("auto") == min(map(time_of, ["ring", "halving-doubling", *others]))
