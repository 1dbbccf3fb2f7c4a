import inspect
import subprocess
import sys

import queuety_async
from queuety_async import errors, testing

EXPORTS = """
Queuety Worker Rate current Context Charge Chunk ScheduleStatus Allowance Balance Permit
Job BatchJob Debounce JobCall JobHandle JobState JobStatus Explanation
END SELF State StepHandler Workflow RunCall WorkflowHandle WorkflowState WorkflowStatus Budget TimelineEntry
Durable DurableHandle ReplayDifference
Event Guard Machine MachineHandle MachinePhase MachineStatus
QueuetyError InvalidDefinition InvalidPayload NotFound InvalidTransition BudgetExceeded JobFailed
WorkflowFailed DatabaseUnavailable DatabaseBusy SchemaMismatch NeedsOtherCode Abort RetryLater
"""
EXTRAS = {"jinja2", "opentelemetry", "prometheus_client", "pydantic", "pytest", "sqlalchemy", "starlette"}


def test_the_package_exports_exactly_its_public_names():
    assert set(queuety_async.__all__) == set(EXPORTS.split())
    assert all(hasattr(queuety_async, name) for name in queuety_async.__all__)
    assert set(testing.__all__) == {"Environment", "FakeContext", "context", "isolated"}


def test_every_error_is_exported_and_derives_from_one_base():
    kinds = [kind for kind in vars(errors).values() if inspect.isclass(kind) and issubclass(kind, Exception)]
    assert all(getattr(queuety_async, kind.__name__) is kind for kind in kinds)
    assert all(issubclass(kind, errors.QueuetyError) for kind in kinds)
    assert {kind.__name__ for kind in kinds if issubclass(kind, ValueError)} == {
        "InvalidDefinition",
        "InvalidPayload",
    }


def test_importing_the_package_needs_no_extra():
    program = "import sys, queuety_async.testing; print(*sys.modules)"
    assert EXTRAS.isdisjoint(subprocess.check_output([sys.executable, "-c", program], text=True).split())
