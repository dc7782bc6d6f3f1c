"""`softub doctor`."""

import json
import shutil
import textwrap
from ipaddress import AddressValueError
from typing import Annotated

from typer import Option

from softub import _observe
from softub._base import count, eid_text
from softub._core import Settings, locate
from softub.cli._failure import BadUsage, Failure
from softub.cli._options import (
    IntervalOption,
    JsonOption,
    PidsOption,
    WatchedFabricOption,
    device_options,
)
from softub.cli._output import printable


@device_options(
    "address", "key", "trusted", "node", "name", "partition", fabric=WatchedFabricOption
)
def doctor(
    pids: PidsOption = None,
    peers: Annotated[
        list[str] | None,
        Option("--peer", metavar="EID", help="Also ping this device. It can be repeated."),
    ] = None,
    *,
    settings: Settings,
    machine: Annotated[bool, Option(help="Whether to try what the machine allows.")] = True,
    interval: IntervalOption = 1.0,
    since: Annotated[
        int, Option(metavar="SECONDS", min=1, help="How recently a lost peer counts as a fault.")
    ] = 60,
    as_json: JsonOption = False,
) -> None:
    """Check this machine, and find what is wrong with running devices and fabrics.

    It exits with 1 if it finds a fault. The options of a device are for the one that pings --peer.
    """
    eids = [_checked_eid(peer) for peer in peers or ()]
    steps = _observe.diagnose(pids, eids, settings, machine=machine, interval=interval, since=since)
    faults = sum(each.level == "fault" for findings in steps.values() for each in findings)
    if as_json:
        every = [{"step": step, **each._asdict()} for step in steps for each in steps[step]]
        print(json.dumps({"faults": faults, "findings": every}, indent=2))
    else:
        for step, findings in steps.items():
            if findings:
                print(step.capitalize())
            for each in findings:
                kind = f"{each.kind.replace('_', ' ')}: " if each.level == "fault" else ""
                level = each.level.upper() if kind else each.level
                _print_wrapped(f"  {level:7}", f"{kind}{each.subject}: {each.cause}")
                if each.next_step:
                    _print_wrapped(" " * 9, f"Next: {each.next_step}")
        if not faults:
            print("No fault found.")
    if faults:
        raise Failure(f"the doctor found {count(faults, 'fault')}")


def _checked_eid(text: str) -> str:
    try:
        return eid_text(locate(text.strip()))
    except AddressValueError:
        # The text is not repeated, since it may be a ticket.
        raise BadUsage("--peer takes an EID, as device.eid or ticket.eid gives it") from None


def _print_wrapped(lead: str, text: str) -> None:
    lines = textwrap.wrap(
        printable(text),
        max(40, min(100, shutil.get_terminal_size((100, 0)).columns)),
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )
    print("\n".join(lines))
