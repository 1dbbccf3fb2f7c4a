"""Read the filters of a list, which an action on all that they match reads too."""

from typing import Any

from queuety_async.app import Queuety
from queuety_async.dashboard.fields import Fields
from queuety_async.errors import InvalidDefinition
from queuety_async.jobs.status import JobState
from queuety_async.machines.handle import MachinePhase
from queuety_async.operations.many import Many, Section, Verb, verbs_for
from queuety_async.workflows.status import WorkflowState

SECTIONS: tuple[Section, ...] = ("jobs", "workflows", "machines")
VERBS: tuple[Verb, ...] = ("retry", "cancel")
STATUSES: dict[Section, list[str]] = {
    "jobs": list(JobState),
    "workflows": list(WorkflowState),
    "machines": list(MachinePhase),
}


def filter_fields(section: Section) -> tuple[str, ...]:
    return (
        "status",
        "name",
        "account",
        "tag",
        *(("queue", "group", "key", "run") if section == "jobs" else ("parent",)),
    )


def read_filters(fields: Fields, section: Section) -> dict[str, Any]:
    """The arguments for the section's `list()`."""
    filters = {
        "status": fields.choice("status", "The status", STATUSES[section]),
        "name": fields.name("name", "The name"),
        "account": fields.name("account", "The account's name"),
        "tags": fields.pair("tag", "A tag", "tenant=acme"),
    }
    if section != "jobs":
        return filters | {"parent_id": fields.number("parent", "A parent's id")}
    return filters | {
        "queue": fields.name("queue", "The queue's name"),
        "group": fields.name("group", "The group's name"),
        "ordered_by": fields.name("key", "The key"),
        "workflow_id": fields.number("run", "A run's id"),
    }


def read_many(app: Queuety, fields: Fields) -> Many:
    """`before` is required, so that the action leaves alone whatever is newer than its list."""
    section = fields.required_choice("section", "The section", SECTIONS)
    filters = read_filters(fields, section) | {"before": fields.required_number("before", "The newest id")}
    verb = fields.required_choice("verb", "The action", VERBS)
    if verb not in verbs_for(section, filters):
        raise InvalidDefinition(f"There is nothing to {verb} among the {section} that this filter matches.")
    return Many(app, section, verb, filters)
