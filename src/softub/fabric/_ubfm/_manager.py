"""The fabric manager (UBFM). It has no socket and no clock, and does one job at a time."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from softub._base import Error, LimitReached, PathUnavailable
from softub._coord import failure
from softub._management import Config, Kind, Status, packets
from softub._management import messages as msg
from softub.fabric import _requests
from softub.fabric._requests import Reply, Request
from softub.fabric._ubfm import _operations
from softub.fabric._ubfm._description import describe
from softub.fabric._ubfm._discovery import discover
from softub.fabric._ubfm._domain import Domain, Unconfigured
from softub.fabric._ubfm._exchange import Exchange, Job
from softub.fabric._ubfm._policy import Policy
from softub.fabric._ubfm._state import State
from softub.fabric._ubfm._store import Store

MAX_REQUESTS = 1024
# How often a survey or a request is begun before a silent node is given up.
ATTEMPTS = 3
# After that, the next survey comes this many times `timeout` later.
_BACKOFF = 256


@dataclass
class _Pending:
    request: Request
    answer: Callable[[Reply], None]
    attempts: int = 0


class Manager:
    """Manages the fabric behind the node that its packets are sent from.

    The caller has made `store` lead. `timeout` is the first wait for a response. With `sweep`,
    the fabric is also surveyed after that long without a survey. Call `advance` at the start, at
    `deadline`, and after `receive` or `submit`. If it raises, as when the store does, the manager
    is finished.
    """

    def __init__(
        self, policy: Policy, store: Store, *, timeout: int, sweep: int | None = None
    ) -> None:
        state = State(store, policy.eids)
        self._domain = Domain(policy, state)
        # Each term has its own queue, so responses to an earlier UBFM are ignored.
        self._exchange = Exchange(queue=state.term & 0xFF, timeout=timeout)
        self._timeout = timeout
        self._sweep = sweep
        self._now = 0
        self._job: Job[None] | None = None
        self._outbox: list[bytes] = []
        self._pending: deque[_Pending] = deque()
        # What is to be done: a survey now or later, and the CNAs of nodes that lost an Entity.
        self._wants_survey = True
        self._next_survey: int | None = None
        self._changed: set[int] = set()
        self._failures = 0
        # Why the fabric cannot be managed as it is.
        self._problem: Error | None = None
        self._silent: set[int] = set()
        self._counters = self._exchange.counters
        self._counters.update(surveys=0, reports=0, garbled=0)

    @property
    def deadline(self) -> int | None:
        return self._exchange.deadline if self._job else self._next_survey

    def receive(self, packet: bytes) -> None:
        try:
            message = packets.decode(packet)
        except packets.Malformed:
            self._counters["garbled"] += 1
            return
        if message.is_response:
            self._exchange.receive(message)
        elif isinstance(message, Config) and msg.is_report(message):
            self._on_report(message)

    def submit(self, request: Request, answer: Callable[[Reply], None]) -> None:
        """`answer` is called once, now or from `advance`. See _requests.py."""
        if request.get("op") == "describe":
            answer(self._describe(request))
        elif len(self._pending) == MAX_REQUESTS:
            full = f"the fabric's manager has {MAX_REQUESTS:,} requests waiting; try again later"
            answer(failure(LimitReached(full)))
        else:
            self._pending.append(_Pending(request, answer))
            self._wants_survey |= request.get("op") == "settle" or self._problem is not None

    def advance(self, now: int) -> list[bytes]:
        """Do what can be done, and return the packets to send."""
        self._now = now
        out, self._outbox = self._outbox, []
        while True:
            out += self._exchange.packets(now)
            if self._exchange.busy:
                return out
            try:
                if self._job:
                    self._exchange.begin(self._job.send(self._exchange.responses))
                elif job := self._next_job():
                    self._job = job
                    self._exchange.begin(next(job))
                else:
                    return out
            except StopIteration:
                self._job = None

    def _on_report(self, report: Config) -> None:
        """A report only triggers a survey or a read, so the order of reports does not matter."""
        if report.upi != packets.UBFM_UPI:
            return
        self._counters["reports"] += 1
        self._outbox.append(packets.encode(report.answer(Status.SUCCESS, report.body)))
        if report.kind == Kind.VENDOR:
            self._changed.add(report.source)
        else:
            self._wants_survey = True
        if report.kind == Kind.LINK_DOWN:
            self._exchange.fail_fast = True

    def _next_job(self) -> Job[None] | None:
        if self._wants_survey or (self._next_survey is not None and self._next_survey <= self._now):
            return self._survey()
        if self._changed and not self._problem:
            return self._follow_entities()
        return self._serve(self._pending[0]) if self._pending else None

    def _survey(self) -> Job[None]:
        self._wants_survey = self._exchange.fail_fast = False
        self._changed.clear()
        self._counters["surveys"] += 1
        last_attempt = self._failures + 1 >= ATTEMPTS
        try:
            survey = yield from discover()
            # To route round a node that is merely slow to answer would cut its traffic off.
            doubtful = survey.silent - self._silent and (self._wants_survey or not last_attempt)
            if doubtful or not survey.nodes:
                raise Unconfigured("some nodes do not answer their manager")
            self._silent = survey.silent
            yield from self._domain.adopt(survey)
            yield from self._domain.reconcile()
            self._problem = None
            again = bool(survey.silent)
        except Unconfigured as cause:
            if self._wants_survey:
                return
            if not last_attempt:
                self._failures += 1
                self._wants_survey = True
                return
            self._problem, again = _unreachable(cause), True
        except _requests.REFUSALS as error:
            self._problem, again = error, False
        self._failures = 0
        wait = self._timeout * _BACKOFF if again else self._sweep
        self._next_survey = None if wait is None else self._now + wait

    def _follow_entities(self) -> Job[None]:
        domain, changed = self._domain, self._changed
        self._changed = set()
        try:
            yield from domain.read_entities(
                g for g in domain.nodes if domain.state.cna(g) in changed
            )
            yield from domain.reconcile()
        except Unconfigured:
            self._wants_survey = True

    def _serve(self, pending: _Pending) -> Job[None]:
        pending.attempts += 1
        if self._problem:
            reply = failure(self._problem)
        else:
            try:
                reply = yield from _operations.serve(self._domain, pending.request)
            except Unconfigured as cause:
                self._wants_survey = True
                if pending.attempts < ATTEMPTS:
                    return
                reply = failure(_unreachable(cause))
            except _requests.REFUSALS as error:
                if isinstance(error, _operations.OutOfReach) and pending.attempts == 1:
                    self._wants_survey = True
                    return
                reply = failure(error)
        self._pending.popleft()
        pending.answer(reply)

    def _describe(self, request: Request) -> Reply:
        domain = self._domain
        ubfm = {
            "node": domain.policy.name(domain.root) if domain.nodes else None,
            "term": domain.state.term,
            "busy": self._job is not None or self._wants_survey,
            "problem": str(self._problem) if self._problem else None,
            "silent": sorted(map(domain.policy.name, self._silent)),
            "counters": dict(self._counters),
        }
        reply = describe(domain) | {"ubfm": ubfm}
        if request.get("checksums"):
            reply["checksums"] = domain.checksums()
        return reply


def _unreachable(cause: Unconfigured) -> PathUnavailable:
    return PathUnavailable(f"{cause}; check the fabric's links and parts, and try again")
