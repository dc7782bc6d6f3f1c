"""`from mooncake.engine import TransferEngine`, with and without the switch."""

import pytest
from support.processes import run_script

pytestmark = pytest.mark.slow

ASK = "from mooncake.engine import TransferEngine; print(TransferEngine.__module__, flush=True)"


@pytest.fixture
def installed(tmp_path):
    """The environment of a process that has a package laid out like Mooncake's."""
    package = tmp_path / "mooncake"
    package.mkdir()
    (package / "__init__.py").write_text("from mooncake.buffer_pool import BufferPool")
    (package / "engine.py").write_text("class TransferEngine: pass")
    (package / "buffer_pool.py").write_text("import mooncake.store\nclass BufferPool: pass")
    (package / "store.py").write_text("class MooncakeDistributedStore: pass")
    return {"PYTHONPATH": str(tmp_path)}


@pytest.mark.parametrize("before", ["", "import mooncake"])
def test_it_reaches_children_and_leaves_mooncakes_other_modules(installed, before):
    script = f"""
        import subprocess, sys, softub.transfer
        {before}
        softub.transfer.replace_mooncake()
        {ASK}
        subprocess.run([sys.executable, "-c", "{ASK}"])
        from mooncake import BufferPool
        print(BufferPool.__module__)
        from mooncake import store
        print(store.MooncakeDistributedStore.__module__.partition(".")[0])
    """
    done = run_script(script, env=installed)
    modules = ["softub.transfer", "softub.transfer", "mooncake.buffer_pool", "softub"]
    assert done.stdout.split() == modules, done.stderr


def test_importing_softub_switches_nothing_and_switching_too_late_is_an_error(installed):
    script = f"import softub.transfer; {ASK}; softub.transfer.replace_mooncake()"
    done = run_script(script, env=installed)
    assert done.stdout == "mooncake.engine\n"
    assert "already been imported" in done.stderr
