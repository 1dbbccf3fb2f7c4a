"""Read a run's past: its timeline, its earlier states, and its export."""

from typing import Any

import msgspec

from queuety_async.errors import NotFound
from queuety_async.spend.owner import NOBODY, current_owner
from queuety_async.store.connections import Queries
from queuety_async.values import codec
from queuety_async.values.units import whole
from queuety_async.workflows.engine.changes import apply_change, read_changes
from queuety_async.workflows.engine.definition import TREE_LIMITS, read_definition
from queuety_async.workflows.engine.effects import ForkPoint
from queuety_async.workflows.engine.run import BodyProgress, Progress, read_progress
from queuety_async.workflows.engine.state import split
from queuety_async.workflows.status import RunStatus, TimelineEntry
from queuety_async.workflows.storage.dispatch import Bundle, RunCall

EXPORT_FORMAT = 2

READ_TIMELINE = """
SELECT transition, kind, step_name, at, detail, output::text, changes::text FROM queuety.workflow_events
WHERE workflow_id = $1 ORDER BY position
"""
READ_RUN = """
SELECT r.initial_state, r.state, r.result, d.is_durable, d.document, r.account, r.tags::text, r.progress
FROM queuety.runs AS r JOIN queuety.definitions AS d ON d.hash = r.definition WHERE r.id = $1
"""
# A fork's history begins with the transition that it was forked at, which is also its transition 0.
READ_PATCHES = """
SELECT position, transition, kind, CASE WHEN fact IS NULL THEN patch END AS patch, changes, forgotten,
    resume, at
FROM queuety.history
WHERE run_id = $1 AND position <= (
    SELECT min(position) FROM queuety.history
    WHERE run_id = $1 AND resume IS NOT NULL AND (transition = $2 OR $2 = 0 AND kind = 'forked'))
ORDER BY position
"""
READ_SPEND = """
SELECT coalesce((SELECT spend + inherited FROM queuety.meters WHERE id = $1), 0)
    - coalesce(sum(amount), 0)::bigint
FROM queuety.charges WHERE run_id = $1 AND at > $2
"""
READ_ARTIFACTS = """
SELECT name, value FROM queuety.attachments WHERE owner_id = $1 AND kind = 'run_artifact' ORDER BY name
"""
# A fork is not cancelled, so it keeps nothing that its source did after being told of a cancel.
MEASURE_RECORD = """
SELECT count(*) AS length, coalesce(sum(octet_length(patch)), 0) AS bytes,
    coalesce(max(position), 0) AS through, coalesce(max(transition), 0) AS transitions
FROM queuety.history WHERE run_id = $1 AND fact IS NOT NULL AND position <= least($2, (
    SELECT min(position) FROM queuety.history WHERE run_id = $1 AND kind = 'cancelling'))
"""
COPY_RECORD = """
WITH copied AS (
    INSERT INTO queuety.history (
        run_id, at, position, transition, kind, step_name, resume, patch, detail, fact)
    SELECT $2, at, position, transition, kind, step_name, resume, patch, detail, fact FROM queuety.history
    WHERE run_id = $1 AND fact IS NOT NULL AND position <= $3 RETURNING 1
)
SELECT count(*) FROM copied
"""
READ_SIGNALS = """
SELECT name, payload, idempotency_key, is_consumed, at FROM queuety.signals WHERE run_id = $1 ORDER BY number
"""


async def timeline(connection: Queries, run_id: int) -> list[TimelineEntry]:
    rows = await connection.fetch(READ_TIMELINE, run_id)
    return [
        TimelineEntry(
            number, kind, step, at, detail, output and codec.decode(output), changes and codec.decode(changes)
        )
        for number, kind, step, at, detail, output, changes in rows
    ]


async def state_at(connection: Queries, run_id: int, number: int) -> str:
    [run] = await connection.fetch(READ_RUN, run_id)
    return replayed(_first_state(run), await _entries_up_to(connection, run_id, number))


async def fork_at(connection: Queries, run_id: int, number: int) -> RunCall:
    """A run that starts where this one was after a transition, under the limits that it has now."""
    [run] = await connection.fetch(READ_RUN, run_id)
    entries = await _entries_up_to(connection, run_id, number)
    # A fork is the root of a tree of its own, so it can't lean on an ancestor's limits.
    limits = {
        budget: limit
        for budget, limit in (read_progress(run["progress"]).limits or {}).items()
        if limit is not None or budget not in TREE_LIMITS
    }
    progress, spend = Progress(limits=limits or None), 0
    if entries:
        last = entries[-1]
        point = msgspec.json.decode(last["resume"], type=ForkPoint)
        progress = msgspec.structs.replace(
            progress, transitions=last["transition"], **msgspec.structs.asdict(point)
        )
        [(spend,)] = await connection.fetch(READ_SPEND, run_id, last["at"])
    if run["is_durable"]:
        await _keep_record(connection, run_id, entries[-1]["position"] if number else 0, run, progress)
    # What the fork inherits from where it is made wins over what its source had.
    owner = current_owner(None) or NOBODY
    return RunCall(
        Bundle(read_definition(run["document"])),
        replayed(_first_state(run), entries),
        account=owner.account or run["account"],
        tags=codec.decode(run["tags"] or "{}") | (owner.tags or {}) or None,
        progress=codec.dump(progress),
        spend=spend,
    )


async def _keep_record(connection: Queries, run_id: int, position: int, run: Any, fork: Progress) -> None:
    """Give a fork the facts of a durable function up to `position`. `copy_record` stores them."""
    [record] = await connection.fetch(MEASURE_RECORD, run_id, position)
    progress = read_progress(run["progress"])
    source, fork.deadline = progress.body or BodyProgress(), progress.deadline
    fork.entries, fork.transitions = record["through"], record["transitions"]
    fork.body = BodyProgress(
        calls=source.calls,
        length=record["length"],
        bytes=record["bytes"],
        began_at=source.began_at if record["length"] else None,
        reopening={"is_fork": True},
        priority=source.priority,
    )


async def copy_record(connection: Queries, run_id: int, fork_id: int, fork: RunCall) -> None:
    progress = read_progress(fork.progress)
    assert progress.body is not None
    [(copied,)] = await connection.fetch(COPY_RECORD, run_id, fork_id, progress.entries)
    if copied != progress.body.length:
        raise NotFound(f"Run {run_id} started over or was deleted while it was being forked.")


async def _entries_up_to(connection: Queries, run_id: int, number: int) -> list[Any]:
    number = whole(number, "the transition's number", minimum=0, maximum=2**31 - 1)
    entries = await connection.fetch(READ_PATCHES, run_id, number)
    if number and not entries:
        raise NotFound(
            f"Run {run_id} has made no transition {number}, or retention has deleted it. "
            "Its timeline numbers them."
        )
    return entries


def _first_state(run: Any) -> str:
    """The state of a durable function is its arguments, which change only when it starts over."""
    return str((run["is_durable"] and run["state"]) or run["initial_state"])


def replayed(initial_state: str, entries: list[Any]) -> str:
    """The state after these rows of a run's history. Only a value that has changes is ever decoded."""
    state: dict[str, Any] = split(initial_state)
    for entry in entries:
        if entry["kind"] == "trimmed":
            state = {}  # Its patch is the whole state.
        state |= split(entry["patch"] or "{}")
        for change in read_changes(entry["changes"] or "[]"):
            if isinstance(value := state[key := str(change.path[0])], msgspec.Raw):
                state[key] = codec.decode(value)
            apply_change(state, change)
        for key in codec.decode(entry["forgotten"] or "[]"):
            state.pop(key, None)
    return codec.dump(state)


async def export(connection: Queries, status: RunStatus) -> dict[str, Any]:
    [run] = await connection.fetch(READ_RUN, status.id)
    signals = await connection.fetch(READ_SIGNALS, status.id)
    artifacts = await connection.fetch(READ_ARTIFACTS, status.id)
    document = {
        "format": EXPORT_FORMAT,
        **msgspec.structs.asdict(status),
        "definition": msgspec.Raw(run["document"]),
        "history": await timeline(connection, status.id),
        "signals": [dict(signal, payload=msgspec.Raw(signal["payload"])) for signal in signals],
        "artifacts": {name: msgspec.Raw(value) for name, value in artifacts},
    }
    if run["is_durable"]:
        document["result"] = msgspec.Raw(run["result"] or "null")
    exported: dict[str, Any] = codec.decode(codec.dump(document))
    return exported
