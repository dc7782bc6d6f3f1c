"""The options of `softub perf transfer`, which are spelled as transfer_engine_bench's."""

import json
import math
from dataclasses import asdict
from typing import Annotated, Any, Literal

from typer import Option

from softub._core import LOOPBACK, Settings
from softub.cli._deadlines import with_short_timeout
from softub.cli._failure import BadUsage
from softub.cli._options import JsonOption, command_group, device_options
from softub.cli._passwords import restore_password
from softub.cli._perftest._plan import size_option

app = command_group(add_completion=False)

_UNITS = {
    f"{prefix}{unit}": base**power / divisor
    for power, prefix in enumerate("KMG", 1)
    for unit, base, divisor in (("B", 1000, 1), ("iB", 1024, 1), ("b", 1000, 8))
}

Mode = Literal["initiator", "target"]
Operation = Literal["read", "write"]


def _flag(name: str, metavar: str, text: str, **options: Any) -> Any:
    spellings = dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}"))
    return Option(*spellings, metavar=metavar, help=text, **options)


@app.command()
@device_options("path", "key", "trusted", "faults")
def transfer(
    mode: Annotated[Mode, Option(help="A target serves until it is interrupted.")] = "initiator",
    segment_id: Annotated[
        str | None, _flag("segment_id", "NAME", "The target.  [default: one that it starts]")
    ] = None,
    metadata_server: Annotated[
        str,
        _flag(
            "metadata_server",
            "URL",
            "Or etcd://HOST:PORT, or redis://HOST:PORT.",
            callback=restore_password,
        ),
    ] = "P2PHANDSHAKE",
    local_server_name: Annotated[
        str, _flag("local_server_name", "HOST", "This engine's address and name.")
    ] = LOOPBACK,
    device_name: Annotated[str, _flag("device_name", "NAMES", "With commas between.")] = "",
    protocol: Annotated[str, _flag("protocol", "NAME", "Accepted, and changes nothing.")] = "ub",
    operation: Annotated[Operation, Option(help="What the initiator does.")] = "read",
    buffer_size: Annotated[
        str | None,
        _flag("buffer_size", "BYTES", "A target's memory.  [default: 1GiB, or what the run uses]"),
    ] = None,
    block_size: Annotated[str, _flag("block_size", "BYTES", "Of each request.")] = "64K",
    batch_size: Annotated[
        int, _flag("batch_size", "N", "Requests in each call.", min=1, max=1 << 20)
    ] = 128,
    threads: Annotated[int, _flag("threads", "N", "Callers.", min=1, max=1024)] = 12,
    duration: Annotated[float, _flag("duration", "SECONDS", "How long it runs.")] = 10,
    report_unit: Annotated[str, _flag("report_unit", "UNIT", f"{', '.join(_UNITS)}.")] = "GB",
    report_precision: Annotated[
        int, _flag("report_precision", "N", "Decimal places.", min=0, max=12)
    ] = 2,
    managed: Annotated[
        bool, Option("--managed", help="Use managed buffers instead of registered memory.")
    ] = False,
    *,
    settings: Settings,
    as_json: JsonOption = False,
) -> None:
    """Measure the transfer engine, as Mooncake's transfer_engine_bench does."""
    from softub.cli._perftest import _transfer

    if not 0 < duration < math.inf:
        raise BadUsage(f"--duration must be a positive number of seconds, not {duration:g}")
    if report_unit not in _UNITS:
        raise BadUsage(f"--report_unit must be one of {', '.join(_UNITS)}, not {report_unit!r}")
    block = size_option(block_size, "--block_size")
    size = None if buffer_size is None else size_option(buffer_size, "--buffer_size")

    settings = with_short_timeout(settings)
    end = _transfer.End(local_server_name, metadata_server, device_name, managed, settings)
    if mode == "target":
        _transfer.serve(end, size or 1 << 30, as_json)
        return
    load = _transfer.Load(operation, block, batch_size, threads, duration)
    if size is not None and size < load.nbytes:
        raise BadUsage(
            f"--buffer_size must hold --block_size x --batch_size x --threads, which is "
            f"{load.nbytes:,} bytes"
        )
    seconds, batches = _transfer.measure(end, load, segment_id)
    rate = batches * batch_size * block / seconds
    if as_json:
        figures = {"duration": seconds, "batch_count": batches, "bytes_per_second": rate}
        print(json.dumps(asdict(load) | figures | {"verified": True}))
    else:
        throughput = f"{rate / _UNITS[report_unit]:.{report_precision}f} {report_unit}/s"
        print(
            f"Test completed: duration {seconds:.2f}, batch count {batches}, "
            f"throughput {throughput}\nThe bytes were checked."
        )
