"""A part from its start to its end."""

import asyncio
import os
import resource
import signal
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any

from softub._base import Error
from softub.fabric._live import _door, _log, _wire
from softub.fabric._live._plan import Plan
from softub.fabric._live._service import Service

# Seconds. A pipe would not do to tell of the starter's end, since its forked children hold it.
_LOOK_EVERY = 0.25


def run(order: _wire.Message, starter: _wire.Line, ubfm: _wire.Child) -> None:
    plan = Plan.read(order)
    if plan.logs:
        _log.begin()
    # Each device takes a descriptor.
    with suppress(OSError, ValueError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        asyncio.run(_live(plan, starter, ubfm))
    except Error as error:
        _log.log.info("the fabric %s has failed: %s", plan.name, error)
        starter.send(_wire.failure(error))
    finally:
        plan.remove_scratch()


async def _live(plan: Plan, starter: _wire.Line, ubfm: _wire.Child) -> None:
    async with AsyncExitStack() as stack:
        # The name is given up last, so whoever finds it free finds all the rest free too.
        listener = stack.enter_context(_door.listen(plan.name))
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
            _log.log.info("the fabric %s is up, in process %d", plan.name, os.getpid())
            starter.send({})
            await _door.attend(listener, service.serve)

        await _until_one_ends(
            open_up(), service.candidate.keep(), service.peers.stay(), _await_end(plan, service)
        )
        _log.log.info("the fabric %s is stopping", plan.name)


async def _await_end(plan: Plan, service: Service) -> None:
    while not service.stopping.is_set() and (service.detached or os.getppid() == plan.starter):
        with suppress(TimeoutError):
            await asyncio.wait_for(service.stopping.wait(), _LOOK_EVERY)


async def _until_one_ends(*jobs: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(job) for job in jobs]
    done, others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    for task in done:
        task.result()
