"""Read a run's past: its timeline, its earlier states, and its export."""

from typing import Any

import msgspec

from queuety_async import codec
from queuety_async.errors import NotFound
from queuety_async.jobs.streams import READ_ARTIFACTS
from queuety_async.store.database import Database
from queuety_async.store.link import Queries
from queuety_async.units import whole
from queuety_async.workflows.definition import read_definition
from queuety_async.workflows.dispatch import Bundle, RunCall
from queuety_async.workflows.run import Progress
from queuety_async.workflows.state import split
from queuety_async.workflows.status import RunStatus, TimelineEntry

EXPORT_FORMAT = 1

READ_TIMELINE = """
SELECT transition, kind, step_name, at, detail, output::text FROM queuety.workflow_events
WHERE workflow_id = $1 ORDER BY position
"""
READ_RUN = """
SELECT r.initial_state, d.document, r.tags::text, r.created_at, r.progress,
    (SELECT transition - (resume IS NOT NULL)::integer FROM queuety.history WHERE run_id = r.id AND position = 1) AS first
FROM queuety.runs AS r JOIN queuety.definitions AS d ON d.hash = r.definition WHERE r.id = $1
"""
READ_PATCHES = """
SELECT patch, forgotten, resume, at FROM queuety.history
WHERE run_id = $1 AND position <= (
    SELECT position FROM queuety.history WHERE run_id = $1 AND transition = $2 AND resume IS NOT NULL)
ORDER BY position
"""
READ_SPEND = "SELECT coalesce(sum(amount), 0)::bigint FROM queuety.charges WHERE run_id = $1 AND at <= $2"
READ_SIGNALS = "SELECT name, payload, idempotency_key, is_consumed, at FROM queuety.signals WHERE run_id = $1 ORDER BY number"


async def timeline(link: Queries, run_id: int) -> list[TimelineEntry]:
    rows = await link.fetch(READ_TIMELINE, run_id)
    return [
        TimelineEntry(number, kind, step, at, detail, output and codec.decode(output))
        for number, kind, step, at, detail, output in rows
    ]


async def at_transition(db: Database, run_id: int, number: int) -> RunCall:
    """A run that starts where this one was after a transition. 0 is its start."""
    number = whole(number, "the transition's number", minimum=0, maximum=2**31 - 1)
    [run] = await db.fetch(READ_RUN, run_id)
    rows = await db.fetch(READ_PATCHES, run_id, number)
    if not rows and (number or run["first"]):
        raise NotFound(f"Run {run_id} has made no transition {number}. Its timeline numbers them.")
    state = split(run["initial_state"])
    for patch, forgotten, _, _ in rows:
        state |= split(patch or "{}")
        for key in codec.decode(forgotten or "[]"):
            state.pop(key, None)
    call = RunCall(
        Bundle(read_definition(run["document"])), codec.dump(state), tags=codec.decode(run["tags"] or "null")
    )
    if rows:
        position, cost, started, loops = msgspec.json.decode(
            rows[-1]["resume"], type=tuple[int, int, int, dict[int, int] | None]
        )
        call.progress = codec.dump(
            Progress(
                position=position, transitions=number, cost_units=cost, started_workflows=started, loops=loops
            )
        )
        [(call.spend,)] = await db.fetch(READ_SPEND, run_id, rows[-1]["at"])
    return call


async def export(link: Queries, status: RunStatus) -> dict[str, Any]:
    [run] = await link.fetch(READ_RUN, status.id)
    signals = await link.fetch(READ_SIGNALS, status.id)
    artifacts = await link.fetch(READ_ARTIFACTS, status.id, "run_artifact")
    document = {
        "format": EXPORT_FORMAT,
        **msgspec.structs.asdict(status),
        "definition": msgspec.Raw(run["document"]),
        "history": await timeline(link, status.id),
        "signals": [dict(signal, payload=msgspec.Raw(signal["payload"])) for signal in signals],
        "artifacts": {name: msgspec.Raw(value) for name, value in artifacts},
    }
    exported: dict[str, Any] = codec.decode(codec.dump(document))
    return exported
