"""Load what moves need, and decide them."""

import asyncio
from collections.abc import Mapping, Sequence

import msgspec

from queuety_async.errors import NeedsOtherCode, NotFound
from queuety_async.store.connections import Queries
from queuety_async.store.database import Session
from queuety_async.values import codec
from queuety_async.workflows.engine.definition import Definition, read_definition
from queuety_async.workflows.engine.events import RunEvent, Signal
from queuety_async.workflows.engine.first_moves import add_first_moves
from queuety_async.workflows.engine.move import Guards, Move
from queuety_async.workflows.engine.run import NO_NEEDS, Missing, Needs, Run, read_facts
from queuety_async.workflows.engine.transition import transition

LOAD = "SELECT * FROM queuety.load_runs($1)"
DRAW_IDS = """
SELECT array_agg(nextval('queuety.run_ids')) FROM generate_series(1, $1::integer)
WHERE (SELECT queuety.make_ids_safe())
"""
READ_DEFINITIONS = "SELECT hash, document FROM queuety.definitions WHERE hash = ANY ($1::text[])"
MOST_DEFINITIONS = 2000


class Definitions(dict[str, Definition]):
    """The stored definitions that a session has met, by hash."""

    def __init__(self, _: Session, given: Mapping[str, Definition] | None = None) -> None:
        super().__init__(given or {})
        self._room = len(self) + MOST_DEFINITIONS
        self._loading = asyncio.Lock()

    def add(self, definitions: Mapping[str, Definition]) -> None:
        self.make_room()
        self.update(definitions)

    def make_room(self) -> None:
        if len(self) > self._room:
            self.clear()

    async def load(self, connection: Queries, hash: str) -> Definition:
        """Of many concurrent callers, only the first reads it."""
        async with self._loading:
            if hash not in self:
                documents = dict(await connection.fetch(READ_DEFINITIONS, [hash]))
                self.make_room()
                self[hash] = _read_stored(hash, documents)
            return self[hash]


def _read_stored(hash: str, documents: dict[str, str]) -> Definition:
    if hash not in documents:
        raise NeedsOtherCode(f"Its definition {hash} is not stored. The next dispatch of it will store it.")
    return read_definition(documents[hash])


class LoadRequest(msgspec.Struct, omit_defaults=True):
    """One run for `queuety.load_runs`. The claims of `job_ids` come back as `Facts.live_claims`."""

    id: int | None
    job_ids: list[int] = []
    needs: Needs = NO_NEEDS


class MoveRequest:
    """Events for one run. After `plan` it has a `move`, or else an `error`.

    Given a `run`, it is first decided from that revision, with no load. A run that is not stored has no id.
    """

    __slots__ = (
        "error",
        "events",
        "move",
        "must_load",
        "needs",
        "run",
        "run_id",
        "spare_ids",
        "stale_events",
    )

    def __init__(
        self, run_id: int | None, events: list[RunEvent], run: Run | None = None, needs: Needs = NO_NEEDS
    ) -> None:
        self.run_id = run_id
        self.events = events
        self.run = run
        self.needs = needs
        self.must_load = run is None
        self.spare_ids: list[int] = []
        self.stale_events: list[RunEvent] = []
        """Those from jobs that turned out to be cancelled or taken back."""
        self.move: Move | None = None
        self.error: Exception | None = None

    def decide(self, definitions: Definitions, guards: Guards) -> bool:
        """Decide with what is loaded. False if that is too little."""
        if self.run is None or self.must_load or self.run.definition not in definitions:
            return False
        try:
            self.move = transition(
                definitions[self.run.definition], self.run, self.events, guards, self.spare_ids
            )
            if self.move.effects:
                add_first_moves(self.move, definitions)
        except Missing as missing:
            self.needs = self.needs.plus(missing.needs)
            self.must_load = not missing.needs.new_ids
            return False
        except Exception as error:
            self.error = error
        return True

    def decided(self) -> Move:
        if self.move is None:
            assert self.error is not None
            raise self.error
        return self.move

    def load_request(self) -> LoadRequest:
        request = LoadRequest(self.run_id, needs=self.needs)
        for event in self.events:
            if (claim := event.claim) is not None:
                request.job_ids.append(claim[0])
            elif isinstance(event, Signal) and event.key is not None:
                request.needs = msgspec.structs.replace(self.needs, signal_key=event.key)
        return request

    def loaded(self, run: Run) -> None:
        self.run, self.must_load = run, False
        if (claims := run.facts.live_claims) is not None:
            live = []
            for event in self.events:
                if (claim := event.claim) is not None and claims.get(claim[0]) != claim[1]:
                    self.stale_events.append(event)
                else:
                    live.append(event)
            self.events = live


async def plan(
    connection: Queries,
    definitions: Definitions,
    guards: Guards,
    requests: Sequence[MoveRequest],
    *,
    skips_large_states: bool = False,
) -> None:
    """Decide each request, loading what it lacks. The requests share each round of loading.

    With `skips_large_states`, a request that needs a large state is left undecided.
    """
    undecided = [each for each in requests if each.move is None and not each.decide(definitions, guards)]
    while undecided:
        await _load(connection, [each for each in undecided if each.must_load])
        await _draw_ids(connection, undecided)
        undecided = [each for each in undecided if each.error is None]
        definitions.make_room()
        await _load_definitions(connection, definitions, undecided)
        undecided = [
            each for each in undecided if each.error is None and not each.decide(definitions, guards)
        ]
        if skips_large_states:
            undecided = [each for each in undecided if not each.needs.state]


async def _load(connection: Queries, requests: list[MoveRequest]) -> None:
    if not requests:
        return
    rows = await connection.fetch(LOAD, codec.dump([request.load_request() for request in requests]))
    by_id = {row["id"]: row for row in rows}
    for request in requests:
        if (row := by_id.get(request.run_id)) is None:
            request.error = NotFound(
                f"There is no run {request.run_id}. It may be purged, or its transaction not committed."
            )
        else:
            run = Run(**row)
            run.facts = read_facts(row["facts"])
            request.loaded(run)


async def _draw_ids(connection: Queries, requests: list[MoveRequest]) -> None:
    lacking = [
        (request, count)
        for request in requests
        if (count := request.needs.new_ids - len(request.spare_ids)) > 0
    ]
    if lacking:
        [(ids,)] = await connection.fetch(DRAW_IDS, sum(count for _, count in lacking))
        start = 0
        for request, count in lacking:
            request.spare_ids += ids[start : start + count]
            start += count


async def _load_definitions(
    connection: Queries, definitions: Definitions, requests: list[MoveRequest]
) -> None:
    hashes = {request.run.definition for request in requests if request.run is not None}
    if unknown := hashes - definitions.keys():
        documents = dict(await connection.fetch(READ_DEFINITIONS, list(unknown)))
        for hash in unknown:
            try:
                definitions[hash] = _read_stored(hash, documents)
            except Exception as error:
                for request in requests:
                    if request.run is not None and request.run.definition == hash:
                        request.error = error
