"""The kinds of step, one module each."""

from queuety_async.workflows.steps.children import RunWorkflow, StartWorkflows, WaitForWorkflows
from queuety_async.workflows.steps.fan_out import ForEach, Parallel
from queuety_async.workflows.steps.flow import Delay, End, RepeatUntil
from queuety_async.workflows.steps.signals import WaitForSignal, WaitForSignals
from queuety_async.workflows.steps.task import Task

__all__ = [
    "Delay",
    "End",
    "ForEach",
    "Parallel",
    "RepeatUntil",
    "RunWorkflow",
    "StartWorkflows",
    "Task",
    "WaitForSignal",
    "WaitForSignals",
    "WaitForWorkflows",
]
