"""A part from its start to its end."""

import asyncio
import logging
import os
import signal
from collections.abc import Coroutine
from contextlib import AsyncExitStack, ExitStack, suppress
from typing import Any

from softub._coord import Child, Connection, logging_to_stderr, parent
from softub.fabric._live._plan import Plan
from softub.fabric._live._server import accept_clients, claim_name
from softub.fabric._live._service import Service

# Seconds. A pipe cannot signal the starter's exit, since its forked children hold it open.
_POLL_EVERY = 0.25

_log = logging.getLogger("softub.fabric")


def run(ubfm: Child) -> None:
    with ExitStack() as stack, parent() as starter:
        plan = Plan.read(starter.receive())
        stack.callback(plan.remove_scratch)
        if plan.logs:
            stack.enter_context(logging_to_stderr(plan.logs))
        else:
            logging.disable(logging.WARNING)
        asyncio.run(_live(plan, starter, ubfm))


async def _live(plan: Plan, starter: Connection, ubfm: Child) -> None:
    async with AsyncExitStack() as stack:
        # The name is given up last, so whoever finds it free finds all the rest free too.
        listener = stack.enter_context(claim_name(plan.name))
        stack.callback(plan.remove_scratch)
        service = Service(plan, ubfm)
        stack.callback(service.nodes.close)
        stack.callback(service.candidate.stop)
        stack.push_async_callback(service.peers.leave)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, service.stopping.set)

        async def open_up() -> None:
            await service.join()
            await service.candidate.started()
            _log.info("the fabric %s is up, in process %d", plan.name, os.getpid())
            with starter:
                starter.send({})
            await accept_clients(listener, service.serve)

        await _until_one_ends(
            open_up(), service.candidate.keep(), service.peers.stay(), _await_end(plan, service)
        )
        _log.info("the fabric %s is stopping", plan.name)


async def _await_end(plan: Plan, service: Service) -> None:
    while not service.stopping.is_set() and (service.detached or os.getppid() == plan.starter):
        with suppress(TimeoutError):
            await asyncio.wait_for(service.stopping.wait(), _POLL_EVERY)


async def _until_one_ends(*jobs: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(job) for job in jobs]
    done, others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    for task in done:
        task.result()
