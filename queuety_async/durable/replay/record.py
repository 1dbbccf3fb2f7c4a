"""The record of a durable function: what its body has asked for, and what it was told, in order."""

from typing import Literal, TypeAlias

import msgspec

from queuety_async import errors

CallKind: TypeAlias = Literal["job", "child", "workflow", "step", "operation", "result", "timer", "signal"]
"""A child is another durable function. An operation is a call of the app's, such as a dispatch.
A result is a wait for a handle's result."""

RUN_BY_WORKER = ("step", "operation")
HAS_EFFECTS = ("job", "child", "workflow", "step", "operation")


class CallId(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True, gc=False):
    """What a call is known by. Its place in the body is no part of it, so other calls can come and go."""

    kind: CallKind
    name: str
    digest: str = ""
    """A hash of its arguments."""
    count: int = 0
    """How many equal calls the body made before it."""

    def __str__(self) -> str:
        if self.kind == "timer":
            return f"a timer of {self.name} seconds"
        noun = {"operation": "the call", "result": "the wait for"}.get(self.kind, f"the {self.kind}")
        return f"{noun} {self.name!r}"


class Failure(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """An error in the form in which it is stored, so that every replay raises the same one."""

    error: str
    """The name of its class."""
    message: str
    budget: str = ""
    limit: int = 0
    needed: int = 0
    details: str | None = None
    """What an integration needs to raise its library's own error in place of this one, as JSON."""

    @classmethod
    def of(cls, error: errors.QueuetyError | TimeoutError) -> "Failure":
        if isinstance(error, errors.BudgetExceeded):
            return cls("BudgetExceeded", error.detail, error.budget, error.limit, error.needed)
        return cls(type(error).__name__, str(error))

    def exception(self) -> Exception:
        if self.error == "BudgetExceeded":
            return errors.BudgetExceeded(self.budget, self.limit, self.needed, self.message)
        if self.error == "TimeoutError":
            return TimeoutError(self.message)
        kind: type[Exception] = getattr(errors, self.error, errors.QueuetyError)
        error = kind(self.message)
        if self.details is not None:
            vars(error)["details"] = msgspec.json.decode(self.details)
        return error


class Fact(msgspec.Struct, tag_field="is", omit_defaults=True, gc=False):
    """One item of a record. Times are the database's, in seconds since 1970."""


class Started(Fact, tag="started"):
    """A call is under way outside the worker. Its outcome will come back under `number`."""

    call: CallId
    number: int
    child_id: int | None = None


class TimerSet(Fact, tag="timer_set"):
    call: CallId
    due: float


class AttemptFailed(Fact, tag="attempt_failed"):
    """A step has spent `attempts`, and is tried again at `due`."""

    call: CallId
    attempts: int
    due: float
    error: str
    conflicts: int = 0
    """How often its transaction has lost to another, which spends no attempt."""


class Result(Fact, tag="result"):
    """A call has ended, with `value` as JSON or else with `failure`, and the body was told at `clock`."""

    call: CallId
    clock: float
    value: str | None = None
    failure: Failure | None = None
    was_unreadable: bool = False
    """Whether `value` didn't fit its type when the body was first told. If it did, a misfit is a change."""


class GivenUp(Fact, tag="given_up"):
    """The body stopped waiting for a call that had started, so the call was cancelled."""

    call: CallId


class Cancelled(Fact, tag="cancelled"):
    """The body was told at `clock` that its run is cancelled. Whatever was under way had been stopped."""

    clock: float
    reason: str


class Reopened(Fact, tag="reopened"):
    """The run was retried or forked. Nothing is under way any more, and the calls in `again` never ended."""

    clock: float
    again: list[CallId] = []
    is_fork: bool = False


AnyFact: TypeAlias = Started | TimerSet | AttemptFailed | Result | GivenUp | Cancelled | Reopened
read_fact = msgspec.json.Decoder(AnyFact).decode


class Record:
    """What the facts so far come to. A result is forgotten once the body has had it."""

    def __init__(self) -> None:
        self.length = 0
        self.results: dict[CallId, tuple[int, Result]] = {}
        """Each with its place in the record."""
        self.cancel: tuple[int, Cancelled] | None = None
        self.under_way: dict[CallId, int] = {}
        """The number of each call that has started outside the worker, and has not ended."""
        self.numbered: dict[int, CallId] = {}
        """Every started call that has no result. One that was stopped may have ended just before."""
        self.children: dict[CallId, int] = {}
        """The run that each call of a child began, unless that has completed."""
        self.watched: set[str] = set()
        """The names of the waits for a result that the database has, which outlast being given up."""
        self.timers: dict[CallId, float] = {}
        self.failed_attempts: dict[CallId, AttemptFailed] = {}
        self.reopened_at = 0.0
        self.is_fork = False

    def add(self, fact: AnyFact) -> None:
        self.length += 1
        if type(fact) is Result:
            self.results[fact.call] = (self.length, fact)
            if self.under_way and (number := self.under_way.pop(fact.call, None)) is not None:
                del self.numbered[number]
            if self.failed_attempts:
                self.failed_attempts.pop(fact.call, None)
            if self.children and fact.failure is None:
                self.children.pop(fact.call, None)
            if fact.call.kind == "result":
                self.watched.discard(fact.call.name)
        elif isinstance(fact, Started):
            self.under_way[fact.call] = fact.number
            self.numbered[fact.number] = fact.call
            if fact.child_id is not None:
                self.children[fact.call] = fact.child_id
            elif fact.call.kind == "result":
                self.watched.add(fact.call.name)
        elif isinstance(fact, TimerSet):
            self.timers[fact.call] = fact.due
        elif isinstance(fact, AttemptFailed):
            self.failed_attempts[fact.call] = fact
        elif isinstance(fact, GivenUp):
            self.under_way.pop(fact.call, None)
        elif isinstance(fact, Cancelled):
            self.cancel = (self.length, fact)
            self.under_way.clear()
        elif isinstance(fact, Reopened):
            for call in fact.again:
                self.results.pop(call, None)
            self.under_way.clear()
            self.watched.clear()
            self.timers.clear()
            self.failed_attempts.clear()
            self.reopened_at = fact.clock
            if fact.is_fork:
                self.is_fork = True
                self.children.clear()
