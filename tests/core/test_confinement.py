"""Without root, without process_vm_writev, and in a container's small /dev/shm."""

import ctypes
import os
import subprocess
import zlib
from pathlib import Path

import pytest
from support import namespaces
from support.confinement import forbid
from support.homes import Home, pattern
from support.processes import wait_until
from support.users import User

import softub

SIZE = (5 << 20) + 1
NOBODY = 65534
PR_SET_DUMPABLE = 4

libc = ctypes.CDLL(None, use_errno=True)
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to change user")


def become(uid, dumpable=True):
    pattern(1)  # imports numpy.random, which this user may not be allowed to read
    os.setgroups([])
    os.setgid(uid)
    os.setuid(uid)
    # A process that its user started is dumpable, and one that dropped root is not.
    namespaces.checked(libc.prctl(PR_SET_DUMPABLE, int(dumpable), 0, 0, 0))


def as_user(process, uid, **options):
    process.call(become, uid, **options)
    return process


def forbid_process_vm(reads_too):
    forbid("process_vm_writev", *(["process_vm_readv"] if reads_too else []))
    assert libc.process_vm_writev(os.getpid(), None, 0, None, 0, 0) == -1


def mount_small(*folders):
    namespaces.unshare(namespaces.MOUNT)
    subprocess.run(["mount", "-n", "--make-rprivate", "/"], check=True)
    for folder in folders:
        subprocess.run(
            ["mount", "-n", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder], check=True
        )


def assert_works(home, user, size=SIZE):
    assert user.write_and_read_back(size - 8, 8) == zlib.crc32(pattern(size - 8))
    assert home.checksum(size - 8, 8) == zlib.crc32(pattern(size - 8))
    assert user.count(3) == [0, 1, 2]


@needs_root
@pytest.mark.parametrize("dumpable", [True, False])
def test_as_an_ordinary_user(spawn, path, memory, dumpable):
    lender, borrower = (as_user(spawn(), NOBODY, dumpable=dumpable) for _ in range(2))
    home = lender.make(Home, memory, SIZE)
    assert_works(home, borrower.make(User, home.grant(), path=path))
    assert borrower.make(User, home.grant("r"), path=path).read(8) == home.peek(8)


@needs_root
@pytest.mark.parametrize("uids", [(NOBODY, NOBODY - 1), (0, NOBODY), (NOBODY, 0)], ids=str)
def test_two_users_meet_only_on_the_wire(spawn, memory, uids):
    lender, borrower = (as_user(spawn(), uid) for uid in uids)
    home = lender.make(Home, memory, SIZE)
    user = borrower.make(User, home.grant())
    assert user.path() == ("wire", "the peer runs as another user")
    assert_works(home, user)
    with pytest.raises(softub.PathUnavailable, match="another user"):
        borrower.make(User, home.grant(), path="direct")


@pytest.mark.parametrize("reads_too", [True, False])
@pytest.mark.parametrize("when", ["before", "after"])
def test_with_process_vm_writev_forbidden(spawn, memory, when, reads_too):
    home, borrower = spawn().make(Home, memory, SIZE), spawn()
    if when == "before":
        borrower.call(forbid_process_vm, reads_too)
    user = borrower.make(User, home.grant(), path="direct")
    if when == "after":
        borrower.call(forbid_process_vm, reads_too)

    assert_works(home, user)

    assert (user.counters()["bytes_sent"] >= SIZE - 8) == (memory == "register")
    assert ("ring" in user.path()[1]) == (memory == "register")


@pytest.mark.usefixtures("hosts")
def test_with_a_small_dev_shm(spawn, path):
    size = 80 << 20
    lender, borrower = spawn(), spawn()
    for process in (lender, borrower):
        process.call(mount_small, "/dev/shm")
    home = lender.make(Home, "alloc", size)
    assert_works(home, borrower.make(User, home.grant(), path=path), size)


def test_sigkill_leaves_nothing_behind(hosts, spawn, path, memory):
    # Namespaces of their own keep what the rest of the machine does out of the count.
    folders = ["/dev/shm", "/run", "/var/tmp"]
    host, lender, borrower = hosts[0], spawn(), spawn()
    roots = []
    for process in (lender, borrower):
        host.adopt(process).call(mount_small, *folders)
        process.call(os.chdir, "/var/tmp")
        process.call(os.putenv, "TMPDIR", "/var/tmp")
        roots += [os.open(f"/proc/{process.pid}/root{folder}", os.O_RDONLY) for folder in folders]
    home = lender.make(Home, memory, SIZE)
    assert_works(home, borrower.make(User, home.grant(), path=path))
    tables = [Path(f"/proc/{host.pid}/net/{name}") for name in ("unix", "udp")]
    assert all(table.read_text().splitlines()[1:] for table in tables)

    lender.kill()
    borrower.kill()

    wait_until(lambda: not any(table.read_text().splitlines()[1:] for table in tables))
    for root in roots:
        assert os.listdir(root) == []
        os.close(root)
