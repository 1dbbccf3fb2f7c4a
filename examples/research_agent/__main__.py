"""Research a question in a folder of documents, and have the answer approved."""

import asyncio
import re
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated

import typer

from queuety_async import QueuetyError

from .research import app, http, research

cli = typer.Typer(help=__doc__, add_completion=False, no_args_is_help=True)
Folder = Annotated[Path, typer.Argument(exists=True, file_okay=False, resolve_path=True)]


@cli.command()
def ask(tenant: str, question: str, folder: Folder) -> None:
    """Work until the draft is ready. The same question again goes on with its run."""

    async def lines() -> AsyncIterator[str]:
        with app.acting_for(f"tenant:{tenant}"):
            key = repr((tenant, question, str(folder)))
            run = await research.options(idempotency_key=key).dispatch(question, str(folder))
        yield f"Run {run.id}"
        async for chunk in run.stream():
            if isinstance(chunk.data, dict):
                yield f"\n{chunk.data['draft']}\n\nSpent ${(await run.status()).budget.tree_spend / 1e6:.6f}."
                return
            yield chunk.data
        await run.result()  # It ended with no draft, and this raises the cause.

    asyncio.run(show(lines()))


@cli.command()
def review(run_id: int, approved: Annotated[bool, typer.Option("--approve/--reject")]) -> None:
    """Decide on a run's draft. An approved one is printed as the report."""

    async def lines() -> AsyncIterator[str]:
        await app.signal(run_id, "review", {"approved": approved})
        yield str(await app.workflows.get(run_id).result())

    asyncio.run(show(lines()))


async def show(lines: AsyncIterator[str]) -> None:
    try:
        async with app, http, app.worker():
            async for line in lines:
                print(printable(line), flush=True)
    except QueuetyError as error:
        sys.exit(printable(str(error)))


def printable(text: str) -> str:
    """A model's text must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


if __name__ == "__main__":
    cli()
