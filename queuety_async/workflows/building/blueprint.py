"""What the builders of workflows and machines share."""

from functools import cached_property
from typing import Any, Self

import msgspec

from queuety_async.errors import BudgetExceeded
from queuety_async.jobs.handler import Registry
from queuety_async.spend.owner import checked_detached
from queuety_async.store.database import AnyConnection
from queuety_async.values.tags import checked_account, checked_tags
from queuety_async.values.text import checked_name
from queuety_async.values.units import whole
from queuety_async.workflows.engine.definition import Definition
from queuety_async.workflows.engine.state import encode_object
from queuety_async.workflows.storage.dispatch import Bundle, RunCall

MAY_BE_ZERO = ("max_started_workflows", "max_tree_workflows", "max_spend", "max_tree_spend", "cleanup_spend")


def checked_limit(budget: str, value: object) -> int:
    return whole(value, budget, minimum=0 if budget in MAY_BE_ZERO else 1)


class Draft:
    """A definition being built. It is checked as a whole once, on first use."""

    def __init__(self, definition: Definition, children: tuple[Bundle, ...] = ()) -> None:
        self.definition = definition
        self.children = children

    @cached_property
    def bundle(self) -> Bundle:
        return Bundle(self.definition, self.children)


class Blueprint:
    """Immutable: every call returns a new definition."""

    def __init__(
        self,
        registry: Registry,
        draft: Draft,
        key: str | None = None,
        tags: dict[str, str] | None = None,
        account: str | None = None,
    ) -> None:
        self._registry = registry
        self._draft = draft
        self._key = key
        self._tags = tags
        self._account = account

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.name!r}>"

    @property
    def name(self) -> str:
        return self._draft.definition.name

    @property
    def definition(self) -> Definition:
        """What is stored of it."""
        return self._draft.bundle.definition

    @property
    def definition_hash(self) -> str:
        """The SHA-256 of its steps, options, limits and version; the same in every process."""
        return self.definition.hash

    def version(self, version: str) -> Self:
        """A label for this definition, shown in each run's status."""
        return self._changed(version=checked_name(version, "version"))

    def idempotency_key(self, key: str) -> Self:
        """Any further dispatch with this key, under any name, returns the first run and starts nothing."""
        return type(self)(
            self._registry, self._draft, checked_name(key, "idempotency_key"), self._tags, self._account
        )

    def tags(self, /, **tags: str) -> Self:
        """Indexed strings to find runs by. They pass to descendants, and are not part of the hash."""
        return type(self)(
            self._registry,
            self._draft,
            self._key,
            (self._tags or {}) | checked_tags(tags) or None,
            self._account,
        )

    def account(self, name: str) -> Self:
        """The account that the run and all that it starts are charged to. It is not part of the hash."""
        return type(self)(self._registry, self._draft, self._key, self._tags, checked_account(name))

    def max_transitions(self, limit: int) -> Self:
        """At most this many completed steps, or changes of state."""
        return self._limited("max_transitions", limit)

    def max_cost_units(self, limit: int) -> Self:
        """At most this much cost of completed work, checked before the work starts."""
        return self._limited("max_cost_units", limit)

    def max_state_bytes(self, limit: int) -> Self:
        """At most this much state, as compact UTF-8 JSON."""
        return self._limited("max_state_bytes", limit)

    def max_spend(self, limit: int) -> Self:
        """At most this much in `charge()`s."""
        return self._limited("max_spend", limit)

    def cleanup_spend(self, amount: int) -> Self:
        """Let compensations and hooks charge up to this much past `max_spend` and `max_tree_spend`."""
        return self._limited("cleanup_spend", amount)

    def bind(self, state: object = None, *, detached: bool = False) -> RunCall:
        """A run with this first state, for `app.workflows.dispatch_many` or `app.schedule`."""
        return self._call(state, None, detached)

    def _call(self, state: object, connection: AnyConnection, detached: bool) -> RunCall:
        bundle = self._draft.bundle
        payload = encode_object(state, f"The initial state of {self.name!r}")
        limit = bundle.definition.limits.get("max_state_bytes")
        if limit is not None and (size := len(payload.encode())) > limit:
            raise BudgetExceeded("max_state_bytes", limit, size, f"for the initial state of {self.name!r}")
        return RunCall(
            bundle,
            payload,
            self._key,
            self._tags,
            connection,
            account=self._account,
            is_detached=checked_detached(detached),
        )

    def _limited(self, budget: str, limit: int) -> Self:
        return self._changed(limits=self._draft.definition.limits | {budget: checked_limit(budget, limit)})

    def _changed(self, *children: Bundle, **fields: Any) -> Self:
        if steps := fields.get("steps"):
            self._registry.note_step(self.name, steps[-1].name)
        draft = Draft(
            msgspec.structs.replace(self._draft.definition, **fields), self._draft.children + children
        )
        return type(self)(self._registry, draft, self._key, self._tags, self._account)
