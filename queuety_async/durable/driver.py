"""Keep one body going: tell it what has happened, and turn what it asks for into reports to its run.

The body is pure, so it is told a result before that result is stored. The result and the calls that
follow from it then commit together, and none of those calls starts before they have. Nothing here does I/O.
"""

import asyncio
import math
import traceback
from collections import deque
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from typing import Any

import msgspec

from queuety_async.durable.engine.report import Accepted, BodyReport, BodyWaits, Failed, Stopped, Then
from queuety_async.durable.replay.body import Body
from queuety_async.durable.replay.calls import BodyTimer, Call
from queuety_async.durable.replay.changes import Difference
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
from queuety_async.errors import InvalidPayload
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
        self.report_number = progress.report_number
        self.news_heard = self.signals_heard = 0
        self.steps: dict[CallId, Call[Any]] = {}
        """The steps that the body waits for, whether they are running or not."""
        self.stopped: Stopped | None = None
        self.difference: Difference | None = None
        """Why the run must be held, if this code would repeat a call of its record, or can't read one."""
        self._twin = Twin(self.body, make_body(self.began_at)) if has_twin else None
        self._to_start: dict[CallId, Call[Any]] = {}
        self._signal_waits: dict[str, CallId] = {}
        self._signals: dict[str, deque[SentSignal]] = {}
        self._facts: list[AnyFact] = []
        self._given_up: list[int] = []
        self._arrivals_read: list[int] = []
        self._signals_taken: list[int] = []
        self._rejections: list[str] = []

    @property
    def has_ended(self) -> bool:
        return self.body.ending is not None or self.stopped is not None

    @property
    def awaited_signals(self) -> Collection[str]:
        return self._signal_waits.keys()

    def replay(self, stored: Sequence[AnyFact], progress: BodyProgress, now: float) -> None:
        """Take facts from the database: the whole record, or what others have added since."""
        if progress.report_number != self.report_number:
            # Whoever added those facts may have taken signals too.
            self.report_number, self.signals_heard, self._signals = progress.report_number, 0, {}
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
        # A timer that is set from here on is due after `now`, so this list stays complete.
        due = [timer for timer in self.body.timers.values() if timer.due <= news.now]
        timers = deque(sorted(due, key=attrgetter("due")))
        for arrival in news.arrivals:
            self._tell_what_came_by(arrival.at, timers, news.now)
            self._arrivals_read.append(arrival.number)
            if (call := self.body.record.numbered.get(arrival.number)) is not None:
                self.tell(Result(call, news.now, arrival.value, arrival.failure))
        self._tell_what_came_by(math.inf, timers, news.now)

    def take_early_signals(self, now: float) -> None:
        """The body may have begun to wait for a signal that the last news had brought already."""
        if self._signal_waits:
            self._tell_what_came_by(math.inf, deque(), now)

    def _tell_what_came_by(self, until: float, timers: deque[BodyTimer], now: float) -> None:
        """Fire those of the timers that were due by `until`, and hand over the signals that had come."""
        while not self.has_ended:
            signal = self._oldest_awaited_signal() if self._signal_waits else None
            if timers and timers[0].due <= until and (signal is None or timers[0].due < signal.at):
                if (id := timers.popleft().id) in self.body.timers:
                    self.tell(Result(id, now, "null"))
            elif signal is not None and signal.at <= until:
                self._signals[signal.name].popleft()
                self._signals_taken.append(signal.number)
                self._hand_over(signal, now)
            else:
                return

    def _hand_over(self, signal: SentSignal, now: float) -> None:
        """A signal that doesn't fit its wait's type is its sender's mistake, so the body goes on waiting."""
        id = self._signal_waits[signal.name]
        try:
            self.body.waiting[id].decode(signal.payload)
        except InvalidPayload as error:
            self._rejections.append(str(error))
        else:
            self.tell(Result(id, now, signal.payload))

    def _oldest_awaited_signal(self) -> SentSignal | None:
        kept = (self._signals[name] for name in self._signals.keys() & self._signal_waits.keys())
        return min((each[0] for each in kept if each), key=attrgetter("number"), default=None)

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

    def report(self, steps: int, now: float) -> BodyReport:
        """What there is to commit, with `steps` running once it has. `committed` must follow."""
        body = self.body
        if self.has_ended:
            return self._report(self._facts, self.stopped or _ending(body))
        if body.timers:
            for id, timer in body.timers.items():
                if id not in body.record.timers:
                    self._note(TimerSet(id, min(timer.due, now + 2 * LONGEST_TIMER)))
        due = self.next_due(now)
        signals = sorted(self._signal_waits) if self._signal_waits else None
        name = next(iter(body.waiting)).name if body.waiting else None
        waiting = BodyWaits(steps, due, None if due is None else max(0.0, due - now), signals, name)
        report = self._report(self._facts, waiting)
        if self._to_start and self.difference is None:
            report.calls = self._calls_to_start()
        return report

    def report_with(self, result: Result) -> BodyReport:
        """For a result that the body is told once it is stored. What it was told before must come first."""
        return self._report([*self._facts, result], None)

    def _report(self, facts: list[AnyFact], then: Then | None) -> BodyReport:
        return BodyReport(
            self.report_number, self.began_at, self.news_heard, self.signals_heard, facts, then, [],
            self._given_up, self._arrivals_read, self._signals_taken, self._rejections,
        )  # fmt: skip

    def committed(self, accepted: Accepted) -> None:
        self.report_number = accepted.report.report_number + 1
        self._facts = []
        if self._given_up or self._arrivals_read or self._signals_taken:
            self._given_up, self._arrivals_read, self._signals_taken, self._rejections = [], [], [], []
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
        if self._twin is not None and (mistake := self._twin.follow(facts, is_stored=is_stored)):
            self.stopped = self.stopped or Stopped(mistake)
        if body.misfit is not None:
            self.difference = body.misfit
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
                    self._signal_waits[call.name] = call.id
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
            if self._signal_waits.get(id.name) == id:
                del self._signal_waits[id.name]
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
