import json
import os
import signal
import sys

import pytest
from support import urma_programs
from support.captures import DISSECTOR, OUTBOUND, Pcapng
from support.examples import EXAMPLES

import softub
import softub.fabric

# Both ends exit with their devices open.
TWO_PROCESSES = """
import softub, subprocess, sys
device = softub.open()
if sys.argv[1:]:
    remote = device.import_segment(sys.argv[1])
    for _ in range(100):
        remote.write(b"from the child")
else:
    segment = device.alloc(64)
    subprocess.run([sys.executable, __file__, str(segment.grant())], check=True)
    print(bytes(segment.buffer[:14]).decode())
    sys.exit(7)
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "traffic.pcapng"


def test_a_program_and_its_child_in_order_of_time(cli, file, tmp_path):
    (tmp_path / "program.py").write_text(TWO_PROCESSES)
    process = cli.start(
        "capture", "-w", file.name, "--json", "--", sys.executable, "program.py", cwd=tmp_path
    )
    out, errors = process.communicate(timeout=60)
    assert (process.returncode, out) == (7, "from the child\n"), errors
    found = Pcapng(file)
    assert json.loads(errors)["packets"] == len(found.packets) > 400
    assert len(found.interfaces) == 2
    times = [packet.nanoseconds for packet in found.packets]
    assert times == sorted(times)
    assert file.stat().st_mode & 0o777 == 0o600
    assert sorted(os.listdir(tmp_path)) == ["program.py", file.name]


@pytest.mark.slow
def test_a_c_program(cli, file, tmp_path):
    program = urma_programs.build(tmp_path / "writer", [urma_programs.PROGRAMS / "write_once.c"])
    with softub.open() as home:
        ticket = home.alloc(8).grant()
        target = ticket.eid, ticket.id, ticket.token_value, ticket.address
        process = cli.start("capture", "-w", file, "--", program, *target)
        _, errors = process.communicate(timeout=60)
    found = Pcapng(file)
    assert (process.returncode, errors) == (
        0,
        f"{file}: {len(found.packets)} captured, 0 dropped.\n",
    )
    assert any(b"from C." in p.bytes for p in found.on(found.interfaces[0], OUTBOUND))


@pytest.mark.slow
def test_a_scenario(cli, file, tmp_path):
    run = "sim", "run", EXAMPLES / "incast.toml", "--out", tmp_path, "--no-report"
    process = cli.start("capture", "-w", file, "-i", "spine0", "-c", 50, "--", *cli.command, *run)
    _, errors = process.communicate(timeout=60)
    assert process.returncode == 0, errors
    assert "50 captured, 0 dropped. It reached its limit" in errors
    assert Pcapng(file).interfaces == [f"spine0:{port}" for port in range(4)]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["interrupt", "count", "duration", "down"])
def test_a_running_fabric(cli, file, ending):
    name = f"capture-{os.getpid()}"
    options = {"count": ("-c", 3), "duration": ("--duration", 0.1)}.get(ending, ())
    with softub.fabric.start("clos:hosts=2,leaves=1,spines=1", name=name) as fabric:
        process = cli.start("capture", "-w", file, "--fabric", name, "--json", *options)
        assert process.stderr.readline().startswith("Capturing on")
        user, home = fabric.open("host0"), fabric.open("host1")
        user.import_segment(home.alloc(8).grant()).write(b"captured")
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        if ending == "down":
            fabric.close()
        out, errors = process.communicate(timeout=60)
    assert (process.returncode, errors) == (0, "")
    assert json.loads(out)["packets"] == len(Pcapng(file).packets)
    assert json.loads(out)["full"] == (ending == "count")
    assert options or b"captured" in file.read_bytes()


@pytest.mark.slow
def test_refusals(cli, file):
    assert "no fabric named" in cli.failure("capture", "-w", file, "--fabric", f"no-{os.getpid()}")
    assert "needs a file" in cli.failure("capture", "-w", "-", "true", status=2)
    assert "leave the" in cli.failure("capture", "-w", file, "--duration", 1, "true", status=2)
    assert "size" in cli.failure("capture", "-w", file, "--size", "big", "true")
    assert "No such file" in cli.failure("capture", "-w", file / "below", "true")
    assert not file.exists()
    assert "opened no device" in cli.start("capture", "-w", file, "true").communicate()[1]
    opens = [sys.executable, "-c", "import softub.sim; softub.sim.start('star:hosts=32')"]
    words = cli.start("capture", "-w", file, "--size", "4KiB", *opens).communicate()[1]
    assert words.endswith("It reached its limit of packets or size.\n")


@pytest.mark.slow
def test_a_program_that_cannot_run_leaves_the_earlier_capture(cli, file, tmp_path):
    with softub.open(capture=file) as user, softub.open() as home:
        user.import_segment(home.alloc(8).grant()).write(b"earlier")
    earlier, script = file.read_bytes(), tmp_path / "job.py"
    script.touch(0o644)
    assert "not on PATH" in cli.failure("capture", "-w", file, "pyton", status=127)
    assert "Permission denied" in cli.failure("capture", "-w", file, script, status=126)
    assert file.read_bytes() == earlier
    assert b"earlier" in earlier


def test_the_dissectors_path(cli):
    assert cli.output("dissector") == f"{DISSECTOR}\n"
    assert DISSECTOR.is_file()
