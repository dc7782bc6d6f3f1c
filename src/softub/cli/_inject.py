"""`softub inject`: make a running program's devices fail."""

import json
from typing import Annotated

from typer import Argument

from softub import _core
from softub._base import eid_text
from softub.cli._failure import Failure, usage_errors
from softub.cli._options import JsonOption


def inject(
    pid: Annotated[int, Argument(metavar="PID", min=1, help="A C or Python program on softub.")],
    rules: Annotated[
        str, Argument(metavar="RULES", help="As in status=ack_timeout,after=100, or none.")
    ],
    as_json: JsonOption = False,
) -> None:
    """Make the devices of a running program fail on demand.

    Rules are separated by semicolons, and add to those that are waiting; none removes those.
    """
    with usage_errors():
        eids = [eid_text(eid) for eid in _core.inject_into(pid, rules)]
    if not eids:
        raise Failure(
            f"process {pid} has no softub device of this user; wait until it has opened one, or "
            "start it with SOFTUB_INJECT set"
        )
    lines = (f"injected into {eid}" for eid in eids)
    print(json.dumps({"pid": pid, "eids": eids}) if as_json else "\n".join(lines))
