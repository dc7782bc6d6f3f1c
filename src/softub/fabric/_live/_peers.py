"""Calls between the parts of a fabric. A fabric on one host has no others, and no etcd."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from contextlib import suppress

from softub._base import LimitReached
from softub._coord import Message, StoreError, checked, failure, in_background
from softub._core import Key
from softub.fabric._live._plan import Plan
from softub.fabric._requests import Reply, Request

# Tasks in progress for other parts. More go unanswered.
MAX_TASKS = 1024
# Seconds.
_RENEW_EVERY = 1.0
_POLL_EVERY = 0.5
_TASK_WAIT = 60.0


class Peers:
    """`do` carries out a task for another part. Calls to etcd block, so threads make them."""

    def __init__(self, plan: Plan, key: Key, do: Callable[[Message], Awaitable[Message]]) -> None:
        self._part = plan.part
        self._do = do
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Message]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._mailbox = None
        if plan.part is not None:
            from softub.fabric._live._mailbox import Mailbox

            self._mailbox = Mailbox(plan, plan.part, key)

    async def join(self) -> None:
        if self._mailbox is None:
            return
        await asyncio.to_thread(self._mailbox.join)
        loop = asyncio.get_running_loop()

        def deliver(message: Message) -> None:
            # The loop may have closed.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(self._receive, message)

        in_background(self._mailbox.listen, deliver)

    async def stay(self) -> None:
        """Keep this part on the list of those that run, until cancelled."""
        while True:
            await asyncio.sleep(_RENEW_EVERY)
            if self._mailbox is not None and self._mailbox.address:
                with suppress(StoreError):
                    await asyncio.to_thread(self._mailbox.renew)

    async def leave(self) -> None:
        if self._tasks:
            # One of them may be answering the command to stop.
            await asyncio.wait(self._tasks, timeout=_POLL_EVERY)
        if self._mailbox is not None:
            await asyncio.to_thread(self._mailbox.leave)

    async def running(self) -> dict[str, int]:
        """The address of each other part that runs."""
        return {} if self._mailbox is None else await asyncio.to_thread(self._mailbox.others)

    async def call(self, part: str, task: Message) -> Message | None:
        """None if that part is not running, or stops before it answers."""
        address = (await self.running()).get(part)
        if self._mailbox is None or address is None:
            return None
        number, ours = next(self._numbers), self._mailbox.address
        answer = self._waiting[number] = asyncio.Future()
        try:
            message = {"id": number, "task": task, "from": [self._part, ours]}
            await asyncio.to_thread(self._mailbox.send, part, address, message)
            while True:
                await asyncio.wait([answer], timeout=_POLL_EVERY)
                gone = not answer.done() and (await self.running()).get(part) != address
                if answer.done():
                    return checked(answer.result())
                if gone or self._mailbox.address != ours:
                    return None
        finally:
            del self._waiting[number]

    async def call_all(self, task: Message) -> list[Message]:
        replies = await asyncio.gather(*(self.call(part, task) for part in await self.running()))
        return [reply for reply in replies if reply is not None]

    async def ask_leader(self, request: Request) -> Reply | None:
        """None unless another part's UBFM leads, and answers."""
        if self._mailbox is None or not (holder := await asyncio.to_thread(self._mailbox.leader)):
            return None
        call = asyncio.ensure_future(
            self.call(holder.split()[0], {"op": "ask", "request": request})
        )
        try:
            # A UBFM that hangs loses its lease, while its part goes on waiting for it.
            while not (await asyncio.wait([call], timeout=_POLL_EVERY))[0]:
                if await asyncio.to_thread(self._mailbox.leader) != holder:
                    return None
            return (call.result() or {}).get("reply")
        finally:
            call.cancel()

    def _receive(self, message: Message) -> None:
        match message:
            case {"id": int(number), "answer": dict(answer)}:
                if (future := self._waiting.get(number)) and not future.done():
                    future.set_result(answer)
            case {"id": int(number), "task": dict(task), "from": [str(part), int(address)]}:
                if len(self._tasks) < MAX_TASKS:
                    serving = asyncio.create_task(self._serve(task, number, part, address))
                    self._tasks.add(serving)
                    serving.add_done_callback(self._tasks.discard)

    async def _serve(self, task: Message, number: int, part: str, address: int) -> None:
        assert self._mailbox is not None
        # The caller has a deadline of its own.
        with suppress(StoreError, TimeoutError):
            answer = await asyncio.wait_for(self._do(task), _TASK_WAIT)
            try:
                await asyncio.to_thread(
                    self._mailbox.send, part, address, {"id": number, "answer": answer}
                )
            except LimitReached as error:
                refusal = {"id": number, "answer": failure(error)}
                await asyncio.to_thread(self._mailbox.send, part, address, refusal)
