"""Find the handlers that wait for work which can't start until they end. Nothing here does I/O."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from typing import NamedTuple

import msgspec

LIMIT_CURE = (
    "Give the awaited work a group or a queue of its own, raise the limit, or wait in a workflow, "
    "which holds nothing meanwhile."
)
KEY_CURE = "Give the awaited job another key, or dispatch it without awaiting its result."


class HeldUnits(msgspec.Struct, frozen=True):
    """What a running job takes of one limit: units of a budget, or a place under a concurrency limit."""

    limit: str
    """Such as "the budget of group openai"."""
    amount: int
    allowed: int | None


class UnfinishedJob(msgspec.Struct, frozen=True):
    """An unfinished job or permit."""

    id: int
    name: str
    is_running: bool
    shares: list[HeldUnits]
    behind: list[int] = []
    """The jobs that must end before this one may start."""
    is_in_line: bool = False
    """It waits for its `ordered_by` or debounce key."""
    batch: int | None = None
    """The same for the items of a running batch, which end together."""
    yields_in: list[str] = []
    """The scopes in which it must leave reserved units free."""


class WaitingHandler(msgspec.Struct, frozen=True):
    """A running handler that is waiting."""

    job_id: int
    since: float
    permits: list[int]
    """Those that it holds meanwhile."""
    awaits: list[list[int]]
    """For each job, run or permit that it awaits: the work by which that can get on, if it needs any."""


class Survey(msgspec.Struct, frozen=True):
    """The waiters of all workers, and the work that they hold or await."""

    waiters: list[WaitingHandler]
    work: list[UnfinishedJob]
    reservations: dict[str, list[int]]
    """The jobs that have one, by scope."""


class Obstacle(NamedTuple):
    cause: str
    """With its cure."""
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
    in_vain = {scope: set(filter(holdings.obstacle_to, ids)) for scope, ids in survey.reservations.items()}
    awaited = _with_jobs_before(
        (id for waiter in survey.waiters for ids in waiter.awaits for id in ids), work
    )
    return [
        id
        for id in sorted(awaited)
        if any(other != id for scope in work[id].yields_in for other in in_vain.get(scope, ()))
    ]


def _with_jobs_before(ids: Iterable[int], work: dict[int, UnfinishedJob]) -> dict[int, bool]:
    """These jobs, and all that must end before them. Each says whether a key is part of that chain."""
    found: dict[int, bool] = {}
    chains = deque((id, False) for id in ids)
    while chains:
        id, has_key = chains.popleft()
        if id in work and id not in found:
            found[id] = has_key
            if not (job := work[id]).is_running:
                chains.extend((before, has_key or job.is_in_line) for before in job.behind)
    return found


class _Holdings:
    """What is out of reach if these waiters never end, while everything else does."""

    def __init__(self, waiters: Iterable[WaitingHandler], work: dict[int, UnfinishedJob]) -> None:
        self._work = work
        self._waiter_of: dict[int, int] = {}
        """By the id of its job, or of its batch."""
        self._used: dict[str, int] = defaultdict(int)
        self._holders: dict[str, set[int]] = defaultdict(set)
        for waiter in waiters:
            if (job := work.get(waiter.job_id)) is not None:
                self._waiter_of[job.batch or job.id] = job.id
            for id in work.keys() & {waiter.job_id, *waiter.permits}:
                for share in work[id].shares:
                    self._used[share.limit] += share.amount
                    self._holders[share.limit].add(waiter.job_id)

    def obstacle_to(self, awaited: int) -> Obstacle | None:
        """Why this job can't end."""
        for id, has_key in _with_jobs_before([awaited], self._work).items():
            job = self._work[id]
            if job.is_running:
                if (waiter := self._waiter_of.get(job.batch or id)) is None:
                    continue
                why = f"job {id} ({job.name}) must end first"
                if has_key:
                    return Obstacle(
                        f"{why}, since it holds an ordered_by or debounce key. {KEY_CURE}", {waiter}
                    )
                return Obstacle(f"{why}. {LIMIT_CURE}", {waiter})
            for share in job.shares:
                used = self._used.get(share.limit, 0)
                # A job that needs more than the whole limit is not held back by the waiters.
                if share.allowed is not None and 0 < share.amount <= share.allowed < used + share.amount:
                    cause = (
                        f"{job.name} needs {share.amount} of {share.limit}, "
                        f"and handlers that are waiting hold {used} of its {share.allowed}. {LIMIT_CURE}"
                    )
                    return Obstacle(cause, self._holders[share.limit])
        return None


def _find_stuck(waiters: dict[int, WaitingHandler], work: dict[int, UnfinishedJob]) -> dict[int, Obstacle]:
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
