"""Count a plain job's cost against the trees of the run that dispatched it, before the job first starts."""

import asyncio
from typing import Any

from queuety_async.errors import BudgetExceeded, RetryLater
from queuety_async.store.batcher import Batcher
from queuety_async.store.database import Session

COUNT = "SELECT counted.* FROM unnest($1::bigint[]) AS id, queuety.count_job_in_trees(id) AS counted"
PAUSES = (0.002, 0.01, 0.05)


async def count_in_trees(session: Session, job_id: int) -> None:
    """A worker holds a tree for a moment. If a transaction holds it longer, the job gives up its slot."""
    for pause in PAUSES:
        count = await session.part(_counter).submit(job_id)
        if count["is_counted"]:
            return
        if count["budget"] is not None:
            raise BudgetExceeded(count["budget"], count["allowed"], int(count["needed"]), "for this job")
        await asyncio.sleep(pause)
    raise RetryLater(0.25)


def _counter(session: Session) -> Batcher[int, Any]:
    return Batcher(session, lambda job_ids: session.dedicated.fetch(COUNT, job_ids))
