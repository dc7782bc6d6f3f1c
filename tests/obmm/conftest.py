import itertools
from contextlib import ExitStack

import pytest
from support import keepers, obmm


@pytest.fixture(autouse=True)
def _keepers(tmp_path, monkeypatch):
    # Where a keeper that is killed leaves its folder.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with keepers.private_keepers():
        yield


@pytest.fixture(scope="session")
def puppet(tmp_path_factory):
    return obmm.build(obmm.PROGRAMS / "puppet.c", tmp_path_factory.mktemp("obmm"), "-O1")


@pytest.fixture
def on(_keepers, puppet, tmp_path):
    """Starts a `Puppet` on the host of that name, behind `prefix`, with these settings."""
    numbers = itertools.count()
    with ExitStack() as stack:

        def start(host, prefix=(), **settings):
            env = obmm.environment(obmm_host=host, **settings)
            errors = tmp_path / f"stderr{next(numbers)}"
            return stack.enter_context(obmm.Puppet([*prefix, puppet], env, errors))

        yield start
