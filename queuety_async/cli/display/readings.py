"""The monitor's readings as tables, for the list commands and for `top`."""

from collections.abc import Sequence
from datetime import datetime

from rich.console import RenderableType
from rich.text import Text

from queuety_async.cli.display.output import bar, counted, period, status, table
from queuety_async.monitoring import BlockedKey, BudgetUsage, QueueStatus, Waiting, WorkerStatus

MOST_HOLDERS = 3
BAR_WIDTH = 10


def queue_table(queues: Sequence[QueueStatus], now: datetime) -> RenderableType:
    headers = "Queue", "Pending", "Oldest", "Scheduled", "Running", "Buried", "Workers", ""
    rows = (
        (
            each.queue,
            each.pending,
            each.pending_since and now - each.pending_since,
            each.scheduled,
            each.processing,
            each.buried,
            each.workers,
            status("paused") if each.is_paused else None,
        )
        for each in queues
    )
    return table(headers, rows, "No queue has jobs.")


def usage_table(budgets: Sequence[BudgetUsage], *, with_kind: bool = False) -> RenderableType:
    rows = (
        (
            f"{each.kind} {each.name}" if with_kind else each.name,
            _use(each.active_units, each.budget) or each.active_units,
            each.reserved_units or None,
            _use(each.active_jobs, each.concurrency_limit) or each.active_jobs,
            _use(each.rate_used, each.rate, f" per {period(each.rate_per)}"),
            _note(each),
            _holders(each),
        )
        for each in budgets
    )
    headers = "Name", "Units", "Reserved", "Jobs", "Rate", "", "Held by"
    return table(headers, rows, "No limit is set.", spare=("Jobs", "Held by", "Reserved"))


def _use(used: int, allowed: int | None, suffix: str = "") -> Text | None:
    if allowed is None:
        return None
    return (
        bar(used, allowed, "yellow" if used >= allowed else "cyan", BAR_WIDTH) + f" {used}/{allowed}{suffix}"
    )


def _note(usage: BudgetUsage) -> Text | None:
    notes = [status("paused")] if usage.is_paused else []
    for what, live, declared in (
        ("budget", usage.live_budget, usage.declared_budget),
        ("rate", usage.live_rate, usage.declared_rate),
    ):
        if live is not None and declared is not None:
            notes.append(Text(f"declared {what} {declared}", style="dim"))
    return Text(", ").join(notes) if notes else None


def _holders(usage: BudgetUsage) -> str | None:
    named = [
        f"{'permits' if each.is_permit else each.name} ({each.units}{', lost' if each.is_lost else ''})"
        for each in usage.holders[:MOST_HOLDERS]
    ]
    return ", ".join(named + ["…"] * (len(usage.holders) > MOST_HOLDERS)) or None


def waiting_table(waiting: Sequence[Waiting], now: datetime) -> RenderableType:
    rows = (
        (
            each.jobs,
            *(("permits", None, None) if each.is_permit else (each.name, each.queue, each.job_id)),
            now - each.since,
            each.detail,
        )
        for each in waiting
    )
    return table(
        ("Waiting", "Name", "Queue", "First", "For", "Why"),
        rows,
        "No job or permit waits.",
        spare=("First", "Queue"),
    )


def lost_notice(lost_jobs: int) -> list[Text]:
    text = (
        f"{counted(lost_jobs, 'job')} lost a worker. "
        "Such a job is not running, but keeps its units until a live worker takes it back."
    )
    return [Text(text, style="red")] if lost_jobs else []


def blocked_key_table(keys: Sequence[BlockedKey], now: datetime) -> RenderableType:
    rows = ((each.key, each.behind, each.job_id, each.name, now - each.since, each.error) for each in keys)
    headers = "Blocked key", "Behind", "Buried job", "Name", "For", "Error"
    return table(headers, rows, "No key is held by a buried job.", spare=("For", "Name"))


def worker_table(workers: Sequence[WorkerStatus], now: datetime) -> RenderableType:
    rows = (
        (
            each.id,
            f"{each.host}:{each.pid}",
            status("problem" if each.problems else each.status),
            ", ".join(each.queues or ["all"]),
            f"{each.running}/{each.concurrency}",
            each.memory_bytes and f"{each.memory_bytes >> 20} MB",
            now - each.started_at,
        )
        for each in workers
    )
    return table(
        ("Worker", "Process", "Status", "Queues", "Jobs", "Memory", "Up"),
        rows,
        "No worker is alive.",
        spare=("Up", "Process"),
    )
