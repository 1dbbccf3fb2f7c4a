"""A definition as it is stored: all that moving a run takes, with no user code."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import msgspec

from queuety_async.errors import InvalidDefinition, NeedsOtherCode
from queuety_async.jobs.options import Options, Spec
from queuety_async.workflows.engine.run import ExceededLimit, Progress
from queuety_async.workflows.engine.state import END

FORMAT = 1
TREE_LIMITS = ("max_tree_cost_units", "max_tree_spend", "max_tree_workflows")
LIMITS = (
    "max_transitions",
    "max_for_each_items",
    "max_state_bytes",
    "max_cost_units",
    "max_started_workflows",
    "max_spend",
    *TREE_LIMITS,
)


class Work(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """A handler to run, with its own options and those that its step overrides."""

    handler: str
    options: Options = Options()


class StepFailed(Exception):
    """Fails the run. `exceeded` is the limit behind it, where a job or a child ran into one."""

    def __init__(self, message: str, exceeded: ExceededLimit | None = None) -> None:
        super().__init__(message)
        self.exceeded = exceeded


class DeclaredStep(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    """What a definition says of one step. Its subclass `Step` adds what the step does to a move."""

    name: str
    forget: tuple[str, ...] = ()
    compensate: Work | None = None

    @property
    def spends(self) -> bool:
        """Whether it runs user code or starts children, and so is checked before it starts."""
        return True

    @property
    def has_undo(self) -> bool:
        """Whether a cancel can leave work to do for it, in this run or in a child."""
        return self.compensate is not None

    def status(self, progress: Progress) -> str:
        """The run's status while this step waits."""
        return "running"

    def check(self, definition: "Definition") -> None:
        """Raise `InvalidDefinition` if it could never complete in that definition."""

    def targets(self) -> Iterator[str]:
        """The steps that it names."""
        return iter(())

    def works(self) -> Iterator[Work]:
        for value in msgspec.structs.astuple(self):
            yield from (
                part for part in (value if isinstance(value, tuple) else (value,)) if isinstance(part, Work)
            )


class Definition(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, dict=True):
    """Defaults are left out of the document, so that a new field changes no existing hash."""

    format: int
    name: str
    steps: tuple[Any, ...] = ()
    is_machine: bool = False
    is_durable: bool = False
    version: str | None = None
    limits: dict[str, int] = {}
    deadline: float | None = None
    defaults: Options = Options()
    on_failure: Work | None = None
    on_cancel: Work | None = None

    @cached_property
    def document(self) -> str:
        return msgspec.json.encode(self, order="sorted").decode()

    @cached_property
    def hash(self) -> str:
        return hashlib.sha256(self.document.encode()).hexdigest()

    @cached_property
    def positions(self) -> dict[str, int]:
        return {step.name: position for position, step in enumerate(self.steps)} | {END: len(self.steps)}

    def step_name(self, position: int) -> str | None:
        """`None` for the position after the last step."""
        return self.steps[position].name if position < len(self.steps) else None

    @cached_property
    def has_undo(self) -> bool:
        return self.on_cancel is not None or any(step.has_undo for step in self.steps)

    @cached_property
    def _resolved(self) -> dict[tuple[Work, str, str], tuple[Options, set[str], Spec | None]]:
        return {}

    def resolve(self, work: Work, role: str, step_name: str) -> tuple[Options, set[str], Spec | None]:
        """Its complete options, the keys that their templates read, and its job's spec if there are none."""
        key = (work, role, step_name)
        resolved = self._resolved.get(key)
        if resolved is None:
            options = work.options.over(self.defaults).complete()
            spec = None if options.reads else options.spec(work.handler, {}, role=role, step_name=step_name)
            resolved = self._resolved[key] = (options, options.reads, spec)
        return resolved

    def works(self) -> Iterator[Work]:
        for step in self.steps:
            yield from step.works()
        yield from (hook for hook in (self.on_failure, self.on_cancel) if hook)

    def check(self) -> None:
        noun = "state" if self.is_machine else "step"
        if not self.steps:
            raise InvalidDefinition(
                f"{self.name!r} has no {noun}. Each builder call returns a new definition: keep that."
            )
        for step in self.steps:
            step.check(self)
            for target in step.targets():
                if target not in self.positions or (self.is_machine and target == END):
                    known = ", ".join(other.name for other in self.steps)
                    raise InvalidDefinition(
                        f"The {noun} {step.name!r} of {self.name!r} leads to {target!r}, "
                        f"which is none of: {known}."
                    )


def read_definition(document: str) -> Definition:
    """Raises `NeedsOtherCode` if a later release has stored anything in it that this one would ignore."""
    stored = msgspec.json.decode(document)
    kinds = dict(_kinds(DeclaredStep))
    try:
        definition = msgspec.convert(stored, Definition)
        if definition.format > FORMAT:
            raise ValueError(f"it has the format {definition.format}")
        check_limits_are_known(definition.limits)
        for kind in {step["kind"] for step in definition.steps} - kinds.keys():
            raise ValueError(f"it has a step of the kind {kind!r}")
        steps = tuple(msgspec.convert(step, kinds[step["kind"]]) for step in definition.steps)
        definition = msgspec.structs.replace(definition, steps=steps)
        for field in _unknown_fields(stored, definition):
            raise ValueError(f"it has the field {field!r}")
    except (ValueError, msgspec.ValidationError) as error:
        raise NeedsOtherCode(
            f"The definition {stored.get('name')!r} was stored by a later release ({error}). "
            "Upgrade queuety-async."
        ) from None
    return definition


def check_limits_are_known(limits: Mapping[str, object]) -> None:
    for budget in limits.keys() - {*LIMITS, "cleanup_spend"}:
        raise NeedsOtherCode(f"The limit {budget!r} is from a later release. Upgrade queuety-async.")


def _unknown_fields(stored: Any, read: Any) -> Iterator[str]:
    """The fields in `stored`, at any depth, that were dropped when it was converted to `read`."""
    if isinstance(read, msgspec.Struct) and isinstance(stored, dict):
        for field, value in stored.items():
            if field in read.__struct_fields__:
                yield from _unknown_fields(value, getattr(read, field))
            elif field != read.__struct_config__.tag_field:
                yield field
    elif isinstance(read, tuple):
        for value, member in zip(stored, read, strict=True):
            yield from _unknown_fields(value, member)


def _kinds(base: type[DeclaredStep]) -> Iterator[tuple[object, type[DeclaredStep]]]:
    for kind in base.__subclasses__():
        yield kind.__struct_config__.tag, kind
        yield from _kinds(kind)
