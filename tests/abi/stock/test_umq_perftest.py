import pytest
from abi.stock.programs import figures, lines_with

PORT = 19876
ITERATIONS = 200
FEATURES = {"base": 0, "pro": 1}


@pytest.mark.parametrize("waiting", ["polling", "events"])
@pytest.mark.parametrize("feature", FEATURES)
def test_latency(sites, feature, waiting):
    here, there = sites
    command = (
        f"umq_perftest -d udma0 -p {PORT} --trans-mode 0 --tp-type 0 -f {FEATURES[feature]} "
        f"-c 0 -n {ITERATIONS} {'--interrupt' if waiting == 'events' else ''}"
    )
    server = here.start(f"{command} --server -l {here.address}")
    server.await_listening(PORT)
    output = there.start(f"{command} --client -l {there.address} -r {here.address}").finish()

    # It exits with 0, and prints the figures of the rounds so far, after a failure too.
    assert "client bind succeed" in output
    row = figures(output)
    assert row["iterations"] == ITERATIONS
    assert row["t_min[us]"] > 0
    assert not lines_with("(?i)failed", output + server.finish())
