"""`softub inject`: make a running program's devices fail."""

import json

from softub import InvalidSetting
from softub._base import eid_text
from softub._core import inject_into
from softub.cli._failure import BadUsage, Failure


def inject(pid: int, rules: str, as_json: bool) -> None:
    try:
        eids = [eid_text(eid) for eid in inject_into(pid, rules)]
    except InvalidSetting as error:
        raise BadUsage(str(error)) from None
    if not eids:
        raise Failure(
            f"process {pid} has no softub device of this user; wait until it has opened one, or "
            "start it with SOFTUB_INJECT set"
        )
    if as_json:
        print(json.dumps({"pid": pid, "eids": eids}))
    else:
        for eid in eids:
            print(f"injected into {eid}")
