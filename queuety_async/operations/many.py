"""Retry or cancel all that a filter matches."""

from collections.abc import Mapping
from typing import Any, Literal

from queuety_async.app import Queuety
from queuety_async.errors import InvalidTransition
from queuety_async.jobs.filters import STATUSES_TO, select_to_act_on
from queuety_async.machines.handle import MachinePhase
from queuety_async.monitoring import Count
from queuety_async.operations.result import ActionResult, counted
from queuety_async.store.paging import OnProgress
from queuety_async.workflows.catalog import ENDED
from queuety_async.workflows.status import WorkflowState

Section = Literal["jobs", "workflows", "machines"]
Verb = Literal["retry", "cancel"]

MOST_COUNTED = 100_000
DONE = {"retry": "Retried", "cancel": "Cancelled"}
NOUNS = {"jobs": "job", "workflows": "run", "machines": "machine"}
STATUSES: dict[tuple[Section, Verb], tuple[str, ...]] = {
    ("jobs", "retry"): STATUSES_TO["retry"],
    ("jobs", "cancel"): STATUSES_TO["cancel"],
    ("workflows", "retry"): ("failed",),
    ("workflows", "cancel"): tuple(each for each in WorkflowState if each not in (*ENDED, "compensating")),
    ("machines", "cancel"): tuple(each for each in MachinePhase if each not in ENDED),
}
"""What each action can be taken on."""


def verbs_for(section: Section, filters: Mapping[str, Any]) -> list[Verb]:
    """The actions that make sense for a list. The steps of a run go only with their run."""
    status = filters["status"]
    if filters.get("workflow_id") is not None:
        return []
    return [
        verb
        for (kind, verb), statuses in STATUSES.items()
        if kind == section and (status in statuses or (status is None and verb == "cancel"))
    ]


class Many:
    """One action on all that match `filters`, which are those of the section's `list()`."""

    def __init__(self, app: Queuety, section: Section, verb: Verb, filters: Any) -> None:
        if verb == "retry" and filters["status"] is None:
            filters = filters | {"status": STATUSES[section, verb][0]}
        self._app = app
        self._catalog: Any = getattr(app, section)
        self._filters = filters
        self.section = section
        self.verb = verb
        self.noun = NOUNS[section]

    async def count(self) -> Count:
        """How many the action would touch."""
        if self.section == "jobs":
            count = await select_to_act_on(self._app.db, self._filters, self.verb).count(MOST_COUNTED + 1)
        else:
            given = self._filters["status"]
            count = 0
            for status in [given] if given else STATUSES[self.section, self.verb]:
                count += await self._catalog.count(
                    limit=MOST_COUNTED + 1, **self._filters | {"status": status}
                )
        return Count(min(count, MOST_COUNTED), count > MOST_COUNTED)

    async def apply(
        self, *, seen: int | None = None, descendants: bool = False, on_progress: OnProgress = None
    ) -> ActionResult[int]:
        """`seen` is how many the operator was told of, unless that count was capped."""
        expected = await self.count()
        if seen is not None and (expected.value > seen or expected.is_capped):
            raise InvalidTransition(
                f"{expected} now match, and not {seen:,}, so nothing was changed. Look again."
            )
        if self.verb == "retry":
            count = await self._catalog.retry_all(on_progress=on_progress, **self._filters)
        else:
            below = {} if self.section == "jobs" else {"descendants": descendants}
            count = await self._catalog.cancel_all(on_progress=on_progress, **self._filters, **below)
        text = f"{DONE[self.verb]} {counted(count, self.noun)}."
        if descendants:
            text += " Workers will now cancel all that is below them."
        if self.verb == "retry" and count < expected.value:
            why = (
                "has a unique key that is in use"
                if self.section == "jobs"
                else "may have undone some of its work"
            )
            return ActionResult(
                count, text, f"{expected.value - count:,} could not be retried: such a {self.noun} {why}."
            )
        return ActionResult(count, text)
