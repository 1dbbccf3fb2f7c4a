"""Research a question in a folder of documents, and have the answer approved."""

import asyncio
import os
import re
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated

import typer

from queuety_async import QueuetyError, WorkflowHandle

from .research import app, research

cli = typer.Typer(help=__doc__, add_completion=False, no_args_is_help=True)


@cli.command()
def ask(
    question: str,
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False, resolve_path=True)],
    max_tokens: Annotated[int, typer.Option(help="The most that the run and its agents may spend.")] = 20_000,
) -> None:
    """Start a run, and work until its draft is ready."""

    async def start() -> None:
        state = {"question": question.strip(), "folder": str(folder)}
        await follow(await research.max_tree_spend(max_tokens).dispatch(state))

    with_worker(start)


@cli.command()
def resume(run_id: int) -> None:
    """Go on with a run that was interrupted."""
    with_worker(lambda: follow(app.workflows.get(run_id)))


@cli.command()
def review(run_id: int, approved: Annotated[bool, typer.Option("--approve/--reject")]) -> None:
    """Decide on a run's draft. An approved one is printed as the report."""

    async def decide() -> None:
        run = app.workflows.get(run_id)
        await run.signal("approval", {"approved": approved})
        await run.result()
        show((await run.artifacts())["report"])

    with_worker(decide)


async def follow(run: WorkflowHandle) -> None:
    show(f"Run {run.id}")
    async for chunk in run.stream(descendants=True):
        show(chunk.data)
        if chunk.step == "present_draft":
            break
    else:
        await run.result()  # it ended with no draft, and this raises the cause
    budget = (await run.status()).budget
    show(f"\nSpent {budget.tree_spend} of {budget.max_tree_spend} tokens.")
    show(f"Next: review {run.id} --approve, or --reject")


def with_worker(command: Callable[[], Awaitable[None]]) -> None:
    async def main() -> None:
        async with app, app.worker():
            await command()

    for name in ("RESEARCH_BASE_URL", "RESEARCH_MODEL"):
        if not os.environ.get(name):
            sys.exit(f"Set {name}: this agent has no default endpoint or model.")
    try:
        asyncio.run(main())
    except QueuetyError as error:
        sys.exit(printable(str(error)))


def show(text: str) -> None:
    print(printable(text), flush=True)


def printable(text: str) -> str:
    """A model's text must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


if __name__ == "__main__":
    cli()
