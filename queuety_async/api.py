"""The public names."""

from queuety_async.app import Queuety
from queuety_async.context import Charge, Context, current
from queuety_async.durable.check import ReplayDifference
from queuety_async.durable.function import Durable, DurableHandle
from queuety_async.errors import (
    Abort,
    BudgetExceeded,
    DatabaseBusy,
    DatabaseUnavailable,
    InvalidDefinition,
    InvalidPayload,
    InvalidTransition,
    JobFailed,
    NeedsOtherCode,
    NotFound,
    QueuetyError,
    RetryLater,
    SchemaMismatch,
    WorkflowFailed,
)
from queuety_async.jobs.batch import BatchJob
from queuety_async.jobs.dispatch import JobCall
from queuety_async.jobs.handle import JobHandle
from queuety_async.jobs.job import Job
from queuety_async.jobs.keys import Debounce
from queuety_async.jobs.status import Explanation, JobState, JobStatus
from queuety_async.jobs.streams import Chunk
from queuety_async.limits.scopes import Rate
from queuety_async.machines.builder import Machine
from queuety_async.machines.guard import Guard
from queuety_async.machines.handle import MachineHandle, MachinePhase, MachineStatus
from queuety_async.machines.state import Event
from queuety_async.permits.permit import Permit
from queuety_async.schedules.schedule import ScheduleStatus
from queuety_async.spend.accounts import Balance
from queuety_async.spend.allowance import Allowance
from queuety_async.worker.worker import Worker
from queuety_async.workflows.building.builder import Workflow
from queuety_async.workflows.building.step_handler import StepHandler
from queuety_async.workflows.engine.state import END, SELF, State
from queuety_async.workflows.handle import WorkflowHandle
from queuety_async.workflows.status import Budget, TimelineEntry, WorkflowState, WorkflowStatus
from queuety_async.workflows.storage.dispatch import RunCall

__all__ = [
    "END",
    "SELF",
    "Abort",
    "Allowance",
    "Balance",
    "BatchJob",
    "Budget",
    "BudgetExceeded",
    "Charge",
    "Chunk",
    "Context",
    "DatabaseBusy",
    "DatabaseUnavailable",
    "Debounce",
    "Durable",
    "DurableHandle",
    "Event",
    "Explanation",
    "Guard",
    "InvalidDefinition",
    "InvalidPayload",
    "InvalidTransition",
    "Job",
    "JobCall",
    "JobFailed",
    "JobHandle",
    "JobState",
    "JobStatus",
    "Machine",
    "MachineHandle",
    "MachinePhase",
    "MachineStatus",
    "NeedsOtherCode",
    "NotFound",
    "Permit",
    "Queuety",
    "QueuetyError",
    "Rate",
    "ReplayDifference",
    "RetryLater",
    "RunCall",
    "ScheduleStatus",
    "SchemaMismatch",
    "State",
    "StepHandler",
    "TimelineEntry",
    "Worker",
    "Workflow",
    "WorkflowFailed",
    "WorkflowHandle",
    "WorkflowState",
    "WorkflowStatus",
    "current",
]
