import pytest
from abi.stock.programs import lines_with

PORT = 13857


@pytest.mark.parametrize("size", [4, 4096])
def test_any_open_context_answers(sites, size):
    here, there = sites
    server = here.start(f"urma_sample -d udma0 -p {PORT}")
    eid = server.await_output(r"device_name :udma0 \(eid0: (\S+)\)")[1]
    server.await_listening(PORT)
    # Without -I, which needs an EID known beforehand, it looks for a bonding device.
    ping = there.start(f"urma_ping -c 3 -i 0 -W 1 -s {size} {eid}", devices="bonding_dev_0")
    output = ping.finish()

    # It exits with 0 even if nothing answers.
    assert len(lines_with(rf"^{size} bytes from {eid}: seq=\d+ time=", output)) == 3
    assert "Request timeout" not in output
