"""Load what moves need, and decide them."""

from collections.abc import Sequence
from typing import Any

from queuety_async.errors import NotFound
from queuety_async.store.connections import Queries
from queuety_async.store.database import Session
from queuety_async.values import codec
from queuety_async.workflows.engine.definition import Definition, read_definition
from queuety_async.workflows.engine.events import Event, JobEnded
from queuety_async.workflows.engine.first_moves import give_head_start
from queuety_async.workflows.engine.move import Guards, Move
from queuety_async.workflows.engine.run import Missing, Run, read_facts
from queuety_async.workflows.engine.transition import transition

LOAD = "SELECT * FROM queuety.load_runs($1)"
DRAW_IDS = "SELECT array_agg(nextval('queuety.run_ids')) FROM generate_series(1, $1::integer)"
READ_DEFINITIONS = "SELECT hash, document FROM queuety.definitions WHERE hash = ANY ($1::text[])"
MOST_DEFINITIONS = 2000


class Definitions(dict[str, Definition]):
    """The stored definitions that a session has met, by hash."""

    def __init__(self, _: Session) -> None:
        super().__init__()

    def make_room(self) -> None:
        if len(self) > MOST_DEFINITIONS:
            self.clear()


class Errand:
    """Events for one run. After planning it has a `move`, or else an `error`."""

    __slots__ = ("error", "events", "is_stale", "move", "run", "run_id", "spare_ids", "stale_events", "wants")

    def __init__(self, run_id: int, events: list[Event], run: Run | None = None, **wants: Any) -> None:
        self.run_id = run_id
        self.events = events
        self.run = run
        self.wants = wants
        self.is_stale = run is None
        self.spare_ids: list[int] = []
        self.stale_events: list[JobEnded] = []
        """Outcomes of jobs that turned out to be cancelled or taken back."""
        self.move: Move | None = None
        self.error: Exception | None = None

    def decide(self, definitions: Definitions, guards: Guards) -> bool:
        """Decide with what is loaded. False if that is too little."""
        if self.run is None or self.is_stale or self.run.definition not in definitions:
            return False
        try:
            self.move = transition(
                definitions[self.run.definition], self.run, self.events, guards, self.spare_ids
            )
            if self.move.effects:
                give_head_start(self.move, definitions)
        except Missing as missing:
            self.wants |= missing.wants
            self.is_stale = "ids" not in missing.wants
            return False
        except Exception as error:
            self.error = error
        return True

    def decided(self) -> Move:
        if self.move is None:
            assert self.error is not None
            raise self.error
        return self.move

    def request(self) -> dict[str, Any]:
        jobs = [event.outcome.id for event in self.events if isinstance(event, JobEnded)]
        return {"id": self.run_id, "jobs": jobs or None, **self.wants}

    def loaded(self, run: Run) -> None:
        self.run, self.is_stale = run, False
        if (claims := run.facts.live_claims) is not None:
            live = []
            for event in self.events:
                if isinstance(event, JobEnded) and claims.get(event.outcome.id) != event.outcome.claim:
                    self.stale_events.append(event)
                else:
                    live.append(event)
            self.events = live


async def plan(
    link: Queries,
    definitions: Definitions,
    guards: Guards,
    errands: Sequence[Errand],
    *,
    is_light: bool = False,
) -> None:
    """With `is_light`, an errand that needs a large state is left undecided."""
    undecided = [
        errand for errand in errands if errand.move is None and not errand.decide(definitions, guards)
    ]
    while undecided:
        await _load(link, [errand for errand in undecided if errand.is_stale])
        await _draw_ids(link, undecided)
        undecided = [errand for errand in undecided if errand.error is None]
        definitions.make_room()
        await _load_definitions(link, definitions, undecided)
        undecided = [
            errand for errand in undecided if errand.error is None and not errand.decide(definitions, guards)
        ]
        if is_light:
            undecided = [errand for errand in undecided if "state" not in errand.wants]


async def _load(link: Queries, errands: list[Errand]) -> None:
    if errands:
        rows = {
            row[0]: row
            for row in await link.fetch(LOAD, codec.dump([errand.request() for errand in errands]))
        }
        for errand in errands:
            if (row := rows.get(errand.run_id)) is None:
                errand.error = NotFound(
                    f"There is no run {errand.run_id}. It may be purged, or its transaction not committed."
                )
            else:
                errand.loaded(Run(row[0], row[1], row[2], row[3], row[4], row[5], row[6], read_facts(row[7])))


async def _draw_ids(link: Queries, errands: list[Errand]) -> None:
    lacking = [
        (errand, count)
        for errand in errands
        if (count := errand.wants.get("ids", 0) - len(errand.spare_ids)) > 0
    ]
    if lacking:
        [(ids,)] = await link.fetch(DRAW_IDS, sum(count for _, count in lacking))
        start = 0
        for errand, count in lacking:
            errand.spare_ids += ids[start : start + count]
            start += count


async def _load_definitions(link: Queries, definitions: Definitions, errands: list[Errand]) -> None:
    hashes = {errand.run.definition for errand in errands if errand.run is not None}
    if unknown := hashes - definitions.keys():
        documents = dict(await link.fetch(READ_DEFINITIONS, list(unknown)))
        for hash in unknown:
            try:
                definitions[hash] = read_definition(documents[hash])
            except Exception as error:
                for errand in errands:
                    if errand.run is not None and errand.run.definition == hash:
                        errand.error = error
