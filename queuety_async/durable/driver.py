"""Keep one body going: tell it what has happened, and turn what it asks for into reports to its run.

The body is pure, so it is told a result before that result is stored. The result and the calls that
follow from it then commit together, and none of those calls starts before they have. Nothing here does I/O.
"""

import asyncio
import math
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import msgspec

from queuety_async.durable.engine.report import Accepted, Failed, Report, Stopped, Waiting
from queuety_async.durable.replay.body import Body
from queuety_async.durable.replay.calls import Call
from queuety_async.durable.replay.ending import Raised, Returned, StartedOver
from queuety_async.durable.replay.record import (
    RUN_BY_WORKER,
    AnyFact,
    CallId,
    Cancelled,
    Failure,
    GivenUp,
    Reopened,
    Result,
    TimerSet,
)
from queuety_async.durable.replay.twin import Twin
from queuety_async.durable.requests import OutsideRequest, RunWait
from queuety_async.values.text import described
from queuety_async.workflows.engine.run import BodyProgress

LONGEST_TIMER = 100 * 365 * 86_400.0
"""A longer one, such as `sleep(math.inf)`, never fires."""


class ArrivedResult(msgspec.Struct, gc=False):
    number: int
    at: float
    value: str | None = None
    failure: Failure | None = None


class SentSignal(msgspec.Struct, gc=False):
    number: int
    at: float
    name: str
    payload: str


class News(msgspec.Struct):
    """What was waiting for the body at the moment `now`."""

    now: float
    arrivals: list[ArrivedResult] = []
    signals: list[SentSignal] = []


class Driver:
    """`make_body` gives a new body that has not run yet. With `has_twin`, a second checks the first."""

    def __init__(
        self, make_body: Callable[[float], Body], progress: BodyProgress, now: float, *, has_twin: bool
    ) -> None:
        self.began_at = progress.began_at or now
        self.body = make_body(self.began_at)
        self.turn = progress.turn
        self.news_heard = self.signals_heard = 0
        self.steps: dict[CallId, Call[Any]] = {}
        """The steps that the body waits for, whether they are running or not."""
        self.stopped: Stopped | None = None
        self.difference: str | None = None
        """Why the run must be held, if this code would repeat a call of its record."""
        self._twin = Twin(self.body, make_body(self.began_at)) if has_twin else None
        self._to_start: dict[CallId, Call[Any]] = {}
        self._signal_waits: dict[CallId, None] = {}
        self._signals: dict[str, deque[SentSignal]] = {}
        self._facts: list[AnyFact] = []
        self._given_up: list[int] = []
        self._arrivals_read: list[int] = []
        self._signals_taken: list[int] = []
        self._heard_at = 0.0

    @property
    def has_ended(self) -> bool:
        return self.body.ending is not None or self.stopped is not None

    def replay(self, stored: Sequence[AnyFact], progress: BodyProgress, now: float) -> None:
        """Take facts from the database: the whole record, or what others have added since."""
        if progress.turn != self.turn:
            # Whoever added those facts may have taken signals too.
            self.turn, self.signals_heard, self._signals = progress.turn, 0, {}
        if progress.reopening is not None:
            self._facts.append(msgspec.convert({"clock": now, **progress.reopening}, Reopened))
        self._run([*stored, *self._facts], is_stored=True)

    def tell(self, fact: AnyFact, *, is_stored: bool = False) -> None:
        if not is_stored:
            self._facts.append(fact)
        self._run((fact,))

    def hear(self, news: News, progress: BodyProgress, signals_sent: int) -> None:
        """Tell the body the results, signals and timers that are waiting, in the order in which they came."""
        self.news_heard, self.signals_heard = progress.news, signals_sent
        for signal in news.signals:
            self._signals.setdefault(signal.name, deque()).append(signal)
        if progress.cancel_reason is not None and self.body.record.cancel is None:
            self.tell(Cancelled(news.now, progress.cancel_reason))
        for arrival in news.arrivals:
            self._tell_what_is_due(arrival.at, news.now)
            self._arrivals_read.append(arrival.number)
            if (call := self.body.record.numbered.get(arrival.number)) is not None:
                self.tell(Result(call, news.now, arrival.value, arrival.failure))
        self._heard_at = news.now
        self._tell_what_is_due(news.now, news.now)

    def take_early_signals(self, now: float) -> None:
        """The body may have begun to wait for a signal that the last news had brought already."""
        if self._signal_waits:
            self._tell_what_is_due(self._heard_at, now)

    def _tell_what_is_due(self, until: float, now: float) -> None:
        """Fire the timers that are due by `until`, and hand over the signals that had come by then."""
        body = self.body
        while (body.timers or self._signal_waits) and not self.has_ended:
            # A timer that is set meanwhile is due after `now`, so only a signal can add to this list.
            due = [(timer.due, id) for id, timer in body.timers.items() if timer.due <= until]
            for id in self._signal_waits:
                if (kept := self._signals.get(id.name)) and kept[0].at <= until:
                    due.append((kept[0].at, id))
            if not due:
                return
            for _, id in sorted(due, key=itemgetter(0)):
                if id in body.timers:
                    self.tell(Result(id, now, "null"))
                elif id in self._signal_waits:
                    signal = self._signals[id.name].popleft()
                    self._signals_taken.append(signal.number)
                    self.tell(Result(id, now, signal.payload))
                    break

    def next_due(self, now: float) -> float | None:
        """When a timer fires next, or a step that failed is tried again."""
        body = self.body
        if not body.timers and not body.record.failed_attempts:
            return None
        retries = [fact.due for id, fact in body.record.failed_attempts.items() if id in self.steps]
        timers = [timer.due for timer in body.timers.values()]
        due = min([*timers, *(due for due in retries if due > now)], default=math.inf)
        return due if due - now < LONGEST_TIMER else None

    def due_steps(self, now: float) -> list[Call[Any]]:
        failed = self.body.record.failed_attempts
        if not failed:
            return list(self.steps.values())
        return [call for id, call in self.steps.items() if id not in failed or failed[id].due <= now]

    def report(self, steps: int, now: float) -> Report:
        """What there is to commit, with `steps` running once it has. `committed` must follow."""
        body = self.body
        report = self.report_of(self._facts)
        report.arrivals_read, report.signals_taken = self._arrivals_read, self._signals_taken
        if self.has_ended:
            report.then = self.stopped or _ending(body)
        else:
            for id, timer in body.timers.items():
                if id not in body.record.timers:
                    self._note(TimerSet(id, min(timer.due, now + 2 * LONGEST_TIMER)))
            due = self.next_due(now)
            signals = sorted({id.name for id in self._signal_waits}) if self._signal_waits else None
            name = next(iter(body.waiting)).name if body.waiting else None
            report.then = Waiting(steps, due, None if due is None else max(0.0, due - now), signals, name)
            report.given_up = self._given_up
            if self._to_start and self.difference is None:
                report.calls = self._calls_to_start()
        self._facts, self._given_up, self._arrivals_read, self._signals_taken = [], [], [], []
        return report

    def report_of(self, facts: list[AnyFact]) -> Report:
        return Report(self.turn, self.began_at, self.news_heard, self.signals_heard, facts, None)

    def committed(self, accepted: Accepted) -> None:
        self.turn = accepted.report.turn + 1
        for started in accepted.started:
            del self._to_start[started.call]
            self._note(started, is_stored=True)

    def unload(self) -> None:
        self.body.unload()
        if self._twin is not None:
            self._twin.body.unload()

    def _calls_to_start(self) -> list[tuple[CallId, OutsideRequest]]:
        """A run can be awaited only once at a time, so a second wait for it follows the first."""
        calls: list[tuple[CallId, OutsideRequest]] = []
        watched = None
        for id, call in self._to_start.items():
            if id.kind == "result" and isinstance(call.request, RunWait):
                if watched is None:
                    watched = set(self.body.record.watched)
                if id.name in watched:
                    continue
                watched.add(id.name)
            calls.append((id, call.request))
        return calls

    def _note(self, fact: AnyFact, *, is_stored: bool = False) -> None:
        """Add a fact that tells the body nothing."""
        if not is_stored:
            self._facts.append(fact)
        self.body.record.add(fact)
        if self._twin is not None:
            self._twin.body.record.add(fact)

    def _run(self, facts: Sequence[AnyFact], *, is_stored: bool = False) -> None:
        body = self.body
        body.add(facts, is_stored=is_stored)
        if self._twin is not None and (mistake := self._twin.follow(facts)) and self.stopped is None:
            self.stopped = Stopped(mistake)
        for fact in facts:
            if type(fact) is Result:
                self._forget(fact.call)
        if body.fresh:
            self.difference = self.difference or body.difference()
            for call in body.fresh:
                if call.id not in body.waiting or call.id in body.record.under_way:
                    continue
                if call.kind in RUN_BY_WORKER:
                    self.steps[call.id] = call
                elif call.kind == "signal":
                    self._signal_waits[call.id] = None
                else:
                    self._to_start[call.id] = call
            body.fresh.clear()
        if is_stored and self._to_start:
            self._to_start = {
                id: call for id, call in self._to_start.items() if id not in body.record.under_way
            }
        for id in body.given_up:
            self._forget(id)
            if body.ending is None and (number := body.record.under_way.get(id)) is not None:
                self._given_up.append(number)
                self._note(GivenUp(id))
        body.given_up.clear()

    def _forget(self, id: CallId) -> None:
        if id.kind in RUN_BY_WORKER:
            self.steps.pop(id, None)
        elif id.kind == "signal":
            self._signal_waits.pop(id, None)
        else:
            self._to_start.pop(id, None)


def _ending(body: Body) -> Returned | StartedOver | Failed:
    ending = body.ending
    assert ending is not None
    if not isinstance(ending, Raised):
        return ending
    error = ending.error
    # A failure that came too late for the body to see would be the first thing that a retry saw.
    unseen = [id for id, (_, result) in body.record.results.items() if result.failure is not None]
    return Failed(
        f"{described(error)}\n\n{_traceback(error)}",
        None if ending.again is None else ending.again + unseen,
        is_cancellation=isinstance(error, asyncio.CancelledError),
    )


def _traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))
