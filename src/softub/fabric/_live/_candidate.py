"""A part's side of its UBFM process, which it replaces whenever it ends."""

import asyncio
import itertools
import logging
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress

from softub._base import Error
from softub._coord import CHILD, Child, Message, checked, failure
from softub.fabric._live._plan import Plan
from softub.fabric._live._protocol import start_ubfm
from softub.fabric._requests import Reply, Request

# Beyond this many bytes unread by the UBFM, its packets are dropped and requests stay here.
_MAX_UNREAD = 4 << 20
# Seconds: before replacing one that ended without leading, and for one to resign.
_RESTART_DELAY = 1.0
_RESIGN_TIMEOUT = 2.0

_log = logging.getLogger("softub.fabric")


class Candidate:
    """`send` puts one of the UBFM's packets into the fabric."""

    def __init__(self, plan: Plan, first: Child, send: Callable[[bytes], None]) -> None:
        self._plan = plan
        self._child = first
        self._send = send
        self._writer: asyncio.StreamWriter | None = None
        self._leads = False
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[Reply | None]] = {}
        self._first_message: asyncio.Future[Reply] = asyncio.Future()
        # Why the last one ended, until another works.
        self.problem: str | None = None

    @property
    def pid(self) -> int:
        return self._child.process.pid

    async def started(self) -> None:
        """Wait until the first one leads or stands by, or raise what ended it."""
        checked(await self._first_message)

    async def keep(self) -> None:
        """Keep one running, until cancelled."""
        while True:
            has_led = await self._serve_child()
            self._handle({"error": "Error", "message": self.problem or "the UBFM's process died"})
            self._child.kill()
            _log.warning("the UBFM, process %d, has ended: %s", self.pid, self.problem)
            if not has_led:
                await asyncio.sleep(_RESTART_DELAY)
            # If no process can be started, the next iteration finds a closed socket and retries.
            with suppress(OSError):
                self._child = start_ubfm()

    def deliver(self, packets: Sequence[bytes]) -> None:
        if packets:
            self._write({"packets": [packet.hex() for packet in packets]})

    async def ask(self, request: Request) -> Reply | None:
        """None if it does not lead, or ends before it answers."""
        number = next(self._numbers)
        if not (self._leads and self._write({"id": number, "request": request})):
            return None
        self._waiting[number] = asyncio.Future()
        try:
            return await self._waiting[number]
        finally:
            del self._waiting[number]

    def stop(self) -> None:
        """After `keep` has ended. The end of its socket tells it to resign."""
        self._child.close()
        with suppress(subprocess.TimeoutExpired):
            self._child.process.wait(_RESIGN_TIMEOUT)
        self._child.kill()

    async def _serve_child(self) -> bool:
        """Serve the process until it ends, and return whether it came to lead."""
        if self._child.socket.fileno() < 0:
            return False
        reader, self._writer = await asyncio.open_unix_connection(
            sock=self._child.socket, limit=CHILD.max_answer
        )
        try:
            self._write(self._plan.write())
            while True:
                self._handle(CHILD.decode(await reader.readuntil(), self._child.peer))
        except (OSError, EOFError, asyncio.LimitOverrunError):
            return self._leads
        except Error as error:
            self._handle(failure(error))
            return False
        finally:
            self._writer.transport.abort()
            self._writer, self._leads = None, False
            for number in self._waiting:
                self._resolve(number, None)

    def _handle(self, message: Message) -> None:
        match message:
            case {"packets": packets}:
                for packet in packets:
                    self._send(bytes.fromhex(packet))
                return
            case {"id": number, "reply": reply}:
                self._resolve(number, reply)
            case {"leads": leads}:
                self._leads, self.problem = leads, message.get("problem")
                if leads:
                    _log.info("the UBFM, process %d, leads", self.pid)
            case {"message": problem}:
                self.problem = problem
        if not self._first_message.done():
            self._first_message.set_result(message)

    def _resolve(self, number: int, reply: Reply | None) -> None:
        if (future := self._waiting.get(number)) and not future.done():
            future.set_result(reply)

    def _write(self, message: Message) -> bool:
        writer = self._writer
        if not writer or writer.is_closing():
            return False
        if writer.transport.get_write_buffer_size() > _MAX_UNREAD:
            return False
        writer.write(f"{CHILD.encode(message)}\n".encode())
        return True
