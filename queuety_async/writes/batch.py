"""What `queuety.write_batch` takes and returns. Each part has the fields of the SQL type of its name."""

from typing import Literal

import msgspec


class ChargeRequest(msgspec.Struct, omit_defaults=True):
    amount: int
    job_id: int | None = None
    claim: int | None = None
    permit_id: int | None = None
    run_id: int | None = None
    account: str | None = None
    tags: dict[str, str] | None = None
    labels: dict[str, str] | None = None
    is_cleanup: bool = False
    stalls: list[int] | None = None


class ChargeReply(msgspec.Struct):
    verdict: Literal["stored", "refused", "waits", "busy", "superseded", "orphaned"]
    id: int | None = None
    meter_id: int | None = None
    budget: str | None = None
    allowed: int | None = None
    needed: int | None = None
    awaiting: list[int] | None = None


class ChargeEnding(msgspec.Struct, omit_defaults=True):
    id: int
    amount: int | None = None
    labels: dict[str, str] | None = None
    is_withdrawn: bool = False


class AwaitedResults(msgspec.Struct, frozen=True, omit_defaults=True):
    id: int
    jobs: tuple[int, ...] = ()
    runs: tuple[int, ...] = ()


class Attachment(msgspec.Struct, omit_defaults=True, gc=False):
    """To look one up, give only the first three fields."""

    owner_id: int
    kind: str
    name: str
    value: str | None = None
    job_id: int | None = None
    claim: int | None = None


class FoundAttachment(msgspec.Struct, gc=False):
    is_stored: bool
    value: str | None = None
    """Left out if it is large."""


class Emission(msgspec.Struct, omit_defaults=True):
    job_id: int
    claim: int
    number: int
    data: list[str]
    is_resent: bool = False
    step_name: str | None = None
    attempt: int | None = None


class Batch(msgspec.Struct, omit_defaults=True):
    attachments: list[Attachment] = []
    lookups: list[Attachment] = []
    emissions: list[Emission] = []
    endings: list[ChargeEnding] = []
    charges: list[ChargeRequest] = []
    unstalled: list[int] = []
    awaited: list[AwaitedResults] = []


class BatchReply(msgspec.Struct):
    """The first four lists run beside the batch's attachments, lookups, emissions and charges."""

    attached: list[bool] = []
    found: list[FoundAttachment] = []
    emitted: list[bool] = []
    charges: list[ChargeReply] = []
    deferred: set[int] = set()
    woken: list[int] = []
