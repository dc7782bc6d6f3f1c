import json
import re
import signal
import sys

import pytest

SHORT = ("--duration=0.1", "--threads=3", "--batch_size=5", "--block_size=1001")


@pytest.mark.parametrize(
    "options",
    [("--operation=write", "--path=wire", "--device_name=a,b"), ("--managed",)],
    ids=["wire write", "managed read"],
)
def test_it_starts_its_own_target(cli, options):
    result = json.loads(cli.output("perf", "transfer", *SHORT, *options, "--json"))

    assert result["verified"]
    assert result["batch_count"] >= 3
    moved = result["batch_count"] * 5 * 1001
    assert result["bytes_per_second"] == pytest.approx(moved / result["duration"])


@pytest.mark.slow
def test_it_takes_the_command_lines_of_transfer_engine_bench(cli):
    common = "perf", "transfer", "--metadata_server=P2PHANDSHAKE", "--protocol=tcp"
    target = cli.start(
        *common, "--mode=target", "--local_server_name=localhost", "--buffer_size=1M"
    )
    initiator = *common, "--mode=initiator", target.stdout.readline().split()[-1]

    out = cli.output(*initiator, *SHORT, "--report_unit=Mb", "--report_precision=1")
    assert re.match(r"Test completed: duration \S+, batch count \d+, throughput \d+\.\d Mb/s", out)
    assert "not inside one buffer" in cli.failure(*initiator, "--threads=1")

    target.send_signal(signal.SIGINT)
    assert "interrupted" in cli.last_words(target, -signal.SIGINT)


@pytest.mark.slow
def test_it_notices_bytes_that_did_not_move(cli):
    cli.sabotage(
        "engine = softub.transfer.TransferEngine\n"
        "real = engine.batch_transfer_sync\n"
        "engine.batch_transfer_sync = lambda self, name, a, b, n, *more: "
        "real(self, name, a[:4], b[:4], n[:4], *more)"
    )
    assert "buffers differ" in cli.failure("perf", "transfer", *SHORT)


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--block_size=big", "--buffer_size=1K", "--report_unit=TB"])
def test_a_bad_option_is_named(cli, option):
    assert option.partition("=")[0] in cli.failure("perf", "transfer", option, status=2)


@pytest.mark.unsanitized
def test_run_gives_a_program_our_engine_under_mooncakes_name(cli):
    program = "from mooncake.engine import TransferEngine; print(TransferEngine.__module__)"
    out = cli.output("run", "--mooncake", "--", sys.executable, "-c", program)
    assert out == "softub.transfer\n"
