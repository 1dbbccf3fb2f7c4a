"""A run and the runs below it, with what each branch has spent."""

from collections.abc import Callable, Iterator

import msgspec

from queuety_async.monitoring.readings import Count
from queuety_async.store.database import Database

MOST_RUNS = 10_000
MOST_JOBS = 10_000

# The recursion goes a level at a time, so a parent comes before its children, and the limit cuts off the
# deepest runs. OFFSET 0 keeps the planner from reading every run in order to join them.
READ_TREE = f"""
WITH RECURSIVE below AS (
    SELECT id, parent_id, name, status, spend, finished_at FROM queuety.run_status WHERE id = $1
    UNION ALL
    SELECT child.* FROM below, LATERAL (
        SELECT id, parent_id, name, status, spend, finished_at FROM queuety.run_status
        WHERE parent_id = below.id OFFSET 0
    ) AS child
)
SELECT id, parent_id, name, status, spend, finished_at IS NULL AS is_live FROM below LIMIT {MOST_RUNS + 1}
"""
COUNT_PLAIN_JOBS = f"""
SELECT count(*) FROM (
    SELECT FROM queuety.jobs WHERE parent_run_id = ANY ($1) AND stop_reason IS NULL LIMIT {MOST_JOBS + 1}
) AS unfinished
"""


class Branch(msgspec.Struct):
    """A run, and the sums of all that is below it. If `is_capped`, the tree was too large to read whole."""

    id: int
    parent_id: int | None
    name: str
    status: str
    spend: int
    is_live: bool
    children: list["Branch"] = []
    spend_below: int = 0
    runs_below: int = 0
    live_below: int = 0
    failed_below: int = 0
    is_capped: bool = False
    live_jobs: Count = Count(0)
    """The unfinished plain jobs that the whole tree's handlers have dispatched. Only its top has this."""

    @property
    def total_spend(self) -> int:
        return self.spend + self.spend_below

    @property
    def live_descendants(self) -> Count:
        return Count(self.live_below, self.is_capped)

    @property
    def work_below(self) -> str:
        """What cancelling the tree would stop besides this run, such as `3 runs and 1 job`, if anything."""
        parts = ((self.live_descendants, "run"), (self.live_jobs, "job"))
        return " and ".join(count.of(noun) for count, noun in parts if count.value or count.is_capped)

    def runs(self) -> Iterator["Branch"]:
        """This run and every run below it."""
        unseen = [self]
        while unseen:
            yield (branch := unseen.pop())
            unseen += branch.children

    def sorted_children(self, order: str = "spend") -> list["Branch"]:
        """`order` is a key of `ORDERS`."""
        return sorted(self.children, key=ORDERS[order])

    def outline(self, most: int) -> list[tuple[int, "Branch"]]:
        """Up to `most` descendants with their depths, each under its parent. The costliest are chosen."""
        chosen: set[int] = set()
        candidates = self.sorted_children()[:most]
        while candidates and len(chosen) < most:
            costliest, *others = candidates
            chosen.add(costliest.id)
            candidates = sorted(others + costliest.children, key=ORDERS["spend"])[:most]

        def below(parent: Branch, depth: int) -> Iterator[tuple[int, Branch]]:
            for child in sorted((each for each in parent.children if each.id in chosen), key=ORDERS["spend"]):
                yield depth, child
                yield from below(child, depth + 1)

        return list(below(self, 0))


ORDERS: dict[str, Callable[[Branch], tuple[int, ...]]] = {
    "spend": lambda branch: (-branch.total_spend, branch.id),
    "failed": lambda branch: (-branch.failed_below - (branch.status == "failed"), branch.id),
    "unfinished": lambda branch: (-branch.live_below - branch.is_live, branch.id),
    "newest": lambda branch: (-branch.id,),
}


async def read_tree(db: Database, run_id: int) -> Branch | None:
    branches = {row["id"]: Branch(**row) for row in await db.fetch(READ_TREE, run_id)}
    if not branches:
        return None
    top, *descendants = branches.values()
    for branch in reversed(descendants):
        assert branch.parent_id is not None
        parent = branches[branch.parent_id]
        parent.children.append(branch)
        parent.spend_below += branch.total_spend
        parent.runs_below += branch.runs_below + 1
        parent.live_below += branch.live_below + branch.is_live
        parent.failed_below += branch.failed_below + (branch.status == "failed")
    top.is_capped = len(branches) > MOST_RUNS
    [(jobs,)] = await db.fetch(COUNT_PLAIN_JOBS, list(branches))
    top.live_jobs = Count(min(jobs, MOST_JOBS), jobs > MOST_JOBS)
    return top
