"""What a worker asks of `queuety.claim`, and what it gets back."""

from typing import Any, NamedTuple

import msgspec

from queuety_async.worker.claiming.keys import group_of


class WorkerRoom(NamedTuple):
    """`queuety.worker_room`. Its other lists run beside `handlers`, which has only those with an entry."""

    slots: int
    caps: list[int | None] | None
    needs: list[int | None] | None
    memory: int | None
    takes_suspect: bool
    takes_any_size: bool
    batch_sizes: list[int | None] | None = None
    batch_waits: list[float | None] | None = None
    handlers: list[str] | None = None


class LaneRange(NamedTuple):
    """`queuety.lane_range`."""

    first_key: str
    end_key: str
    first_place: int = 0


class ClaimRequest(NamedTuple):
    """`queuety.claim_request`. `LaneSearch` chooses where it looks."""

    room: WorkerRoom
    handlers: str
    """Their sorted names, as a packed list."""
    ranges: list[LaneRange]
    most_lanes: int
    is_in_order: bool
    recently_served: list[str]
    arrivals_from: int | None
    stops_for_arrivals: bool
    wants_next_heads: bool
    reserve_for: float
    waits_for_locks: bool
    awaited_jobs: list[int] | None = None
    awaited_runs: list[int] | None = None


class LaneReport(msgspec.Struct, gc=False):
    """`queuety.lane_report`."""

    key: str
    head: int
    range_number: int
    handler: str
    last_served: int | None
    reason: str | None
    scope: str | None
    has_reservation: bool
    frees_in: float | None
    reservations_ahead: int | None


LanesByGroup = dict[str, list[LaneReport]]


def by_group(lanes: list[LaneReport]) -> LanesByGroup:
    """`lanes` are in the order in which a claim found them, so those of one group stand together."""
    if lanes and (only := group_of(lanes[0].key)) == group_of(lanes[-1].key):
        return {only: lanes}
    groups: LanesByGroup = {}
    for lane in lanes:
        groups.setdefault(group_of(lane.key), []).append(lane)
    return groups


class ClaimReply(msgspec.Struct):
    """`queuety.claim_reply`. `lanes` has rows that `LaneReport` reads."""

    token: int
    database_time: float
    taken: None
    """The exchange takes this out, and sends the jobs as rows of their own."""
    batch_sizes: list[int] | None
    lanes: list[Any] | None
    stop_range: int | None
    stop_key: str | None
    search_seconds: float
    next_heads: list[int | None] | None
    given_up: list[str] | None
    arrivals: list[str] | None
    newcomers: list[str] | None
    arrivals_until: int
    next_place: int
    has_more: bool
