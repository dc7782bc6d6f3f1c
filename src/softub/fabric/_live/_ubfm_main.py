"""The UBFM's process: it waits its turn to lead, and then manages the fabric through its part.

| From the part           | To the part                                       |
| the plan                | "leads": false while it waits, true once it does  |
|                         | with false, any "problem" with the store          |
| "packets", in hex       | "packets"                                         |
| "request", with an "id" | "reply", with that "id"                           |
|                         | an "error", as its last word                      |
"""

import os
import socket
import time
from contextlib import closing, suppress
from functools import partial

from softub._base import Error, InvalidSetting, NotLeader
from softub._coord import StoreError, Url
from softub._core import Key
from softub.fabric._fabric import SECOND
from softub.fabric._live import _wire
from softub.fabric._live._plan import Plan, now
from softub.fabric._requests import Reply
from softub.fabric._ubfm._manager import Manager
from softub.fabric._ubfm._policy import Policy
from softub.fabric._ubfm._store import Store

# Seconds. A predecessor's lock goes with its process, so only another fabric holds one this long.
_LOCK_WAIT = 2.0
_CAMPAIGN_EVERY = 0.5
# Less than its lease, so that a deposed UBFM stops before it can undo its successor's work.
_CONFIRM_EVERY = 1.0
# Across hosts a report may be lost with its trunk, so the fabric is also surveyed unasked.
_SWEEP = 10 * SECOND


def main() -> None:
    line = _wire.Line(socket.socket(fileno=0))
    with suppress(ConnectionError, TimeoutError):
        if order := line.receive(_wire.PATIENCE):
            _run(line, Plan.read(order))


def _run(line: _wire.Line, plan: Plan) -> None:
    holder = f"{plan.part or plan.name} {os.getpid()}"
    try:
        with closing(_open_store(plan)) as store:
            _campaign(line, plan, store, holder)
            _manage(line, plan, store, holder)
    except Error as error:
        line.send(_wire.failure(error))
    except ConnectionError:
        plan.remove_scratch()


def _open_store(plan: Plan) -> Store:
    if plan.part is None:
        return Store(Url.parse(plan.store), durable=plan.scratch is None)
    return Store(Url.parse(plan.store), plan.shared_name, Key.read(plan.key))


def _campaign(line: _wire.Line, plan: Plan, store: Store, holder: str) -> None:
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
            line.send({"leads": False})
        except StoreError as error:
            line.send({"leads": False, "problem": str(error)})
        line.receive(_CAMPAIGN_EVERY)


def _manage(line: _wire.Line, plan: Plan, store: Store, holder: str) -> None:
    sweep = None if plan.part is None else _SWEEP
    manager = Manager(Policy.of(plan.topology), store, patience=plan.patience, sweep=sweep)

    def answer(number: int, reply: Reply) -> None:
        if "ubfm" in reply:
            reply["ubfm"] |= {"pid": os.getpid(), "part": plan.part}
        line.send({"id": number, "reply": reply})

    # Requests stay with the part until the first survey is done, since `describe` does not wait.
    manager.submit({"op": "settle"}, lambda _: line.send({"leads": True}))
    confirmed = time.monotonic()
    while True:
        if packets := manager.advance(now()):
            line.send({"packets": [packet.hex() for packet in packets]})
        wait = _CONFIRM_EVERY
        if manager.deadline is not None:
            wait = min(wait, (manager.deadline - now()) / SECOND)
        message = line.receive(wait)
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
            message = line.receive(0)


if __name__ == "__main__":
    main()
