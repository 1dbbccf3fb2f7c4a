"""Read the state of a schema. No reading grows slower with the backlog."""

from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Literal, TypeVar

import msgspec

from queuety_async.errors import NotFound
from queuety_async.limits.scopes import ScopeKind
from queuety_async.monitoring.calls import Calls, read_calls
from queuety_async.monitoring.order_keys import BLOCKED_KEYS, BlockedKey
from queuety_async.monitoring.permits import COUNT_HELD, PERMITS, Permits
from queuety_async.monitoring.readings import (
    BudgetUsage,
    HandlerStats,
    Holder,
    QueueStatus,
    StoredHandler,
    Waiting,
    WorkerStatus,
)
from queuety_async.monitoring.trees import Branch, read_tree
from queuety_async.store.paging import checked_id
from queuety_async.values.text import checked_name
from queuety_async.values.units import Duration, seconds
from queuety_async.workflows.engine.definition import Definition, read_definition

if TYPE_CHECKING:
    from queuety_async.app import Queuety

T = TypeVar("T")

QUEUES = """
SELECT queue, processing, pending_since, active_units, budget, is_paused, workers,
    json_build_object('value', pending, 'is_capped', 'pending' = ANY (capped)) AS pending,
    json_build_object('value', scheduled, 'is_capped', 'scheduled' = ANY (capped)) AS scheduled,
    json_build_object('value', buried, 'is_capped', 'buried' = ANY (capped)) AS buried
FROM queuety.queue_status ORDER BY queue
"""
BUDGETS = """
SELECT *, '[]'::json AS holders FROM queuety.survey_budgets(
    ARRAY(SELECT unnest(queuety.survey_keys(lower($2), $3)) UNION SELECT unnest($4::text[])))
WHERE $1::text IS NULL OR kind = $1 ORDER BY kind DESC, name
"""
BUDGET = "SELECT *, '[]'::json AS holders FROM queuety.survey_budgets(ARRAY[$1])"
PAUSED = "SELECT FROM queuety.survey_scopes(ARRAY[$1]) WHERE paused_until IS NOT NULL"
HOLDERS = """
SELECT kind, scope_name, json_agg(holder ORDER BY units DESC, name)::text FROM (
    SELECT held.kind, held.name AS scope_name, handler AS name, queuety.shown_queue(queue) AS queue,
        coalesce(concurrency_group, uses_groups[1]) AS concurrency_group, count(DISTINCT id) AS jobs,
        coalesce(sum(held.units) FILTER (WHERE holds_units), 0) AS units,
        (array_agg(id ORDER BY started_at, id))[1] AS job_id, min(started_at) AS since,
        bool_or(worker_id IN (SELECT id FROM queuety.dead_workers)) AS is_lost
    FROM queuety.active_jobs, LATERAL (
        VALUES ('queue', queue, cost_units), ('handler', handler, cost_units),
            ('group', concurrency_group, cost_units)
        UNION ALL SELECT 'group', * FROM unnest(uses_groups, uses_units)
    ) AS held (kind, name, units)
    WHERE held.name IS NOT NULL GROUP BY 1, 2, 3, 4, 5
) AS holder GROUP BY kind, scope_name
"""
WAITING = """
SELECT l.queue, l.handler AS name, l.concurrency_group, (queuety.priorities())[l.priority] AS priority,
    l.ordered_by, l.since, l.job_id, w.scope, w.until,
    json_build_object('value', l.jobs, 'is_capped', l.is_capped) AS jobs,
    coalesce(w.reason, 'more') AS reason,
    coalesce(w.detail, 'they are in further groups of this queue, too many to list') AS detail
FROM (SELECT * FROM queuety.survey_waiting(lower($1)) ORDER BY rank OFFSET $2 LIMIT $3) AS l
-- OFFSET 0 keeps the planner from working out the reason of every waiting job before it joins.
LEFT JOIN LATERAL (SELECT * FROM queuety.waiting_jobs WHERE id = l.job_id OFFSET 0) AS w ON true
ORDER BY l.rank
"""
LOST = """
SELECT id, queue FROM queuety.active_jobs
WHERE worker_id IN (SELECT id FROM queuety.dead_workers WHERE NOT holds_permits)
"""
STATS = """
SELECT CASE WHEN $2 <> 'name' THEN minute END AS minute, CASE WHEN $2 <> 'minute' THEN name END AS name,
    sum(completed) AS completed, sum(failed) AS failed, sum(total_seconds) AS total_seconds,
    max(longest_seconds) AS longest_seconds, sum(waited_seconds) AS waited_seconds,
    max(peak_bytes) AS peak_bytes
FROM queuety.handler_stats
WHERE minute >= date_trunc('minute', queuety.stable_now() - $1 * interval '1 second')
    AND ($3::text IS NULL OR name = $3)
GROUP BY 1, 2 ORDER BY 1, 2
"""
HANDLERS = """
SELECT name, is_step, options,
    (SELECT count(*) FROM queuety.worker_status WHERE h.name = ANY (handlers)) AS workers
FROM queuety.handlers AS h ORDER BY name
"""
NAMES_IN_USE = """
SELECT name FROM (
    SELECT DISTINCT unnest(CASE WHEN $1 = 'queue' THEN ARRAY[queue] ELSE groups END) COLLATE "C" AS name
    FROM (
        SELECT options ->> 'queue' AS queue, ARRAY(
            SELECT jsonb_array_elements_text(jsonb_path_query_array(options, '$.uses[*][0]'))
        ) || (options ->> 'concurrency_group') AS groups
        FROM queuety.handlers
        UNION ALL SELECT queue, ARRAY[concurrency_group] FROM queuety.survey_waiting(lower($2))
        UNION ALL SELECT NULL, uses_groups FROM queuety.waiting_permits
        UNION ALL (
            SELECT queue, uses_groups || concurrency_group FROM queuety.finished_jobs
            ORDER BY id DESC LIMIT 10000)
    ) AS work
    UNION
    SELECT name FROM queuety.survey_budgets(queuety.survey_keys(lower($2), 100))
    WHERE kind = $1 AND (declared_budget IS NOT NULL OR declared_rate IS NOT NULL OR active_jobs > 0)
) AS found WHERE name IS NOT NULL AND queuety.has_text(lower($2), name) ORDER BY length(name), name LIMIT 100
"""
DEFINITION = """
SELECT d.document FROM queuety.runs AS r JOIN queuety.definitions AS d ON d.hash = r.definition
WHERE r.id = $1
"""


class Monitor:
    """Readings of an open app's schema. They change nothing and take no lock that a worker waits for."""

    def __init__(self, app: "Queuety") -> None:
        self._db = app.db

    async def now(self) -> datetime:
        """The database's clock, which every time in a reading follows."""
        now: datetime = (await self._db.fetch("SELECT queuety.now()"))[0][0]
        return now

    async def queues(self) -> list[QueueStatus]:
        return await self._read(list[QueueStatus], QUEUES)

    async def budgets(
        self,
        kind: ScopeKind | None = None,
        *,
        search: str | None = None,
        most_idle: int | None = None,
        also: Iterable[tuple[ScopeKind, str]] = (),
    ) -> list[BudgetUsage]:
        """Each queue, group and handler that has a limit or is in use, and each pattern.

        Args:
            search: A part of the name, in either case.
            most_idle: How many to give at most, by name, of those that are neither in use nor paused.
            also: The kinds and names of more to give, even if they have no limit of their own.
        """
        keys = [_key(*scope) for scope in also]
        budgets = await self._read(list[BudgetUsage], BUDGETS, kind, _search(search), most_idle, keys)
        return await self._with_holders(budgets)

    async def budget(self, kind: ScopeKind, name: str) -> BudgetUsage:
        """The limits in force for one name, its own or a pattern's, and their use."""
        [budget] = await self._with_holders(await self._read(list[BudgetUsage], BUDGET, _key(kind, name)))
        return budget

    async def _with_holders(self, budgets: list[BudgetUsage]) -> list[BudgetUsage]:
        holders = {(kind, name): text for kind, name, text in await self._db.fetch(HOLDERS)}
        for budget in budgets:
            budget.holders.extend(
                msgspec.json.decode(holders.get((budget.kind, budget.name), "[]"), type=list[Holder])
            )
        return budgets

    async def is_paused(self, kind: ScopeKind, name: str) -> bool:
        """Whether a queue or group is paused, by its name or by a pattern."""
        return bool(await self._db.fetch(PAUSED, _key(kind, name)))

    async def waiting(
        self, search: str | None = None, *, skip: int = 0, limit: int | None = None
    ) -> list[Waiting]:
        """What waits and why: the largest backlog first, and what is not due last.

        `search` is a part of a queue's, a group's or a handler's name, or of an `ordered_by` key.
        """
        return await self._read(list[Waiting], WAITING, _search(search), skip, limit)

    async def blocked_keys(self, search: str | None = None) -> list[BlockedKey]:
        """Up to 100 `ordered_by` keys that a buried job holds, the one with the most jobs behind it first."""
        return await self._read(list[BlockedKey], BLOCKED_KEYS, _search(search))

    async def permits(self, search: str | None = None) -> Permits:
        """The permits that wait or are held. `search` is a part of a group's or an account's name."""
        [permits] = await self._read(list[Permits], PERMITS, _search(search))
        return permits

    async def count_held_permits(self) -> int:
        count: int = (await self._db.fetch(COUNT_HELD))[0][0]
        return count

    async def lost_jobs(self) -> dict[int, str]:
        """The queue of each job whose worker has died, by id. The views still count these as running."""
        return dict(await self._db.fetch(LOST))

    async def workers(self) -> list[WorkerStatus]:
        return await self._read(list[WorkerStatus], "SELECT * FROM queuety.worker_status ORDER BY id")

    async def stats(
        self,
        last: Duration = 3600,
        *,
        by: Literal["name", "minute", "both"] = "name",
        name: str | None = None,
    ) -> list[HandlerStats]:
        """Attempts that ended lately, by handler, by minute or by both. A minute with none is left out."""
        name = None if name is None else checked_name(name, "a handler's name")
        return await self._read(list[HandlerStats], STATS, seconds(last, "last"), by, name)

    async def handlers(self) -> list[StoredHandler]:
        return await self._read(list[StoredHandler], HANDLERS)

    async def definition(self, run_id: int) -> Definition:
        """The definition that a workflow run or a machine follows."""
        for (document,) in await self._db.fetch(DEFINITION, checked_id(run_id, "run")):
            return read_definition(document)
        raise _no_run(run_id)

    async def tree(self, run_id: int) -> Branch:
        """A run or machine and its descendants, with each branch's total spend."""
        if tree := await read_tree(self._db, checked_id(run_id, "run")):
            return tree
        raise _no_run(run_id)

    async def calls(self, run_id: int) -> Calls:
        """The latest calls of a durable function, and what it waits for."""
        return await read_calls(self._db, checked_id(run_id, "run"))

    async def run_names(self, run_ids: Iterable[int]) -> dict[int, str]:
        """The names of those of these runs that are not purged."""
        return dict(
            await self._db.fetch("SELECT id, name FROM queuety.run_status WHERE id = ANY ($1)", list(run_ids))
        )

    async def names_in_use(self, kind: ScopeKind, search: str) -> list[str]:
        """Names that contain `search`, of queues or groups that a handler, a limit or a recent job has."""
        return [name for (name,) in await self._db.fetch(NAMES_IN_USE, kind, _search(search))]

    async def _read(self, shape: type[T], sql: str, *args: object) -> T:
        [(text,)] = await self._db.fetch(f"SELECT coalesce(json_agg(r), '[]')::text FROM ({sql}) AS r", *args)
        return msgspec.json.decode(text, type=shape)


def _key(kind: ScopeKind, name: str) -> str:
    return f"{kind}:{checked_name(name, f'the name of a {kind}')}"


def _search(text: str | None) -> str | None:
    return checked_name(text, "the search") if text else None


def _no_run(run_id: int) -> NotFound:
    return NotFound(f"There is no run {run_id}. It may be purged, or its transaction not committed.")
