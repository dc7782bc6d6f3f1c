"""What a program that was built for hardware relies on: layouts, names, errors and files."""

import platform
import re
import sys
from pathlib import Path

import pytest
from support import keepers, obmm
from support.processes import wait_until
from support.urma_programs import LIB

LAYOUTS = {
    ("obmm_mem_desc", 64): "addr 0 length 8 seid 16 deid 32 tokenid 48 scna 52 dcna 56 "
    "priv_len 60 priv 62",
    ("obmm_preimport_info", 72): "pa 0 length 8 base_dist 16 numa_id 20 seid 24 deid 40 scna 56 "
    "dcna 60 priv_len 64 priv 66",
    ("obmm_switch_import_target", 56): "pa 0 scna 8 dcna 12 seid 16 deid 32 base_dist 48",
    ("obmm_switch_export_target", 144): "size 0 node_count 128 export_flags 136",
}
CONSTANTS = {
    "INVALID_MEMID": 0,
    "MAX_LOCAL_NUMA_NODES": 16,
    "MAX_PRIV_LEN": 512,
    "MAX_VENDOR_LEN": 128,
    "EXPORT_FLAG_MASK": 3,
    "IMPORT_FLAG_MASK": 7,
    "UNEXPORT_FLAG_MASK": 0,
    "EXPORT_FLAG_ALLOW_MMAP": 1,
    "EXPORT_FLAG_FAST": 2,
    "IMPORT_FLAG_ALLOW_MMAP": 1,
    "IMPORT_FLAG_PREIMPORT": 2,
    "IMPORT_FLAG_NUMA_REMOTE": 4,
    "SWITCH_FLAG_KEEP_OLD_ALIVE": 1,
    "MMAP_FLAG_HUGETLB_PMD": 1 << 63,
    "MMAP_FLAG_HUGETLB_PUD": 1 << 62,
    "MMAP_FLAG_SWITCH_OLD": 1 << 61,
    "MMAP_FLAG_SWITCH_NEW": 1 << 60,
    "SWITCH_STATE_IDLE": 0,
    "SWITCH_STATE_STRANDED": 4,
}
FUNCTIONS = (
    "export export_useraddr import unexport unimport preimport unpreimport set_ownership "
    "query_memid_by_pa query_pa_by_memid switch_begin_import switch_begin_export switch_end"
)
EXAMPLE = Path(__file__).parents[2] / "examples/obmm_hello.c"
BUILDS = {
    "pkg-config": f'eval "cc {EXAMPLE} -o hello $(pkg-config --cflags --libs obmm)"',
    "cmake": "cmake . >&2 && cmake --build . >&2",
}


@pytest.fixture(scope="module")
def conformance(tmp_path_factory):
    return obmm.build(obmm.PROGRAMS / "conformance.c", tmp_path_factory.mktemp("obmm"))


def test_structs_and_constants(tmp_path):
    facts = [f"OBMM_{name} == {value}UL" for name, value in CONSTANTS.items()]
    for (name, size), fields in LAYOUTS.items():
        facts += [f"sizeof(struct {name}) == {size}", f"_Alignof(struct {name}) == 8"]
        for field, offset in re.findall(r"(\w+) (\d+)", fields):
            facts.append(f"offsetof(struct {name}, {field}) == {offset}")
    source = tmp_path / "layout.c"
    checks = "".join(f'_Static_assert({fact}, "{fact}");\n' for fact in facts)
    source.write_text(f"#include <libobmm.h>\n{checks}")
    obmm.build(source, tmp_path, "-c", "-std=c11", "-pedantic")


def test_the_library_has_its_name_and_its_functions_only():
    listing = obmm.run("readelf", "-dW", "--dyn-syms", LIB / "libobmm.so").stdout
    assert "soname: [libobmm.so.1]" in listing
    defined = re.findall(r"FUNC +GLOBAL +DEFAULT +\d+ (\w+)", listing)
    assert sorted(defined) == sorted(f"obmm_{name}" for name in FUNCTIONS.split())


@pytest.mark.parametrize(
    ("path", "strict", "userfaultfd"),
    [
        ("direct", 0, 1),
        ("wire", 0, 1),
        ("wire", 0, 0),
        pytest.param("direct", 1, 1, marks=pytest.mark.slow),
    ],
)
def test_calls_and_devices(conformance, path, strict, userfaultfd):
    env = obmm.environment(path=path, obmm_strict=strict, userfaultfd=userfaultfd)
    result = obmm.run(conformance, env=env)
    assert result.stdout == "passed\n", result.stderr


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs the trap flag")
def test_a_handler_may_make_a_call_at_any_instruction_of_another(tmp_path):
    program = obmm.build(obmm.PROGRAMS / "interrupted.c", tmp_path)
    result = obmm.run(program, env=obmm.environment())
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > 100


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.parametrize(
    "flags", ["-fsanitize=address,undefined", "-O2 -D_FORTIFY_SOURCE=2 -D_FILE_OFFSET_BITS=64"]
)
def test_other_builds_of_a_program(tmp_path, flags):
    program = obmm.build(obmm.PROGRAMS / "conformance.c", tmp_path, *flags.split())
    result = obmm.run(*obmm.SOFTUB_RUN, "--path", "wire", "--", program)
    assert result.stdout == "passed\n", result.stderr


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.parametrize("tool", BUILDS)
def test_the_example(tmp_path, tool):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.20)\nproject(hello C)\nfind_package(obmm REQUIRED)\n"
        f"add_executable(hello {EXAMPLE})\ntarget_link_libraries(hello obmm::obmm)\n"
    )
    steps = re.findall(r"SOFTUB_OBMM_HOST=.*", EXAMPLE.read_text())
    script = [f"PATH={Path(sys.executable).parent}:$PATH", f"command -v {tool} >&2 || exit 77"]
    script += ['eval "$(softub env)"', BUILDS[tool], *steps]
    result = obmm.run("sh", "-ec", "\n".join(script), cwd=tmp_path)
    if result.returncode == 77:
        pytest.skip(f"needs {tool}")
    assert result.stdout == "exported as 1\nhello from another host\n", result.stderr
    wait_until(lambda: not keepers.names())


def test_programs_that_never_load_the_library_use_its_files(on):
    host = on("a")
    view = host.view(host.export()[0], obmm.WRITE)
    view.store(0, ord("!"))
    script = f"""
        cat /sys/devices/obmm/obmm_shmdev*/type
        ls /sys/devices/obmm
        ls -l /dev/obmm_shmdev1 | cut -c1-10
        {sys.executable} -Sc 'import mmap; print(mmap.mmap(3, 4096)[:1])' 3<>/dev/obmm_shmdev1
    """
    result = obmm.run("sh", "-ec", script, env=obmm.environment(obmm_host="a"))
    assert (result.stdout, result.stderr) == ("export\nobmm_shmdev1\ncrw-------\nb'!'\n", "")


def test_other_programs_start_no_keeper_and_keep_their_files(tmp_path):
    script = "umask 27; echo kept > obmm_shmdev1; cat obmm_shmdev1; stat -c %A obmm_shmdev1"
    result = obmm.run("sh", "-ec", script, env=obmm.environment(), cwd=tmp_path)
    assert (result.stdout, keepers.names()) == ("kept\n-rw-r-----\n", [])


def test_the_wait_for_a_keeper_follows_the_timeout_in_any_unit(tmp_path):
    program = obmm.build(obmm.PROGRAMS / "timeout.c", tmp_path)
    for timeout, seconds in {"2": 2, "1.5s": 2, "2000ms": 2, "2500000 US": 3}.items():
        done = obmm.run(program, env=obmm.environment(timeout=timeout))
        assert (done.stdout, done.stderr) == (f"{30 + 6 * seconds}\n", "")
