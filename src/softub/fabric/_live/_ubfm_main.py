"""The UBFM's process: it waits its turn to lead, and then manages the fabric through its part.

| From the part           | To the part                                       |
| the plan                | "leads": false while it waits, true once it does  |
|                         | with false, any "problem" with the store          |
| "packets", in hex       | "packets"                                         |
| "request", with an "id" | "reply", with that "id"                           |
|                         | an "error", just before it exits                  |
"""

import os
import time
from contextlib import closing
from functools import partial

from softub._base import SECOND, InvalidSetting
from softub._coord import Connection, Disconnected, StoreError, Url, parent
from softub._core import Key
from softub.fabric._live._plan import Plan, now
from softub.fabric._requests import Reply
from softub.fabric._ubfm._manager import Manager
from softub.fabric._ubfm._policy import Policy
from softub.fabric._ubfm._store import NotLeader, Store

# Seconds. A predecessor's lock goes with its process, so only another fabric holds one this long.
_LOCK_WAIT = 2.0
_CAMPAIGN_EVERY = 0.5
# Less than its lease, so that a deposed UBFM stops before it can undo its successor's work.
_CONFIRM_EVERY = 1.0
# Across hosts a report may be lost with its trunk, so the fabric is also surveyed unasked.
_SWEEP = 10 * SECOND


def _run(part: Connection, plan: Plan) -> None:
    holder = f"{plan.part or plan.name} {os.getpid()}"
    try:
        with closing(_open_store(plan)) as store:
            _campaign(part, plan, store, holder)
            _manage(part, plan, store, holder)
    except Disconnected:
        plan.remove_scratch()


def _open_store(plan: Plan) -> Store:
    if plan.part is None:
        return Store(Url.parse(plan.store), durable=plan.scratch is None)
    return Store(Url.parse(plan.store), plan.shared_name, Key.read(plan.key))


def _campaign(part: Connection, plan: Plan, store: Store, holder: str) -> None:
    if plan.part is None:
        if not store.lead(holder, _LOCK_WAIT):
            raise InvalidSetting(
                f"the store {plan.store} is in use by another fabric; stop that one, or choose "
                "another file"
            )
        return
    while True:
        try:
            if store.lead(holder, 0):
                return
            part.send({"leads": False})
        except StoreError as error:
            part.send({"leads": False, "problem": str(error)})
        part.poll(_CAMPAIGN_EVERY)


def _manage(part: Connection, plan: Plan, store: Store, holder: str) -> None:
    sweep = None if plan.part is None else _SWEEP
    manager = Manager(Policy.of(plan.topology), store, timeout=plan.response_timeout, sweep=sweep)

    def answer(number: int, reply: Reply) -> None:
        if "ubfm" in reply:
            reply["ubfm"] |= {"pid": os.getpid(), "part": plan.part}
        part.send({"id": number, "reply": reply})

    # Requests stay with the part until the first survey is done, since `describe` does not wait.
    manager.submit({"op": "settle"}, lambda _: part.send({"leads": True}))
    confirmed = time.monotonic()
    while True:
        if packets := manager.advance(now()):
            part.send({"packets": [packet.hex() for packet in packets]})
        wait = _CONFIRM_EVERY
        if manager.deadline is not None:
            wait = min(wait, (manager.deadline - now()) / SECOND)
        message = part.poll(wait)
        if plan.part is not None and time.monotonic() - confirmed >= _CONFIRM_EVERY:
            confirmed = time.monotonic()
            if store.leader() != holder:
                raise NotLeader("the UBFM lost its lease")
        # All that has arrived comes before any timeout.
        while message is not None:
            for packet in message.get("packets", ()):
                manager.receive(bytes.fromhex(packet))
            if "request" in message:
                manager.submit(message["request"], partial(answer, message["id"]))
            message = part.poll(0)


if __name__ == "__main__":
    with parent() as connection:
        _run(connection, Plan.read(connection.receive()))
