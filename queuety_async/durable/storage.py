"""Read what a worker needs to bring a body up to date: its run, its record and its news."""

from collections.abc import Sequence

import msgspec

from queuety_async.durable.driver import News
from queuety_async.durable.replay.record import AnyFact, Result, read_fact
from queuety_async.store.connections import Queries
from queuety_async.values import codec
from queuety_async.workflows.engine.run import Progress, Run, read_progress

LOAD = "SELECT * FROM queuety.load_bodies($1)"

_read_news = msgspec.json.Decoder(News).decode


class BodyRequest(msgspec.Struct):
    """One run for `queuety.load_bodies`, with how much of it the worker has already."""

    id: int
    after_position: int = 0
    report_number: int | None = None
    after_signal: int = 0
    """The signals up to this number are left out, if the run is still at `report_number`."""


class LoadedBody(msgspec.Struct):
    run: Run
    progress: Progress
    facts: list[AnyFact]
    news: News


async def load_bodies(connection: Queries, requests: Sequence[BodyRequest]) -> list[LoadedBody | None]:
    """All that is read of one run is from one moment. `None` stands for a run that is gone."""
    loaded: list[LoadedBody | None] = [None] * len(requests)
    for row in await connection.fetch(LOAD, codec.dump(requests)):
        facts: list[AnyFact] = []
        for text, value in zip(row["facts"] or (), row["fact_values"] or (), strict=True):
            facts.append(fact := read_fact(text))
            if isinstance(fact, Result):
                fact.value = value
        run = Run(row["id"], row["revision"], row["definition"], row["progress"], None, row["trees"])
        loaded[row["place"] - 1] = LoadedBody(
            run, read_progress(run.progress), facts, _read_news(row["news"])
        )
    return loaded
