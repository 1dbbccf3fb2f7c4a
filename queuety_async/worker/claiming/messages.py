"""What a worker asks of `queuety.claim`, and what it gets back."""

from typing import Any, NamedTuple

import msgspec


class WorkerRoom(NamedTuple):
    """`queuety.worker_room`. `caps` and `needs` have an entry for each of the worker's handlers."""

    slots: int
    caps: list[int | None] | None
    needs: list[int | None] | None
    memory: int | None
    takes_suspect: bool
    takes_any_size: bool
    batch_sizes: list[int | None] | None = None
    batch_waits: list[float | None] | None = None


class LaneRange(NamedTuple):
    """`queuety.lane_range`."""

    first_key: str
    end_key: str
    first_place: int = 0


class ClaimRequest(NamedTuple):
    """`queuety.claim_request`. `LaneSearch` chooses the fields from `ranges` to `reserve_for`."""

    room: WorkerRoom
    handlers: str
    """Their sorted names, divided by \\x01. asyncpg would take half a microsecond for each one in a list."""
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


class ClaimReply(msgspec.Struct):
    """`queuety.claim_reply`. `jobs` and `lanes` have rows that `ClaimedJob` and `LaneReport` read."""

    token: int
    database_time: float
    jobs: list[Any] | None
    items: list[Any] | None
    batch_sizes: list[int] | None
    lanes: list[Any] | None
    stop_range: int | None
    stop_key: str | None
    search_seconds: float
    next_heads: list[int | None] | None
    arrivals: list[str] | None
    newcomers: list[str] | None
    arrivals_until: int
    next_place: int
    has_more: bool
