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
from queuety_async.workflows.engine.run import Progress, read_progress
from queuety_async.workflows.engine.state import split
from queuety_async.workflows.status import RunStatus, TimelineEntry
from queuety_async.workflows.storage.dispatch import Bundle, RunCall

EXPORT_FORMAT = 1

READ_TIMELINE = """
SELECT transition, kind, step_name, at, detail, output::text, changes::text FROM queuety.workflow_events
WHERE workflow_id = $1 ORDER BY position
"""
READ_RUN = """
SELECT r.initial_state, d.document, r.account, r.tags::text, r.progress
FROM queuety.runs AS r JOIN queuety.definitions AS d ON d.hash = r.definition WHERE r.id = $1
"""
# A fork's history begins with the transition that it was forked at, which is also its transition 0.
READ_PATCHES = """
SELECT transition, kind, patch, changes, forgotten, resume, at FROM queuety.history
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
    return replayed(run["initial_state"], await _entries_up_to(connection, run_id, number))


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
    # What the fork inherits from where it is made wins over what its source had.
    owner = current_owner(None) or NOBODY
    return RunCall(
        Bundle(read_definition(run["document"])),
        replayed(run["initial_state"], entries),
        account=owner.account or run["account"],
        tags=codec.decode(run["tags"] or "{}") | (owner.tags or {}) or None,
        progress=codec.dump(progress),
        spend=spend,
    )


async def _entries_up_to(connection: Queries, run_id: int, number: int) -> list[Any]:
    number = whole(number, "the transition's number", minimum=0, maximum=2**31 - 1)
    entries = await connection.fetch(READ_PATCHES, run_id, number)
    if number and not entries:
        raise NotFound(
            f"Run {run_id} has made no transition {number}, or retention has deleted it. "
            "Its timeline numbers them."
        )
    return entries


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
    exported: dict[str, Any] = codec.decode(codec.dump(document))
    return exported
