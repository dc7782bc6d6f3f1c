"""Each example compares its result with one process's, and fails if they differ."""

import pytest
from support.examples import run_example

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("path", ["direct", "wire"])
@pytest.mark.parametrize("name", ["parameter_server", "moe"])
def test_an_example_agrees_with_one_process(name, path):
    assert run_example(name, SOFTUB_PATH=path).endswith("as one process\n")
