"""The commands that workflow runs and machines both have."""

from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import typer
from rich.console import RenderableType

from queuety_async.app import Queuety
from queuety_async.cli import inputs
from queuety_async.cli.commands.many import act_on_many
from queuety_async.cli.connected import connected
from queuety_async.cli.display.output import (
    Report,
    bar,
    counted,
    fields,
    lines,
    page,
    progress,
    reported,
    status,
    table,
)
from queuety_async.cli.display.streams import follow
from queuety_async.cli.inputs import Id, id_option
from queuety_async.cli.mistakes import Mistake
from queuety_async.monitoring import Monitor
from queuety_async.monitoring.run_limits import RUN_LIMITS, run_limits
from queuety_async.operations import runs as operations
from queuety_async.operations.many import Section
from queuety_async.values.text import brief
from queuety_async.workflows.catalog import RunFilters, Runs
from queuety_async.workflows.status import Budget


def budget_table(budget: Budget) -> RenderableType:
    rows = [
        (
            each.name,
            each.used,
            each.limit,
            "" if each.used is None or each.limit is None else bar(each.used, each.limit),
        )
        for each in run_limits(budget)
        if each.limit is not None or each.used is not None
    ]
    return table(("Budget", "Used", "Limit", ""), rows)


def run_filters(
    state: Annotated[str | None, typer.Option("--status", metavar="STATUS", help="Such as failed.")] = None,
    name: inputs.Named = None,
    tags: inputs.Tags = None,
    account: inputs.OfAccount = None,
    parent: Annotated[int | None, id_option("--parent", "Only the children of this run.")] = None,
    before: inputs.Before = None,
) -> RunFilters:
    return RunFilters(
        status=state, name=name, tags=inputs.read_tags(tags), account=account, parent_id=parent, before=before
    )


def add_reading(cli: typer.Typer, noun: str, runs_of: Callable[[Queuety], Runs[Any, Any]]) -> None:
    @connected(cli, "list", filters=run_filters)
    async def list_runs(app: Queuety, filters: RunFilters, limit: inputs.Limit = 50) -> Report:
        """List them, newest first."""
        runs = await runs_of(app).list(limit=limit, **filters)
        rows = (
            (
                run.id,
                run.name,
                status(run.status),
                operations.place_of(run),
                run.budget.cost_units,
                run.budget.spend,
                run.created_at,
                run.error,
            )
            for run in runs
        )
        headers = "ID", "Name", "Status", "At", "Units", "Spend", "Created", "Error"
        return page(runs, limit, table(headers, rows, f"No {noun}s.", spare=("Created", "Spend", "Units")))

    @connected(cli, "status")
    async def show_status(app: Queuety, run_id: Id) -> Report:
        """Show one, with its version, hash, key and budget."""
        run = await runs_of(app).get(run_id).status()
        values = {"id": run.id, "name": run.name, "status": None} | msgspec.structs.asdict(run)
        values |= {
            "status": status(run.status),
            "error": run.error and lines(run.error),
            "definition_version": run.definition_version or "(none)",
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
    async def tree(app: Queuety, run_id: Id, limit: inputs.Limit = 50) -> Report:
        """Show the runs below one, with each branch's total spend, the costliest first."""
        top = await Monitor(app).tree(run_id)
        shown = [(0, top), *((depth + 1, branch) for depth, branch in top.outline(limit))]
        rows = (
            (
                each.id,
                "  " * depth + each.name,
                status(each.status),
                each.runs_below,
                each.spend,
                each.total_spend,
            )
            for depth, each in shown
        )
        cut = ["The tree is too large to read whole, so these totals are too low."] if top.is_capped else []
        return Report(
            [msgspec.structs.replace(each, children=[]) for _, each in shown],
            table(("ID", "Name", "Status", "Runs below", "Own spend", "Branch total"), rows),
            *cut,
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
    async def stream(
        app: Queuety,
        run_id: Id,
        descendants: Annotated[bool, typer.Option("--descendants", help="That of its tree too.")] = False,
        as_json: bool = False,
    ) -> Report:
        """Print what one emits, until it ends."""
        await follow(runs_of(app).get(run_id).stream(descendants=descendants), as_json=as_json)

    @connected(cli)
    async def artifacts(app: Queuety, run_id: Id) -> Report:
        """Print one's artifacts, as JSON."""
        return Report(await runs_of(app).get(run_id).artifacts())

    @connected(cli)
    async def export(app: Queuety, run_id: Id) -> Report:
        """Print all that is stored of one, as JSON."""
        return Report(await runs_of(app).get(run_id).export())


def add_changing(cli: typer.Typer, noun: str, runs_of: Callable[[Queuety], Runs[Any, Any]]) -> None:
    @connected(cli, filters=run_filters)
    async def cancel(
        app: Queuety,
        filters: RunFilters,
        run_id: inputs.OptionalId = None,
        descendants: Annotated[
            bool, typer.Option("--descendants", help="The whole tree below it too.")
        ] = False,
        is_all: inputs.All = False,
        yes: inputs.Yes = False,
    ) -> Report:
        """Stop one, or all that match."""
        inputs.check_one_or_all(run_id, is_all, filters)
        if run_id is not None:
            return reported(await operations.cancel(app, runs_of(app).get(run_id), descendants=descendants))
        section: Section = "machines" if noun == "machine" else "workflows"
        return await act_on_many(app, section, "cancel", filters, yes=yes, descendants=descendants)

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
        run = (await operations.set_limits(runs_of(app).get(run_id), dict(map(read_limit, limits)))).subject
        return Report(run, budget_table(run.budget))

    @connected(cli)
    async def delete(app: Queuety, run_id: Id) -> Report:
        """Delete one that has ended, and all that it stored."""
        await runs_of(app).get(run_id).delete()
        return Report({"deleted": 1}, f"Deleted {noun} {run_id}.")

    @connected(cli, filters=run_filters)
    async def purge(
        app: Queuety, filters: RunFilters, older_than: inputs.OlderThan = "0", yes: inputs.Yes = False
    ) -> Report:
        """Delete those that ended with one status, by default completed."""
        age = await inputs.confirm_deletion(noun, older_than, yes, filters)
        with progress("Deleted") as count_to:
            count = await runs_of(app).purge(older_than=age, on_progress=count_to, **filters)
        return Report({"deleted": count}, f"Deleted {counted(count, noun)}.")


def read_limit(text: str) -> tuple[str, int | None]:
    name, _, value = (part.strip() for part in text.lower().partition("="))
    name = name.replace("-", "_")
    if name not in RUN_LIMITS:
        raise Mistake(f"There is no limit {brief(name)}. The limits are {', '.join(RUN_LIMITS)}.")
    try:
        return name, None if value == "none" else int(value)
    except ValueError:
        raise Mistake(f"{name} takes a whole number or none, as in {name}=200, not {brief(value)}.") from None
