"""What a worker asks of `queuety.claim`, and what it gets back."""

from typing import Any, NamedTuple

import msgspec


class ClaimRequest(NamedTuple):
    """`queuety.claim_request`. `caps` and `needs` have an entry for each of `handlers`."""

    room: int
    queues: list[str] | None
    handlers: list[str]
    caps: list[int | None] | None
    needs: list[int | None] | None
    memory: int | None
    takes_suspect: bool
    waits_for_locks: bool
    cursors: str
    hint_keys: list[str] | None
    hint_heads: list[int] | None


class ClaimReply(msgspec.Struct):
    """`queuety.claim_reply`. `jobs` has rows that `ClaimedJob` reads, and the texts are JSON objects."""

    token: int
    database_time: float
    jobs: list[Any] | None
    has_more: bool
    is_blocked: bool
    gave_way: bool
    is_deferred: bool
    frees_in: float | None
    cursors: str | None
    served: str | None
    cut: list[str] | None
    walk_seconds: float
    lanes: int
    heads: str | None
