"""Unmodified programs from UMDK and Mooncake, on softub's liburma.

They are built outside the project. SOFTUB_TEST_STOCK names the folder that has them in bin/, and
the libraries of their own that they need in lib/.
"""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from abi.stock.programs import Site


@pytest.fixture(scope="session")
def stock_environment():
    if not os.environ.get("SOFTUB_TEST_STOCK"):
        pytest.skip("needs SOFTUB_TEST_STOCK, the folder that holds the stock URMA programs")
    folder = Path(os.environ["SOFTUB_TEST_STOCK"]).resolve()
    assert (folder / "bin").is_dir(), f"SOFTUB_TEST_STOCK: {folder} has no bin/"
    theirs = os.environ | {
        "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": str(folder / "lib"),
        "SOFTUB_LOG": "stderr",
    }
    ours = subprocess.check_output([sys.executable, "-m", "softub", "env", "--json"], env=theirs)
    return theirs | json.loads(ours)


@pytest.fixture(params=["direct", "wire", "namespaces"])
def sites(request, stock_environment, tmp_path):
    """Where the server and the client run. Several programs listen on all addresses, so even
    those that share a host get a network namespace."""
    first, second = request.getfixturevalue("hosts")
    with ExitStack() as stack:

        def site(host, address, **variables):
            return stack.enter_context(Site(host, address, stock_environment | variables, tmp_path))

        if request.param == "namespaces":
            yield [
                site(host, host.address, SOFTUB_ADDRESS=host.address, SOFTUB_TRUSTED="1")
                for host in (first, second)
            ]
        else:
            yield [site(first, "127.0.0.1", SOFTUB_PATH=request.param)] * 2
