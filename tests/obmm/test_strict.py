"""Strict mode shows the mistakes that coherent memory hides."""

import errno
import os
import resource
import signal

import pytest
from support import keepers, obmm
from support.obmm import NONE, PAGE, READ, WRITE

from softub._coord import _keeper

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_core_dumps():

    earlier = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (0, earlier[1]))
    yield
    resource.setrlimit(resource.RLIMIT_CORE, earlier)


def test_a_program_that_forgets_ownership_passes_until_it_is_strict(tmp_path):
    program = obmm.build(obmm.PROGRAMS / "forgetful.c", tmp_path)

    def run(strict, *arguments):
        result = obmm.run(program, *arguments, env=obmm.environment(obmm_strict=strict))
        return result.returncode, result.stdout, result.stderr

    assert run(0) == (0, "42\n", "")
    status, output, report = run(1)
    assert (status, output) == (0, "0\n")
    assert (
        "import 4 of host 'default' took PROT_READ at offsets 0x0 to 0x200000 while "
        "export 3 of host 'default' holds PROT_WRITE"
    ) in report
    assert run("abort")[:2] == (-signal.SIGABRT, "")
    assert run("abort", "careful") == (0, "42\n", "")


def test_an_access_without_the_right_is_explained_and_then_faults(on):
    number, _ = on("a").export()
    for held, words in [(NONE, "an access to"), (READ, "a store to")]:
        host = on("a", obmm_strict=1)
        view = host.view(number, held)
        with pytest.raises(EOFError):
            view.store(PAGE + 5, 1)
        name = "PROT_READ" if held else "PROT_NONE"
        assert host.said().startswith(
            f"softub: strict OBMM: {words} offset {PAGE + 5:#x} of /dev/obmm_shmdev1, where this "
            f"process holds {name}. First call obmm_set_ownership(fd, {view.address + PAGE:#x}, "
        )
        assert host.process.returncode == -signal.SIGSEGV or "AddressSanitizer" in host.said()


@slow
@pytest.mark.parametrize("path", ["direct", "wire"])
def test_only_rights_that_clash_are_reported(on, path):
    a, b, again = (on(host, path=path, obmm_strict=1) for host in "abb")
    number, desc = a.export()
    home, imported = a.view(number, READ), b.import_(*desc)
    away = b.view(imported, READ)
    home.own(NONE, 0, 2 * PAGE)
    away.own(WRITE, 0, 2 * PAGE)
    assert a.said() == b.said() == ""

    away.own(WRITE, 0, 3 * PAGE)
    assert (
        f"import 1 of host 'b' took PROT_WRITE at offsets {2 * PAGE:#x} to {3 * PAGE:#x} while "
        "export 1 of host 'a' holds PROT_READ"
    ) in b.said()
    away.store(2 * PAGE, 1)
    b.kill()
    again.unimport(imported)
    assert home.load(2 * PAGE) == 0
    home.own(NONE)
    home.own(WRITE)
    assert (home.load(2 * PAGE), a.said()) == (1, "")


@slow
def test_the_rights_of_a_dead_host_are_not_held_against_the_rest(on):
    a, b = on("a", obmm_strict=1, timeout=1), on("b", obmm_strict=1)
    number, desc = a.export()
    b.view(b.import_(*desc), WRITE)
    with _keeper.find("obmm-b") as keeper:
        keepers.end(keeper.pid, signal.SIGKILL)
    a.view(number, WRITE)
    assert a.said() == ""


@slow
def test_what_strict_mode_leaves_alone(on):
    a, lenient, misspelt = on("a", obmm_strict=1), on("a"), on("a", obmm_strict="yes please")
    number, desc = a.export()
    imported = a.import_(*desc)
    one, two = (a.view(n, WRITE, flags=os.O_RDWR | os.O_SYNC) for n in (number, imported))
    one.store(0, 3)
    assert (two.load(), a.said()) == (3, "")
    one.close()

    lenient.view(number, READ)
    a.view(number, READ)
    assert "goes unchecked" in a.said()
    with pytest.raises(OSError, match=os.strerror(errno.EINVAL)):
        misspelt.view(number)
