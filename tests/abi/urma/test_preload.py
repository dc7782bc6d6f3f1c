"""The preload shim answers for softub's devices, and changes nothing else."""

import ctypes.util
import errno
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import pytest

Build = Callable[..., Path]

LIBNL = ["-l:libnl-genl-3.so.200", "-l:libnl-3.so.200"]
NLE_INVAL = "-7"
NLE_OBJ_NOTFOUND = "-12"
MISSING = f"errno={errno.ENOENT}"


@pytest.fixture(scope="module")
def shim(lib_dir: Path) -> Path:
    return lib_dir / "libsoftub_preload.so"


@pytest.fixture(scope="module")
def realpath(build: Build) -> Path:
    return build("realpath")


@pytest.fixture(scope="module")
def netlink(build: Build) -> Path:
    if ctypes.util.find_library("nl-genl-3") is None:
        pytest.skip("needs libnl-genl-3")
    return build("netlink", *LIBNL)


def run(preload: Path | str, *command: Path | str, devices: str | None = None) -> list[str]:
    env = os.environ | {"LD_PRELOAD": str(preload)}
    env.pop("SOFTUB_DEVICES", None)
    if devices is not None:
        env["SOFTUB_DEVICES"] = devices
    return subprocess.check_output(command, env=env, text=True, timeout=30).splitlines()


def steps(lines: list[str]) -> dict[str, str]:
    return dict(line.split() for line in lines)


def entities(lines: list[str]) -> list[str]:
    return [value for name, value in steps(lines).items() if name.startswith("entity")]


@pytest.mark.parametrize(
    ("devices", "name"),
    [
        (None, "udma0"),
        ("", "udma0"),
        ("urma0,urma1", "urma0"),
        ("urma0,urma1", "urma1"),
        ("urma0:4,urma1:2", "urma0"),
        ("urma0:4,urma1:2", "urma1"),
        ("urma0, urma1 :2", "urma1"),
    ],
)
def test_devices_resolve(shim: Path, realpath: Path, devices: str | None, name: str) -> None:
    path = f"/sys/class/ubcore/{name}"
    assert run(shim, realpath, path, devices=devices) == [path] * 3


@pytest.mark.parametrize("name", ["udma0", "urma", "urma00", "urma0:4", "4", "urma1/device", ""])
def test_other_names_do_not_resolve(shim: Path, realpath: Path, name: str) -> None:
    path = f"/sys/class/ubcore/{name}"
    assert run(shim, realpath, path, devices="urma0:4,,urma1") == [MISSING] * 3


def test_other_paths_go_to_libc(shim: Path, realpath: Path, tmp_path: Path) -> None:
    (tmp_path / "link").symlink_to(tmp_path)
    assert run(shim, realpath, tmp_path / "link") == [str(tmp_path.resolve())] * 3
    assert run(shim, realpath, tmp_path / "absent") == [MISSING] * 3
    assert run(shim, realpath) == [f"errno={errno.EINVAL}"] * 3


def test_a_fortified_call_with_a_short_buffer_still_aborts(shim: Path, build: Build) -> None:
    with pytest.raises(subprocess.CalledProcessError) as failure:
        run(shim, build("realpath", "-DBUFFER_SIZE=8"), "/sys/class/ubcore/udma0")
    assert failure.value.returncode == -signal.SIGABRT


def test_programs_built_with_asan_run(shim: Path, build: Build) -> None:
    program = build("realpath", "-fsanitize=address")
    assert run(shim, program, "/sys/class/ubcore/udma0") == ["/sys/class/ubcore/udma0"] * 3
    assert run(shim, program, "/.") == ["/"] * 3


def test_the_shim_links_only_libc(shim: Path) -> None:
    dynamic = subprocess.check_output(["readelf", "-d", shim], text=True)
    assert set(re.findall(r"NEEDED.*\[(\w+)", dynamic)) <= {"libc", "libdl"}


def test_the_topology_holds_every_eid_on_the_command_line(shim: Path, netlink: Path) -> None:
    lines = run(shim, netlink, "-q", "fd00::7", "127.0.0.1", "0x7f000002", "12 monkeys")
    assert (steps(lines)["topology"], steps(lines)["nodes"]) == ("0", "1")
    eids = ["fd00::7", "::ffff:127.0.0.1", "::ffff:127.0.0.2"]
    assert entities(lines) == [f"{eid}={eid}" for eid in eids]


def test_the_topology_stops_when_full(shim: Path, netlink: Path) -> None:
    assert len(entities(run(shim, netlink, *map(str, range(300))))) == 256


def test_the_topology_holds_the_bonding_device(shim: Path, netlink: Path, build: Build) -> None:
    liburma = build("device_list", "-shared", "-fPIC")
    assert entities(run(f"{shim}:{liburma}", netlink)) == ["fe80::2=fe80::2"]


def test_bad_topology_requests_are_refused(shim: Path, netlink: Path) -> None:
    got = steps(run(shim, netlink))
    assert [got["bad_command"], got["bad_attribute"], got["bad_node"]] == [NLE_INVAL] * 3


@pytest.mark.parametrize("plugin", [False, True], ids=["linked", "loaded privately"])
def test_other_netlink_traffic_reaches_the_kernel(
    shim: Path, netlink: Path, build: Build, plugin: bool
) -> None:
    without_shim = steps(run("", netlink))
    if without_shim["kernel_after"] != NLE_OBJ_NOTFOUND:
        pytest.skip("the kernel offers no generic netlink")

    command = [netlink]
    if plugin:
        load = "import ctypes, sys; ctypes.CDLL(sys.argv[1], ctypes.RTLD_LOCAL).main()"
        command = [sys.executable, "-c", load, build("netlink", "-shared", "-fPIC", *LIBNL)]
    with_shim = steps(run(shim, *command))

    assert with_shim["topology"] == "0"
    assert with_shim.items() >= without_shim.items()
