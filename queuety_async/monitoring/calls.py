"""The calls of a durable function, put together from its record, its jobs and its progress."""

from datetime import UTC, datetime
from typing import Any

import msgspec

from queuety_async.durable.replay import record
from queuety_async.errors import NotFound
from queuety_async.monitoring.durations import duration
from queuety_async.monitoring.excerpt import excerpt
from queuety_async.store.database import Database
from queuety_async.workflows.engine.run import BodyProgress, read_progress

MOST_FACTS = 300

RUN = "SELECT created_at, finished_at, progress FROM queuety.runs WHERE id = $1"
FACTS = f"""
SELECT at, fact, {excerpt("patch", 2000)} FROM (
    SELECT * FROM queuety.history WHERE run_id = $1 AND fact IS NOT NULL
    ORDER BY position DESC LIMIT {MOST_FACTS + 1}
) AS latest ORDER BY position
"""
# A job's epoch is the number of its call. OFFSET 0 keeps each view a lookup by id.
JOBS = f"""
SELECT number, j.*, w.reason, w.detail AS why FROM (
    SELECT id, epoch AS number FROM queuety.jobs WHERE run_id = $1 AND epoch = ANY ($2)
    UNION ALL SELECT id, epoch FROM queuety.finished_jobs WHERE run_id = $1 AND epoch = ANY ($2)
) AS found
CROSS JOIN LATERAL (
    SELECT id, status, attempts, started_at, finished_at, spend, error, {excerpt("payload", 2000)}
    FROM queuety.job_status WHERE id = found.id OFFSET 0
) AS j
LEFT JOIN LATERAL (SELECT * FROM queuety.waiting_jobs WHERE id = found.id OFFSET 0) AS w ON true
"""
CHILDREN = f"""
SELECT id, status, finished_at, {excerpt("initial_state", 2000)} FROM queuety.runs WHERE id = ANY ($1)
"""


class RecordedCall(msgspec.Struct):
    """One call. It waited from `called_at` to `started_at`, and then ran until `ended_at`.

    The start of a step or of a wait for a signal is not recorded, so the event before it stands in.
    """

    kind: record.CallKind
    name: str
    status: str
    called_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None
    due_at: datetime | None = None
    attempts: int | None = None
    spend: int | None = None
    arguments: str | None = None
    result: str | None = None
    error: str | None = None
    why_it_waits: str | None = None
    job_id: int | None = None
    child_id: int | None = None

    @property
    def title(self) -> str:
        return f"timer of {duration(float(self.name))}" if self.kind == "timer" else self.name


class Calls(msgspec.Struct, frozen=True):
    """If `is_capped`, these are only the latest calls. `why_body_waits` is set while no worker runs it."""

    calls: list[RecordedCall]
    is_capped: bool
    signals: list[str]
    why_body_waits: str | None
    is_held: bool
    has_finally_left: bool


async def read_calls(db: Database, run_id: int) -> Calls:
    rows = await db.fetch(RUN, run_id)
    if not rows:
        raise NotFound(f"There is no run {run_id}. It may have been purged.")
    [run] = rows
    body = read_progress(run["progress"]).body or BodyProgress()
    facts = await db.fetch(FACTS, run_id)
    is_capped = len(facts) > MOST_FACTS
    reader = _RecordReader(facts[0]["at"] if is_capped else run["created_at"])
    for row in facts[is_capped:]:
        reader.add(record.read_fact(row["fact"]), row["at"], row["patch"])

    jobs = {row["number"]: row for row in await db.fetch(JOBS, run_id, [*reader.numbered, body.job])}
    for number, call in reader.numbered.items():
        if call.kind == "job" and number in jobs:
            _add_job(call, jobs[number])
    children = {call.child_id: call for call in reader.calls if call.child_id}
    for child in await db.fetch(CHILDREN, list(children)):
        call = children[child["id"]]
        call.arguments = child["initial_state"]
        if call.ended_at is None:
            call.status, call.ended_at = child["status"], child["finished_at"]

    body_job = jobs.get(body.job)
    reader.finish(body, run["finished_at"], is_running=bool(body_job and body_job["status"] == "processing"))
    reason = body_job and body_job["reason"]
    return Calls(
        reader.calls,
        is_capped,
        signals=[] if run["finished_at"] else body.signals or [],
        why_body_waits=body_job["why"] if body_job and reason != "ready" else None,
        is_held=reason == "needs_other_code",
        has_finally_left=bool(body.report_number) and not body.has_ended,
    )


def _add_job(call: RecordedCall, job: Any) -> None:
    call.job_id, call.arguments, call.spend = job["id"], job["payload"], job["spend"]
    call.attempts, call.why_it_waits = job["attempts"], job["why"]
    call.started_at = None if job["why"] else job["started_at"]
    if call.ended_at is None:
        call.status, call.error = job["status"], job["error"]
    call.ended_at = job["finished_at"] or call.ended_at


class _RecordReader:
    """Folds the facts of a record, in order, into one entry for each call."""

    def __init__(self, began_at: datetime) -> None:
        self.calls: list[RecordedCall] = []
        self.numbered: dict[int, RecordedCall] = {}
        self._open: dict[record.CallId, RecordedCall] = {}
        self._last_at = began_at

    def add(self, fact: record.AnyFact, at: datetime, value: str | None) -> None:
        match fact:
            case record.Started():
                call = self.numbered[fact.number] = self._call(fact.call, at)
                call.child_id = fact.child_id
            case record.TimerSet():
                self._call(fact.call, at).due_at = _moment(fact.due)
            case record.AttemptFailed():
                call = self._call(fact.call, self._last_at)
                call.attempts, call.error, call.due_at = fact.attempts, fact.error, _moment(fact.due)
            case record.Result():
                call = self._end(fact.call, "failed" if fact.failure else "completed", at)
                call.result, call.error = value, str(fact.failure.exception()) if fact.failure else None
                if call.kind == "step":
                    call.attempts = (call.attempts or 0) + 1
            case record.GivenUp():
                self._end(fact.call, "cancelled", at)
            case _:  # The run was cancelled, retried or forked, so nothing is under way any more.
                for id in list(self._open):
                    self._end(id, "cancelled", at)
        self._last_at = at

    def finish(self, body: BodyProgress, finished_at: datetime | None, *, is_running: bool) -> None:
        """Add what the body waits for that has no fact yet, and close what it no longer waits for."""
        for id, call in list(self._open.items()):
            if call.ended_at is None and (finished_at or (id.kind == "timer" and body.due is None)):
                self._end(
                    id, "not_needed" if id.kind == "timer" else "cancelled", finished_at or self._last_at
                )
        if finished_at:
            return
        for name in body.signals or ():
            self._call(record.CallId("signal", name), self._last_at)
        if is_running and body.waits_for and all(id.name != body.waits_for for id in self._open):
            self._call(record.CallId("step", body.waits_for), self._last_at)

    def _call(self, id: record.CallId, at: datetime) -> RecordedCall:
        if id not in self._open:
            only_waits = id.kind in ("timer", "signal", "result")
            call = RecordedCall(id.kind, id.name, "waiting" if only_waits else "running", at)
            call.started_at = None if only_waits else at
            self._open[id] = call
            self.calls.append(call)
        return self._open[id]

    def _end(self, id: record.CallId, status: str, at: datetime) -> RecordedCall:
        call = self._call(id, self._last_at)
        del self._open[id]
        call.status, call.ended_at, call.due_at = status, at, None
        return call


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
