"""What an operator can see: one reading for the command line, the dashboard and metrics alike."""

from queuety_async.monitoring.diagram import Diagram, mermaid
from queuety_async.monitoring.monitor import Monitor
from queuety_async.monitoring.order_keys import BlockedKey
from queuety_async.monitoring.permits import Permits, PermitStatus
from queuety_async.monitoring.readings import (
    BudgetUsage,
    Count,
    HandlerStats,
    Holder,
    QueueStatus,
    StoredHandler,
    Waiting,
    WorkerStatus,
)
from queuety_async.monitoring.trees import Branch

__all__ = [
    "BlockedKey",
    "Branch",
    "BudgetUsage",
    "Count",
    "Diagram",
    "HandlerStats",
    "Holder",
    "Monitor",
    "PermitStatus",
    "Permits",
    "QueueStatus",
    "StoredHandler",
    "Waiting",
    "WorkerStatus",
    "mermaid",
]
