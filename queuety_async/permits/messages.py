"""What a process asks of `queuety.exchange_permits`, and what it gets back."""

from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from queuety_async.worker.claiming.messages import ClaimRequest
from queuety_async.writes.batch import ChargeEnding, ChargeRequest


class NewPermit(msgspec.Struct, omit_defaults=True, gc=False):
    """`queuety.new_permit`."""

    groups: list[str]
    units: list[int]
    priority: int
    account: str | None = None
    tags: dict[str, str] | None = None
    charge: ChargeRequest | None = None
    compare_with_job: int | None = None
    """The job that takes the permit, if the reply should say whether that uses one of the groups too."""


class PermitEnding(msgspec.Struct, omit_defaults=True, gc=False):
    """`queuety.permit_ending`. `units` has what was really used of each group, if that differs."""

    id: int
    admitted_at: datetime | None = None
    units: list[int] | None = None
    charge: ChargeEnding | None = None


class PermitRequest(NamedTuple):
    """`queuety.permit_request`. `endings` and `new_permits` are JSON lists."""

    queue: str
    endings: str | None
    new_permits: str | None
    starts_afresh: bool
    groups_to_lock: list[str] | None
    seconds_since_reconnection: float | None
    reaps_dead_workers: bool
    to_claim: ClaimRequest | None


class PermitVerdict(msgspec.Struct):
    """`queuety.permit_verdict`. It has no `charge` if the permit has no spend."""

    id: int
    charge: str | None
    """The JSON of a `ChargeReply`."""


class PermitReply(msgspec.Struct):
    """`queuety.permit_reply`."""

    new_ids: list[int] | None
    overlapping_ids: list[int] | None
    verdicts: list[Any] | None
    admitted_at: datetime | None
    deferred_charges: list[int] | None
    claimed: Any
