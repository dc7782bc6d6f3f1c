"""The example's disk and driver, against the file behind them."""

import errno
import random
import runpy
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
from support.examples import EXAMPLES
from support.manual import examples
from support.models import serve
from support.processes import Process, run_script

from softub.hostdev import scan

example = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "block_device.py")))
BLOCKS = 2048


def disk_at(path):
    return example.Disk(path)


@pytest.fixture
def image(tmp_path):
    path = tmp_path / "disk.img"
    path.write_bytes(random.Random(1).randbytes(BLOCKS * 512))
    return path


def exercise(host, image):
    chance = random.Random(2)
    expected = bytearray(image.read_bytes())
    (function,) = scan(host, class_code=0x01)
    with closing(example.DiskDriver(function, depth=4)) as driver:
        assert driver.blocks == BLOCKS
        for blocks in 1, 127, 128, 129, 1000, 3:
            first = chance.randrange(BLOCKS - blocks + 1)
            data = chance.randbytes(512 * blocks)
            driver.write(first, data)
            expected[512 * first : 512 * first + len(data)] = data
            assert image.read_bytes() == expected
        driver.flush()
        with image.open("r+b") as file:
            file.write(b"changed behind its back")
        assert driver.read(0, BLOCKS) == image.read_bytes() != expected


def test_the_disk_in_virtual_time(virtual, image):
    with disk_at(image).serve(virtual.open("host1")):
        exercise(virtual.open("host0"), image)


def test_the_disk_in_another_process(live, image):
    with Process() as process, live.open("host0") as host:
        process.make(serve, disk_at, image, fabric=live.name, node="host1")
        exercise(host, image)


def test_bad_commands_fail_alone_and_leave_the_file(virtual, image):
    before = image.read_bytes()
    with disk_at(image).serve(virtual.open("host1")):
        driver = example.DiskDriver(scan(virtual.open("host0"))[0])
        address = driver.disk.map(bytes(1024), "r").address
        for command, code in [
            ((example.WRITE, 2, BLOCKS - 1, address), errno.EINVAL),
            ((example.WRITE, 3, 0, address), errno.EFAULT),
            ((example.READ, 1, 0, address), errno.EFAULT),
            ((9, 0, 0, 0), errno.EOPNOTSUPP),
        ]:
            with pytest.raises(OSError, match=f"Errno {code}"):
                driver.run([command])
        with pytest.raises(ValueError, match="whole blocks"):
            driver.write(0, b"short")
        assert driver.read(0, BLOCKS) == image.read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [[], ["--virtual"]])
def test_the_example_runs(arguments):
    command = [sys.executable, EXAMPLES / "block_device.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("the bytes that were written\n")


@pytest.mark.parametrize("start", ["softub.sim.start", "softub.fabric.start"])
def test_the_manual_runs(start):
    (source,) = examples("docs/guides/host-device.md")
    done = run_script(source.replace("softub.sim.start", start))
    assert (done.returncode, done.stderr, done.stdout) == (0, "", "0x352441c2\n")
