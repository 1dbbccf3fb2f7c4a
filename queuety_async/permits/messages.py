"""What a process asks of `queuety.exchange_permits`, and what it gets back."""

from datetime import datetime
from typing import Any, NamedTuple, Self

import msgspec

from queuety_async.jobs.options import PERMIT_HANDLER, Spec
from queuety_async.values import codec
from queuety_async.worker.claiming.messages import ClaimRequest
from queuety_async.writes.batch import ChargeEnding, ChargeRequest


class NewPermit(msgspec.Struct, gc=False):
    """What a block asks for."""

    groups: list[str]
    units: list[int]
    priority: int
    account: str | None = None
    tags: dict[str, str] | None = None
    charge: ChargeRequest | None = None
    compare_with_job: int | None = None
    """The job that takes the permit, if the reply should say whether that uses one of the groups too."""


class NewPermits(NamedTuple):
    """`queuety.new_permits`."""

    specs: str
    charges: list[str]
    spec_numbers: list[int]
    compared_jobs: list[int | None] | None

    @classmethod
    def of(cls, permits: list[NewPermit], queue: str) -> Self:
        """Permits that ask for the same share a spec, since the database takes long to read one."""
        specs: dict[Spec, int] = {}
        numbers = [specs.setdefault(_spec(permit, queue), len(specs) + 1) for permit in permits]
        charges = [codec.dump(permit.charge) for permit in permits]
        compared = [permit.compare_with_job for permit in permits]
        return cls(codec.dump(list(specs)), charges, numbers, compared if any(compared) else None)


def _spec(permit: NewPermit, queue: str) -> Spec:
    return Spec(
        PERMIT_HANDLER,
        queue,
        permit.priority,
        max_attempts=1,
        timeout=0,
        cost_units=0,
        rate_units=0,
        uses_groups=tuple(permit.groups) or None,
        uses_units=tuple(permit.units) or None,
        account=permit.account,
        tags=codec.dump(permit.tags) if permit.tags else None,
    )


class PermitEnding(msgspec.Struct, omit_defaults=True, gc=False):
    """`queuety.permit_ending`. `units` has what was really used of each group, if that differs."""

    id: int
    admitted_at: datetime | None = None
    units: list[int] | None = None
    charge: ChargeEnding | None = None


class PermitRequest(NamedTuple):
    """`queuety.permit_request`. `endings` is a JSON list."""

    queue: str
    server: int | None
    endings: str | None
    new_permits: NewPermits | None
    oldest_claim: int | None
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

    server: int
    new_ids: list[int] | None
    overlapping_ids: list[int] | None
    verdicts: list[Any] | None
    admitted_at: datetime | None
    deferred_charges: list[int] | None
    claimed: Any
    claimed_permits: list[Any] | None
