"""liburma_common and libtpsa."""

import ctypes
import errno
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest

UNTOUCHED = 77
UNSIGNED = {
    "u8": ctypes.c_uint8,
    "u16": ctypes.c_uint16,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
}
NUMBERS = UNSIGNED | {"int": ctypes.c_int}


@pytest.fixture(scope="module")
def common(lib_dir: Path) -> ctypes.CDLL:
    library = ctypes.CDLL(str(lib_dir / "liburma_common.so.0"))
    library.ub_hugemalloc.argtypes = [ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]
    library.ub_hugemalloc.restype = ctypes.c_void_p
    library.ub_hugefree.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return library


def parse(common: ctypes.CDLL, kind: str, text: bytes | None) -> tuple[int, int]:
    value = NUMBERS[kind](UNTOUCHED)
    status = getattr(common, f"ub_str_to_{kind}")(text, ctypes.byref(value))
    return status, value.value


@pytest.mark.parametrize("kind", NUMBERS)
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"0", (0, 0)),
        (b"42", (0, 42)),
        (b"0x2a", (0, 42)),
        (b"052", (0, 42)),
        (None, (-errno.EINVAL, UNTOUCHED)),
        (b"", (-errno.ENOEXEC, UNTOUCHED)),
        (b"x", (-errno.ENOEXEC, UNTOUCHED)),
        (b"42k", (-errno.ENOEXEC, UNTOUCHED)),
        (b"42 ", (-errno.ENOEXEC, UNTOUCHED)),
        (b"%d" % 2**64, (-errno.EFAULT, UNTOUCHED)),
    ],
)
def test_numbers(common: ctypes.CDLL, kind: str, text: bytes | None, expected: tuple) -> None:
    assert parse(common, kind, text) == expected


@pytest.mark.parametrize("kind", UNSIGNED)
def test_unsigned_limits(common: ctypes.CDLL, kind: str) -> None:
    largest = 2 ** int(kind[1:]) - 1
    too_big = -errno.EFAULT if kind == "u64" else -errno.ERANGE
    assert parse(common, kind, b"%d" % largest) == (0, largest)
    assert parse(common, kind, b"%d" % (largest + 1)) == (too_big, UNTOUCHED)
    assert parse(common, kind, b"-1") == (-errno.EINVAL, UNTOUCHED)


def test_int_limits(common: ctypes.CDLL) -> None:
    for number in (-(2**31), 2**31 - 1):
        assert parse(common, "int", b"%d" % number) == (0, number)
    for number in (-(2**64), -(2**31) - 1, 2**31, 2**63 - 1):
        assert parse(common, "int", b"%d" % number) == (-errno.ERANGE, UNTOUCHED)
    assert parse(common, "int", b"%d" % 2**63) == (-errno.EFAULT, UNTOUCHED)


def test_bool(common: ctypes.CDLL) -> None:
    value = ctypes.c_bool()
    for text, expected in ((b"true", True), (b"false", False), (b"true", True)):
        assert common.ub_str_to_bool(text, ctypes.byref(value)) == 0
        assert value.value is expected
    for text in (None, b"", b"1", b"True", b"falsely"):
        assert common.ub_str_to_bool(text, ctypes.byref(value)) == -errno.EINVAL
        assert value.value is True


@pytest.mark.parametrize(("kind", "page"), [(0, 2 << 20), (1, 1 << 30)])
def test_hugemalloc_maps_pages_of_the_size_asked(common: ctypes.CDLL, kind: int, page: int) -> None:
    address = common.ub_hugemalloc(page, kind, None)
    if address is None:
        pytest.skip(f"the system has no free page of {page >> 20} MiB")
    mapping = Path("/proc/self/smaps").read_text().split(f"\n{address:x}-")[1]
    assert int(mapping.split("KernelPageSize:")[1].split()[0]) == page >> 10
    assert common.ub_hugefree(address, page) == 0


@pytest.mark.parametrize("kind", range(3))
def test_hugemalloc_fails_with_null(common: ctypes.CDLL, kind: int) -> None:
    assert common.ub_hugemalloc(0, kind, None) is None
    assert common.ub_hugemalloc(1 << 60, kind, None) is None


def test_hugefree_refuses_null(common: ctypes.CDLL) -> None:
    assert common.ub_hugefree(None, 2 << 20) == -errno.EINVAL


def test_cpu_mhz_turns_ticks_into_microseconds(build: Callable[..., Path], lib_dir: Path) -> None:
    program = build("clock", f"-L{lib_dir}", f"-Wl,-rpath,{lib_dir}", "-lurma_common")
    shortest, measured, longest = map(float, subprocess.check_output([program]).split())
    assert shortest * 0.995 < measured < longest * 1.005


def test_tpsa_finds_no_paths(lib_dir: Path) -> None:
    get_path_set = ctypes.CDLL(str(lib_dir / "libtpsa.so")).uvs_get_path_set
    eid, paths = bytes(16), ctypes.create_string_buffer(4096)
    assert get_path_set(eid, eid, 0, False, paths) == -errno.EOPNOTSUPP
    assert get_path_set(None, eid, 0, False, paths) == -errno.EINVAL


@pytest.mark.parametrize("name", ["liburma_common", "libtpsa"])
@pytest.mark.parametrize("suffix", ["so", "so.0"])
def test_each_name_is_a_real_file_with_the_soname(lib_dir: Path, name: str, suffix: str) -> None:
    path = lib_dir / f"{name}.{suffix}"
    assert not path.is_symlink()
    assert f"[{name}.so.0]" in subprocess.check_output(["readelf", "-d", path], text=True)
