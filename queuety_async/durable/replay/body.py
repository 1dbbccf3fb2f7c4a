"""One body in memory, kept in step with its record.

Replaying and running are the same thing here. Facts are added to the record, whether they were read
from the database or have just happened. Whenever the body is idle, it is told the earliest recorded
result that it waits for. What it still waits for after that is the worker's to see to.
"""

import asyncio
import ctypes
import heapq
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from typing import Any

from queuety_async.durable.replay.calls import BodyTimer, Call
from queuety_async.durable.replay.changes import Difference, Unclaimed, changed_type
from queuety_async.durable.replay.ending import Ending, Raised, Returned, StartedOver, causes, start_over_in
from queuety_async.durable.replay.loop import MOST_ROUNDS, BodyLoop, Callback, Spinning
from queuety_async.durable.replay.mistakes import WAITS_OUTSIDE, explained, users_line, waiting_frames
from queuety_async.durable.replay.record import (
    HAS_EFFECTS,
    AnyFact,
    CallId,
    CallKind,
    Cancelled,
    Failure,
    Record,
    Result,
    Started,
)
from queuety_async.errors import InvalidPayload, InvalidTransition
from queuety_async.values.text import described

log = logging.getLogger("queuety")

MOST_AWAITS_ON_UNLOADING = 100
_CANCEL = CallId("signal", "")


class Unloaded(BaseException):
    """Ends the tasks of a body that leaves memory. No `except` of the user's expects it."""


class Body:
    """`is_registered` says whether the app still has the job or the child that a call names."""

    def __init__(self, began_at: float, is_registered: Callable[[CallId], bool]) -> None:
        # Like any loop, it leaves what it has no use for to raise NotImplementedError.
        self.loop = BodyLoop(began_at, self._set_timer)  # type: ignore[abstract]
        self.record = Record()
        self.waiting: dict[CallId, Call[Any]] = {}
        self.timers: dict[CallId, BodyTimer] = {}
        self.ending: Ending | None = None
        self.cancel_reason: str | None = None
        self.misfit: Difference | None = None
        """Why it has stopped at a recorded result that this code can't read. It is told nothing more."""
        self.calls_written = 0
        self.unawaited: dict[int, Call[Any]] = {}
        self.given_up: list[CallId] = []
        """The calls that the body has stopped waiting for, until the worker has seen to them."""
        self.fresh: list[Call[Any]] = []
        """The calls that had no result when the body made them, until the worker has seen to them."""
        self.made: list[Call[Any]] | None = None
        """Every call, while something is comparing this body with another."""
        self._counts: dict[tuple[str, str, str], int] = {}
        self._answerable: list[tuple[int, CallId]] = []
        self._unclaimed = Unclaimed(is_registered)
        self._new_signal_waits: list[Call[Any]] = []
        self._last_signal_waits: dict[str, CallId] = {}
        self._stored_length = self._replayed_to = self._last_told = 0
        self._outcome: Ending | None = None
        self._has_seen_timer = False
        # What a retry must know: the failures and timers that the body has seen since its last call.
        self._effects = 0
        self._last_seen: list[CallId] = []
        self._made_since: set[CallId] = set()
        """The calls made since then. They count only once it is idle, since none starts before that."""

    def start(self, function: Callable[[], Awaitable[str]], context: Context, line: str) -> None:
        """`function` gives the body's result as JSON. `line` is where it is defined."""
        self.line = line
        self._main = asyncio.Task(self._run(function), loop=self.loop, context=context)

    def add(self, facts: Sequence[AnyFact], *, is_stored: bool = False) -> None:
        """Extend the record, and run the body as far as the record now takes it."""
        record = self.record
        if is_stored:
            self._stored_length = record.length + len(facts)
        for fact in facts:
            record.add(fact)
            if type(fact) is Result:
                if fact.call in self.waiting or fact.call in self.timers:
                    heapq.heappush(self._answerable, (record.length, fact.call))
                    continue
            elif isinstance(fact, Cancelled):
                heapq.heappush(self._answerable, (record.length, _CANCEL))
            if isinstance(fact, (Result, Started)) and not self.has_made(fact.call):
                self._unclaimed.add(fact.call, record.length)
        try:
            if self.loop.ready:
                self._settle()
            while self._answerable and self.ending is None and self.misfit is None:
                self._answer(*heapq.heappop(self._answerable))
        except Spinning:
            self._refuse(
                f"The body went round its event loop {MOST_ROUNDS:,} times without waiting for a call or "
                "a timer. To wait for something, use a job, a step or a signal, or sleep for longer than 0."
            )
        except (Exception, SystemExit) as error:  # from a plain callback, or from a task that exits
            self.ending = Raised(error, [])

    def has_made(self, call: CallId) -> bool:
        return self._counts.get((call.kind, call.name, call.digest), 0) > call.count

    def difference(self) -> Difference | None:
        """Why the body must not go on, if its code has changed so that it would repeat a recorded call."""
        if not self._unclaimed.by_name:
            return None
        under_way = self.record.under_way
        new_calls = [call for call in self.fresh if call.id in self.waiting and call.id not in under_way]
        if not new_calls:
            return None
        return self._unclaimed.difference(new_calls, self._replayed_to, is_fork=self.record.is_fork)

    def unload(self) -> None:
        """End its tasks. Their `finally` blocks are cut short at each `await`, and nothing hears of calls."""
        loop = self.loop
        if loop.is_quiet:
            return
        loop.is_quiet = True
        for _ in range(MOST_AWAITS_ON_UNLOADING):
            # The newest go first. Otherwise a task group would cancel its tasks, and they would see that.
            tasks: list[Any] = [task for task in (*reversed(loop.tasks), self._main) if not task.done()]
            if not tasks:
                break
            for task in tasks:
                awaited = task._fut_waiter
                if awaited is None:
                    task.cancel()
                elif not isinstance(awaited, asyncio.Task) and not awaited.done():
                    awaited.set_exception(Unloaded())
            try:
                loop.run_until_idle()
            except Spinning:
                self._never_free(tasks[0])
                break
            except (Exception, SystemExit):  # from a plain callback
                continue
        else:
            self._never_free(tasks[0])
        # With no cycle left, the body is freed at once, and the garbage collector has nothing to do.
        del self._main, loop.set_timer
        loop.last_failed = None

    def _never_free(self, task: asyncio.Task[Any]) -> None:
        """Python closes a coroutine that it frees, even at exit. This one would go on outside its run."""
        for each in (self._main, *self.loop.tasks):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))
        log.warning(
            "The function %r can't leave memory, since it catches every exception and goes on (%s). "
            "Write `except Exception`, not `except:` or `except BaseException`.",
            self.loop.name,
            users_line(waiting_frames(task)),
        )

    # What calls and timers ask of their body.

    def identify(self, kind: CallKind, name: str, digest: str) -> CallId:
        key = (kind, name, digest)
        count = self._counts.get(key, 0)
        self._counts[key] = count + 1
        return CallId(kind, name, digest, count)

    def wait_for(self, call: Call[Any]) -> None:
        self.waiting[call.id] = call
        if self._unclaimed.by_name:
            self._unclaimed.claim(call.id)
        if self.made is not None:
            self.made.append(call)
        if call.kind in HAS_EFFECTS:
            if self._last_seen:
                self._made_since.add(call.id)
        elif call.kind == "signal":
            self._new_signal_waits.append(call)
        if (recorded := self.record.results.get(call.id)) is None:
            self.fresh.append(call)
        else:
            heapq.heappush(self._answerable, (recorded[0], call.id))

    def give_up(self, call: Call[Any]) -> None:
        if self.waiting.pop(call.id, None) is not None:
            self.given_up.append(call.id)
            self._made_since.discard(call.id)

    def error_of(self, call: CallId, failure: Failure) -> Exception:
        error = failure.exception()
        error.__dict__["_effects_before"] = self._effects
        self._last_seen.append(call)
        return error

    def stops_at_misfit(self, call: Call[Any], result: Result, error: InvalidPayload) -> bool:
        """A body that once read this result must not get an error instead, since it might undo its work."""
        if self._last_told > self._stored_length:
            result.was_unreadable = True
        if not result.was_unreadable:
            self.misfit, self.waiting[call.id] = changed_type(call, error), call
        return not result.was_unreadable

    def _set_timer(self, when: float, callback: Callback) -> BodyTimer:
        record, clock = self.record, self.loop.clock
        length = max(0.0, when - clock)
        id = self.identify("timer", f"{round(length, 3):.15g}", "")
        # After a retry or a fork, a timer that had not fired begins again.
        due = record.timers.get(id) or max(clock, record.reopened_at) + length
        timer = self.timers[id] = BodyTimer(self.timers, id, when, due, callback)
        if (recorded := record.results.get(id)) is not None:
            heapq.heappush(self._answerable, (recorded[0], id))
        return timer

    # Running.

    def _answer(self, place: int, id: CallId) -> None:
        loop = self.loop
        if id is _CANCEL:
            self._cancel()
            return
        if (call := self.waiting.pop(id, None)) is not None:
            _, result = self.record.results.pop(id)
            call.future.set_result(result)
            self._last_told = place
        elif (timer := self.timers.pop(id, None)) is not None:
            _, result = self.record.results.pop(id)
            loop.clock = max(loop.clock, timer.loop_time)
            loop.ready.append(timer.callback)
            self._last_seen.append(id)
            self._has_seen_timer = True
        else:
            return
        if result.clock > loop.clock:
            loop.clock = result.clock
        if place <= self._stored_length:
            self._replayed_to = max(self._replayed_to, place)
        self._settle()

    def _cancel(self) -> None:
        assert self.record.cancel is not None
        _, cancelled = self.record.cancel
        self.loop.clock, self.cancel_reason = max(self.loop.clock, cancelled.clock), cancelled.reason
        stopped = [call for call in self.waiting.values() if call.kind != "signal"]
        self._main.cancel(cancelled.reason)
        self._settle()
        # A shield keeps a cancellation from a call's task, but the call itself was stopped.
        for call in stopped:
            call.future.cancel()
        self._settle()

    def _settle(self) -> None:
        if self.ending is not None:
            return
        self.loop.run_until_idle()
        if self._made_since:
            self._effects += 1
            self._made_since.clear()
            self._last_seen.clear()
        if self._main.done():
            self.ending = self._outcome or Raised(asyncio.CancelledError(), [])
        elif not self.waiting and not self.timers:
            self._refuse_endless_wait()
        elif self._new_signal_waits:
            self._check_signal_waits()

    def _refuse_endless_wait(self) -> None:
        line = users_line(waiting_frames(self._main))
        if (cause := self.loop.unseen_error()) is None:
            self._refuse(
                f"The body waits for something that is not recorded ({line}), so it would never go on. "
                + WAITS_OUTSIDE
            )
            return
        error = InvalidTransition(
            f"The body would wait for ever ({line}), after one of its tasks failed with {described(cause)}. "
            "Start tasks in an asyncio.TaskGroup, which passes their errors on."
        )
        error.__cause__ = cause
        self.ending = Raised(error, self._to_make_again(error))

    def _check_signal_waits(self) -> None:
        """This is done when the body is idle, since a cancelled wait may take a few rounds to end."""
        calls, self._new_signal_waits = self._new_signal_waits, []
        for call in calls:
            if call.id not in self.waiting:
                continue
            if (last := self._last_signal_waits.get(call.name)) in self.waiting:
                self._refuse(
                    f"The body waits for the signal {call.name!r} ({call.line}) while it already waits "
                    f"for it ({self.waiting[last].line}), so one wait could get the answer to the other. "
                    "Give each wait a name of its own, such as f'approval:{id}', "
                    "or let one task wait and tell the others."
                )
                return
            self._last_signal_waits[call.name] = call.id

    async def _run(self, function: Callable[[], Awaitable[str]]) -> None:
        try:
            outcome: Ending = Returned(await function())
        except Unloaded:
            return
        except BaseException as error:
            start_over = start_over_in(error)
            outcome = StartedOver(start_over.arguments) if start_over else Raised(explained(error), None)
        if self.unawaited and not isinstance(outcome, Raised):
            outcome = self._never_awaited() or outcome
        # As `asyncio.run` does, cancel the tasks that are left, and let them clean up.
        while tasks := [task for task in self.loop.tasks if not task.done()]:
            # A cancelled `gather` ends with its first task. A second cancel would stop what the others undo.
            undoing = [task for task in tasks if self.cancel_reason is not None and task.cancelling()]
            if not undoing:
                for task in tasks:
                    task.cancel()
            try:
                await asyncio.gather(*undoing or tasks, return_exceptions=True)
            except asyncio.CancelledError:
                continue
        if isinstance(outcome, Raised):
            outcome.again = self._to_make_again(outcome.error)
        self._outcome = outcome

    def _never_awaited(self) -> Raised | None:
        # A task that was cancelled before it began has not yet told its call so.
        cancelled = {id(task.get_coro()) for task in self.loop.tasks if task.cancelling()}
        for call in self.unawaited.values():
            if id(call) not in cancelled:
                why = (
                    f"The call of {call.name!r} ({call.line}) was never awaited, so it was never made. "
                    "Await it. To start a job and not wait for it, use `await job.dispatch(...)`."
                )
                return Raised(InvalidTransition(why), None)
        return None

    def _to_make_again(self, error: BaseException) -> list[CallId] | None:
        found = list(causes(error))
        if any(vars(each).get("_effects_before", self._effects) != self._effects for each in found):
            return None
        timed_out = any(isinstance(each, TimeoutError) for each in found)
        timers = [id for id in self._last_seen if id.kind == "timer"]
        if timed_out and not timers and self._has_seen_timer:
            return None
        return [id for id in self._last_seen if id.kind != "timer"] + (timers[-1:] if timed_out else [])

    def _refuse(self, why: str) -> None:
        self.ending = Raised(InvalidTransition(why), [])
