"""The commands that workflow runs and machines both have."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec
import typer
from rich.console import RenderableType

from queuety_async.app import Queuety
from queuety_async.cli import inputs
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import Report, bar, counted, fields, page, progress, status, table
from queuety_async.cli.inputs import Id, id_option
from queuety_async.cli.mistakes import Mistake
from queuety_async.values.text import brief
from queuety_async.workflows.catalog import Runs
from queuety_async.workflows.handle import Limits, RunHandle
from queuety_async.workflows.status import Budget

# For each limit, the field of a `Budget` that holds its use.
USE_OF = {limit: limit.removeprefix("max_") for limit in Limits.__annotations__} | {
    "max_state_bytes": "public_state_bytes"
}


def budget_table(budget: Budget) -> RenderableType:
    rows = []
    for limit_name, use_name in USE_OF.items():
        limit, used = getattr(budget, limit_name), getattr(budget, use_name, None)
        if limit is not None or used is not None:
            rows.append((limit_name, used, limit, "" if None in (limit, used) else bar(used or 0, limit)))
    return table(("Budget", "Used", "Limit", ""), rows)


def _place(run: Any) -> str | None:
    place: str | None = getattr(run, "current_step_name", None) or getattr(run, "current_state", None)
    if getattr(run, "parts_total", None):
        return f"{place} ({run.parts_succeeded + run.parts_failed} of {run.parts_total})"
    return place


async def now_at(handle: RunHandle[Any], *notes: str) -> Report:
    """Where a run stands after a change."""
    run = await handle.status()
    at = f", at {place}" if (place := _place(run)) and not run.finished_at else ""
    return Report(run, f"{'Machine' if handle.is_machine else 'Run'} {run.id} is {run.status}{at}.", *notes)


def add_reading(cli: typer.Typer, noun: str, runs_of: Callable[[Queuety], Runs[Any, Any]]) -> None:
    @connected(cli, "list")
    async def list_runs(
        app: Queuety,
        state: Annotated[
            str | None, typer.Option("--status", metavar="STATUS", help="Such as failed.")
        ] = None,
        name: inputs.Named = None,
        tag: Annotated[
            list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only those with it.")
        ] = None,
        parent: Annotated[int | None, id_option("--parent", "Only the children of this run.")] = None,
        before: inputs.Before = None,
        limit: inputs.Limit = 50,
    ) -> Report:
        """List them, newest first."""
        runs = await runs_of(app).list(
            status=state,
            name=name,
            tags=inputs.read_tags(tag),
            parent_id=parent,
            before=before,
            limit=limit,
        )
        rows = (
            (
                run.id,
                run.name,
                status(run.status),
                _place(run),
                run.budget.cost_units,
                run.budget.spend,
                run.created_at,
                run.error,
            )
            for run in runs
        )
        headers = "ID", "Name", "Status", "At", "Cost", "Spend", "Created", "Error"
        return page(runs, limit, table(headers, rows, f"No {noun}s.", spare=("Created", "Spend", "Cost")))

    @connected(cli, "status")
    async def show_status(app: Queuety, run_id: Id) -> Report:
        """Show one, with its version, hash, key and budget."""
        run = await runs_of(app).get(run_id).status()
        values = {"id": run.id, "name": run.name, "status": None} | msgspec.structs.asdict(run)
        values |= {
            "status": status(run.status),
            "budget": None,
            "tags": run.tags or None,
            "root_id": run.parent_id and run.root_id,
            "state": values.pop("state"),
        }
        return Report(run, fields(values), "", budget_table(run.budget))

    @connected(cli)
    async def find(app: Queuety, key: Annotated[str, typer.Argument(metavar="KEY")]) -> Report:
        """Show the one that has an idempotency key."""
        if (found := await runs_of(app).find(idempotency_key=key)) is None:
            raise Mistake(f"No {noun} has the idempotency key {brief(key)}.")
        return await show_status(app, found.id)

    @connected(cli)
    async def timeline(app: Queuety, run_id: Id) -> Report:
        """Show all that has happened to one."""
        entries = await runs_of(app).get(run_id).timeline()
        rows = (
            (each.number, each.at, each.kind, each.step_name, each.detail, each.output or None)
            for each in entries
        )
        return Report(
            entries,
            table(("#", "Time", "Event", "At", "Detail", "Output"), rows, "Nothing yet.", spare=("Output",)),
        )

    @connected(cli)
    async def state(
        app: Queuety,
        run_id: Id,
        at: Annotated[
            int | None, typer.Option(metavar="N", help="After this transition. 0 is the start.")
        ] = None,
    ) -> Report:
        """Print one's state, as JSON."""
        run = runs_of(app).get(run_id)
        return Report((await run.status()).state if at is None else await run.state_at(at))

    @connected(cli)
    async def artifacts(app: Queuety, run_id: Id) -> Report:
        """Print one's artifacts, as JSON."""
        return Report(await runs_of(app).get(run_id).artifacts())

    @connected(cli)
    async def export(app: Queuety, run_id: Id) -> Report:
        """Print all that is stored of one, as JSON."""
        return Report(await runs_of(app).get(run_id).export())


def add_changing(cli: typer.Typer, noun: str, runs_of: Callable[[Queuety], Runs[Any, Any]]) -> None:
    @connected(cli)
    async def cancel(
        app: Queuety,
        run_id: Id,
        descendants: Annotated[
            bool, typer.Option("--descendants", help="The whole tree below it too.")
        ] = False,
    ) -> Report:
        """Stop one."""
        run = runs_of(app).get(run_id)
        await run.cancel(descendants=descendants)
        return await now_at(run)

    @connected(cli)
    async def set_limits(
        app: Queuety,
        run_id: Id,
        limits: Annotated[
            list[str],
            typer.Argument(metavar="LIMIT=N...", help="Such as max_cost_units=200, or max_spend=none."),
        ],
    ) -> Report:
        """Change one's limits."""
        handle = runs_of(app).get(run_id)
        await handle.set_limits(**dict(map(_limit, limits)))
        run = await handle.status()
        return Report(run, budget_table(run.budget))

    @connected(cli)
    async def delete(app: Queuety, run_id: Id) -> Report:
        """Delete one that has ended, and all that it stored."""
        await runs_of(app).get(run_id).delete()
        return Report({"deleted": 1}, f"Deleted {noun} {run_id}.")

    @connected(cli)
    async def purge(
        app: Queuety,
        state: Annotated[
            Literal["completed", "failed", "cancelled"], typer.Option("--status", case_sensitive=False)
        ] = "completed",
        older_than: inputs.OlderThan = "0",
        name: inputs.Named = None,
        yes: inputs.Yes = False,
    ) -> Report:
        """Delete those that ended with one status."""
        age = await inputs.confirm_deletion(f"{state} {noun}s", older_than, yes, name=name)
        with progress("Deleted") as count_to:
            count = await runs_of(app).purge(status=state, older_than=age, name=name, on_progress=count_to)
        return Report({"deleted": count}, f"Deleted {counted(count, noun)}.")


def _limit(text: str) -> tuple[str, int | None]:
    name, _, value = (part.strip() for part in text.lower().partition("="))
    name = name.replace("-", "_")
    if name not in USE_OF:
        raise Mistake(f"There is no limit {brief(name)}. The limits are {', '.join(USE_OF)}.")
    try:
        return name, None if value == "none" else int(value)
    except ValueError:
        raise Mistake(f"{name} takes a whole number or none, as in {name}=200, not {brief(value)}.") from None
