"""Find the handlers that wait for work which can't start until they end. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import msgspec


class Share(msgspec.Struct, frozen=True):
    """What a running job takes of one limit: units of a budget, or a place under a concurrency limit."""

    limit: str
    """Such as "the budget of group openai"."""
    amount: int
    allowed: int | None


class Work(msgspec.Struct, frozen=True):
    """An unfinished job or permit."""

    id: int
    name: str
    is_running: bool
    shares: list[Share]
    behind: int | None = None
    """The job that must end before this one may start."""
    reserved_by: list[int] = []
    """The jobs whose reservations keep units from this one."""


class Waiter(msgspec.Struct, frozen=True):
    """A running handler that is waiting."""

    job_id: int
    since: float
    permits: list[int]
    """Those that it holds meanwhile."""
    awaits: list[list[int]]
    """For each job, run or permit that it awaits: the work by which that can get on, if it needs any."""


class Survey(msgspec.Struct, frozen=True):
    """The waiters of all workers, and the work that they hold or await."""

    waiters: list[Waiter]
    work: list[Work]


class Obstacle(NamedTuple):
    cause: str
    holders: set[int]
    """The waiters that are in the way."""


class Deadlock(NamedTuple):
    job_id: int
    cause: str


def find_deadlocks(survey: Survey) -> list[Deadlock]:
    """The waiters to fail, so that all the others can go on. Of each circle, that is the newest."""
    work = {each.id: each for each in survey.work}
    waiters = {waiter.job_id: waiter for waiter in survey.waiters}
    deadlocks = []
    while stuck := _find_stuck(waiters, work):
        newest = max(_in_circles(stuck), key=lambda job_id: (waiters[job_id].since, job_id))
        deadlocks.append(Deadlock(newest, stuck[newest].cause))
        waiters = {job_id: waiters[job_id] for job_id in stuck if job_id != newest}
    return deadlocks


def find_held_back_by_reservations(survey: Survey) -> list[int]:
    """The awaited work from which units are kept for a job that can't itself start until a waiter ends."""
    work = {each.id: each for each in survey.work}
    holdings = _Holdings(survey.waiters, work)
    awaited = {id for waiter in survey.waiters for ids in waiter.awaits for id in ids}
    return [
        id
        for id in sorted(awaited & work.keys())
        if any(holdings.obstacle_to(other) for other in work[id].reserved_by if other != id)
    ]


class _Holdings:
    """What is out of reach if these waiters never end, while everything else does."""

    def __init__(self, waiters: Iterable[Waiter], work: dict[int, Work]) -> None:
        self._work = work
        self._waiters: set[int] = set()
        self._used: dict[str, int] = defaultdict(int)
        self._holders: dict[str, set[int]] = defaultdict(set)
        for waiter in waiters:
            self._waiters.add(waiter.job_id)
            for id in work.keys() & {waiter.job_id, *waiter.permits}:
                for share in work[id].shares:
                    self._used[share.limit] += share.amount
                    self._holders[share.limit].add(waiter.job_id)

    def obstacle_to(self, id: int | None) -> Obstacle | None:
        """Why this job can't end."""
        seen = set()
        while id in self._work and id not in seen:
            seen.add(id)
            job = self._work[id]
            if job.is_running:
                is_waiting = id in self._waiters
                return Obstacle(f"job {id} ({job.name}) must end first", {id}) if is_waiting else None
            for share in job.shares:
                used = self._used.get(share.limit, 0)
                # A job that needs more than the whole limit is not held back by the waiters.
                if share.allowed is not None and 0 < share.amount <= share.allowed < used + share.amount:
                    cause = (
                        f"{job.name} needs {share.amount} of {share.limit}, "
                        f"and handlers that are waiting hold {used} of its {share.allowed}"
                    )
                    return Obstacle(cause, self._holders[share.limit])
            id = job.behind
        return None


def _find_stuck(waiters: dict[int, Waiter], work: dict[int, Work]) -> dict[int, Obstacle]:
    """Suppose that no waiter ever ends, and drop those that could, until none is left to drop."""
    while True:
        holdings = _Holdings(waiters.values(), work)
        stuck = {
            job_id: obstacle
            for job_id, waiter in waiters.items()
            if (obstacle := _obstacle_to_all(waiter.awaits, holdings)) is not None
        }
        if len(stuck) == len(waiters):
            return stuck
        waiters = {job_id: waiters[job_id] for job_id in stuck}


def _obstacle_to_all(awaits: list[list[int]], holdings: _Holdings) -> Obstacle | None:
    """A handler may need only one of the things that it awaits, so it is stuck only if all of them are."""
    if not awaits or not all(awaits):
        return None
    obstacles = []
    for job_id in {job_id for ids in awaits for job_id in ids}:
        if (obstacle := holdings.obstacle_to(job_id)) is None:
            return None
        obstacles.append(obstacle)
    # Many obstacles share one set of holders, which is then counted once.
    holders = {id(obstacle.holders): obstacle.holders for obstacle in obstacles}
    return Obstacle(min(obstacle.cause for obstacle in obstacles), set().union(*holders.values()))


def _in_circles(stuck: dict[int, Obstacle]) -> Collection[int]:
    """Leave out those that are stuck behind a circle, but are in nobody's way."""
    remaining = set(stuck)
    while (in_the_way := set().union(*(stuck[job_id].holders for job_id in remaining))) != remaining:
        remaining = in_the_way
    return remaining
