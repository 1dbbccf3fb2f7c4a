"""What a move does beyond its own run's row, as `queuety.apply_rare_effects` reads it."""

import msgspec

from queuety_async.workflows.engine.run import Tree


class Effect(msgspec.Struct, tag=True, kw_only=True):
    move: int = 0


class ReadInbox(Effect):
    ids: list[int]
    has_more: bool


class CancelJobs(Effect):
    reason: str


class StoreSignal(Effect):
    number: int
    name: str
    payload: str
    key: str | None
    is_consumed: bool = False


class ConsumeSignals(Effect):
    ids: list[int]


class PlantTree(Effect):
    tree: Tree


class LimitTree(Effect):
    ids: list[int]
    limits: dict[str, int | None]


class StartChildren(Effect):
    """Each child's state is `inherited` followed by its text in `own`."""

    ids: list[int]
    definition: str
    progress: str
    inherited: str
    own: list[str]


class AwaitRuns(Effect):
    ids: list[int]
    epoch: int
    are_new: bool


class StopWaiting(Effect):
    pass


class CancelChild(Effect):
    ids: list[int]


class CancelDescendants(Effect):
    pass


class Entry(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A row of `queuety.history`."""

    move: int
    position: int
    transition: int
    kind: str
    step_name: str | None
    resume: str | None = None
    patch: str | None = None
    forgotten: str | None = None
    detail: str | None = None
    refused_output: str | None = None
