import re
import signal
import time

import pytest
from abi.stock.programs import lines_with

# Both programs go on to report success after a failed transfer. glog starts an error with E.
TROUBLE = r"FAILED|^E"


def addresses(site):
    """The defaults name the host, an etcd server and a private network."""
    return f"--metadata_server=P2PHANDSHAKE --local_server_name={site.address}"


@pytest.mark.parametrize("devices", ["udma0", "urma0,urma1"])
def test_ub_transport_test(sites, devices):
    # One process, so with two namespaces it only shows that an address off loopback works.
    here, _ = sites
    command = f"ub_transport_test {addresses(here)} --device_name={devices}"
    output = here.start(command, devices).finish()

    assert "[  PASSED  ] 2 tests" in output
    assert not lines_with(TROUBLE, output)


@pytest.mark.parametrize("devices", ["udma0", "urma0,urma1"])
def test_transfer_engine_bench(sites, devices):
    here, there = sites
    # It takes a list for one name, so of two devices each end uses one.
    names = devices.split(",")
    command = "transfer_engine_bench --protocol=ub --buffer_size=67108864"
    target = here.start(
        f"{command} {addresses(here)} --mode=target --device_name={names[0]} "
        f"--segment_id={here.address}",
        devices,
    )
    segment = target.await_output(r"listening on (\S+:\d+)\n")[1]
    target.await_output("Local seg token id")
    # Nothing is logged when it has published the segment, which it does next.
    time.sleep(0.2)

    for operation in ("write", "read"):
        output = there.start(
            f"{command} {addresses(there)} --mode=initiator --device_name={names[-1]} "
            f"--segment_id={segment} --operation={operation} "
            "--threads=2 --batch_size=32 --block_size=65536 --duration=1",
            devices,
        ).finish()
        assert re.search(r"Test completed: .*batch count [1-9]\d*, throughput", output)
        assert not lines_with(TROUBLE, output)

    target.signal(signal.SIGINT)
    assert not lines_with(TROUBLE, target.finish())
