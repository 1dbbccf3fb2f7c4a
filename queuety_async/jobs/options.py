"""The options of any work, and the row that they resolve to."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from itertools import chain
from typing import Any, Literal, TypeAlias, TypedDict, get_args

import msgspec

from queuety_async.errors import InvalidDefinition, InvalidPayload
from queuety_async.jobs import templates
from queuety_async.jobs.backoff import Backoff
from queuety_async.jobs.keys import Debounce, checked_debounce
from queuety_async.limits.ceilings import Need
from queuety_async.values import codec
from queuety_async.values.tags import checked_account
from queuety_async.values.text import brief, checked_name
from queuety_async.values.units import Duration, seconds, whole

Priority: TypeAlias = Literal["urgent", "high", "normal", "low"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)
BACKOFFS = ("exponential", "linear", "fixed")
PERMIT_HANDLER = "(permit)"
"""What a permit has for a handler's name, wherever jobs are listed."""
LARGEST_COUNT = 2**31 - 2
MOST_GROUPS = 8
Uses: TypeAlias = tuple[tuple[str, int | str], ...]
"""Groups and their units. They are pairs, because a stored definition sorts the keys of a dict."""


class WorkOptions(TypedDict, total=False):
    """What a handler, a dispatch and a step can each set. A string for units is a template."""

    queue: str
    priority: Priority
    max_attempts: int
    backoff: Literal["exponential", "linear", "fixed"] | Sequence[Duration]
    timeout: Duration
    concurrency_group: str
    concurrency_limit: int
    cost_units: int | str
    rate_units: int | str
    uses: Mapping[str, int | str]
    account: str


class Spec(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True, gc=False):
    """A job's row but for its payload, as `queuety.job_spec` has it."""

    handler: str
    queue: str
    priority: int
    max_attempts: int
    timeout: float
    cost_units: int
    rate_units: int
    backoff: str | None = None
    concurrency_group: str | None = None
    concurrency_limit: int | None = None
    uses_groups: tuple[str, ...] | None = None
    uses_units: tuple[int, ...] | None = None
    delay: float | None = None
    run_at: datetime | None = None
    after_id: int | None = None
    unique_key: str | None = None
    role: str | None = None
    step_name: str | None = None
    trace: str | None = None
    account: str | None = None
    tags: str | None = None
    """As JSON."""
    parent_run_id: int | None = None
    is_cleanup: bool = False
    order_key: str | None = None
    is_debounced: bool = False
    max_wait: float | None = None
    is_item: bool = False
    is_detached: bool = False
    """It is not stored, but keeps the dispatch from setting `parent_run_id`."""

    def __post_init__(self) -> None:
        # The database adds up what a job takes of one group.
        if self.uses_units and max(self.uses_units) + max(self.cost_units, self.rate_units) >= 2**63:
            raise InvalidPayload(f"The units of {self.handler!r} add up to more than 64 bits hold.")

    @property
    def need(self) -> Need:
        groups = tuple(zip(self.uses_groups or (), self.uses_units or (), self.uses_units or (), strict=True))
        if self.concurrency_group is not None:
            groups = ((self.concurrency_group, self.cost_units, self.rate_units), *groups)
        return Need(self.handler, self.queue, groups, self.cost_units, self.rate_units)

    @property
    def is_heavy(self) -> bool:
        """Whether it could need more than a whole budget or rate. No limit is below 1."""
        return self.cost_units > 1 or self.rate_units > 1 or self.uses_units is not None


class BatchSettings(msgspec.Struct, frozen=True):
    size: int
    wait: float


class Options(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """Checked options. `None` leaves one to the next layer."""

    queue: str | None = None
    priority: Priority | None = None
    max_attempts: int | None = None
    backoff: Backoff | None = None
    timeout: float | None = None
    concurrency_group: str | None = None
    concurrency_limit: int | None = None
    cost_units: int | str | None = None
    rate_units: int | str | None = None
    uses: Uses | None = None
    account: str | None = None
    # Only a job can have the rest.
    ordered_by: str | None = None
    debounce: Debounce | None = None
    batch: BatchSettings | None = None

    def over(self, lower: "Options") -> "Options":
        given = {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}
        return msgspec.structs.replace(lower, **given)

    def complete(self) -> "Options":
        """With the defaults filled in."""
        full = self.over(DEFAULTS)
        return full.over(Options(rate_units=full.cost_units))

    def check_limit_has_group(self, owner: str) -> None:
        if self.concurrency_limit is not None and self.concurrency_group is None:
            raise InvalidDefinition(
                f"{owner} has a concurrency_limit but no concurrency_group. Name the group."
            )

    @property
    def _texts(self) -> list[str]:
        """Its options that may be templates, other than its keys."""
        given = (
            self.concurrency_group,
            self.cost_units,
            self.rate_units,
            self.account,
            *chain(*self.uses or ()),
        )
        return [value for value in given if isinstance(value, str)]

    @property
    def reads(self) -> set[str]:
        """The names that its templates read."""
        keys = (self.ordered_by, self.debounce and self.debounce.key)
        return {name for text in (*self._texts, *keys) for name in templates.roots(text)}

    @property
    def defaults_needed(self) -> set[str] | None:
        """The parameters whose defaults a dispatch must know, or `None` for all."""
        return None if self.debounce is not None and self.debounce.key is None else self.reads

    @property
    def is_templated(self) -> bool:
        """Whether a dispatch from SQL needs a worker to fill it in, as even a doubled brace does."""
        return any("{" in text or "}" in text for text in self._texts)

    def spec(self, handler: str, values: Mapping[str, Any] | None, **more: Any) -> Spec:
        """The row for complete options. With no `values`, templates are left at their lightest."""
        full: Any = self
        if self.uses and (uses := _fill_uses(self.uses, values)):
            more.update(uses_groups=tuple(uses), uses_units=tuple(uses.values()))
        if self.account and (account := _fill_group(self.account, values, "account")):
            more["account"] = checked_account(account, InvalidPayload)
        return Spec(
            handler,
            full.queue,
            PRIORITIES.index(full.priority),
            full.max_attempts,
            full.timeout,
            _fill_units(full.cost_units, values, 1),
            _fill_units(full.rate_units, values, 0),
            None if full.backoff is None else codec.dump(full.backoff),
            full.concurrency_group and _fill_group(full.concurrency_group, values, "concurrency_group"),
            full.concurrency_limit,
            **more,
        )


DEFAULTS = Options(queue="default", priority="normal", max_attempts=3, timeout=300.0, cost_units=1)


def checked_options(
    given: Mapping[str, Any], owner: str, *, takes: type = WorkOptions, may_be_free: bool = False
) -> Options:
    """`takes` is the `TypedDict` of all that the owner takes. Its options beyond work's are passed over."""
    checks: dict[str, Callable[[Any, str], Any]] = {
        "queue": checked_name,
        "priority": lambda value, what: one_of(value, what, PRIORITIES),
        "max_attempts": lambda value, what: whole(value, what, maximum=LARGEST_COUNT),
        "backoff": _backoff,
        "timeout": seconds,
        "concurrency_group": _group,
        "concurrency_limit": lambda value, what: whole(value, what, maximum=LARGEST_COUNT),
        "cost_units": lambda value, what: _units(value, what, 0 if may_be_free else 1),
        "rate_units": lambda value, what: _units(value, what, 0),
        "uses": checked_uses,
        "ordered_by": _group,
        "debounce": checked_debounce,
        "account": lambda value, what: checked_account(_group(value, what)),
    }
    refuse_unknown(given, owner, takes)
    return Options(
        **{
            name: checks[name](value, f"{name} of {owner}")
            for name, value in given.items()
            if value is not None and name in checks
        }
    )


def refuse_unknown(given: Mapping[str, Any], owner: str, takes: type) -> None:
    known = takes.__annotations__
    if unknown := given.keys() - known.keys():
        raise InvalidDefinition(f"{owner} has no option {min(unknown)!r}. It takes {', '.join(known)}.")


def one_of(value: Any, what: str, choices: Sequence[str]) -> Any:
    choice = value.strip().lower() if isinstance(value, str) else value
    if choice not in choices:
        raise InvalidDefinition(f"{what} must be one of {', '.join(choices)}, not {brief(value)}.")
    return choice


def checked_uses(value: Any, what: str) -> Uses:
    if not isinstance(value, Mapping):
        raise InvalidDefinition(
            f"{what} must be a dict of groups and units, such as {{'openai': 1}}, not {brief(value)}."
        )
    if len(value) > MOST_GROUPS:
        raise InvalidDefinition(f"{what} names {len(value)} groups; the limit is {MOST_GROUPS}.")
    return tuple(
        (_group(group, f"A group in {what}"), _units(units, f"The units of {group!r} in {what}", 0))
        for group, units in value.items()
    )


def _fill_uses(uses: Uses, values: Mapping[str, Any] | None) -> dict[str, int]:
    """Templates that give the same name add up."""
    filled: dict[str, int] = {}
    for template, units in uses:
        if (group := _fill_group(template, values, "A group in uses")) is not None:
            filled[group] = filled.get(group, 0) + _fill_units(units, values, 0)
    return filled


def _fill_group(template: str, values: Mapping[str, Any] | None, what: str) -> str | None:
    if "{" not in template and "}" not in template:
        return template
    if values is None and templates.roots(template):
        return None
    return checked_name(templates.fill_text(template, values or {}), what, InvalidPayload)


def _fill_units(units: int | str, values: Mapping[str, Any] | None, minimum: int) -> int:
    if not isinstance(units, str):
        return units
    return minimum if values is None else templates.fill_units(units, values, minimum)


def _backoff(value: Any, what: str) -> Any:
    if isinstance(value, list | tuple) and value:
        return tuple(seconds(delay, what, allow_zero=True) for delay in value)
    return one_of(value, f"{what}, unless it is a list of seconds,", BACKOFFS)


def _group(value: Any, what: str) -> str:
    templates.parse(group := checked_name(value, what))
    return group


def _units(value: Any, what: str, minimum: int) -> int | str:
    if not isinstance(value, str):
        return whole(value, what, minimum=minimum)
    parts = templates.parse(checked_name(value, what))
    if len(parts) != 1 or isinstance(parts[0], str):
        raise InvalidDefinition(
            f"{what} must be a whole number or one field, such as '{{tokens}}', not {value!r}."
        )
    return value
