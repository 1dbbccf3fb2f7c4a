"""A reference to one machine, and its status."""

from enum import StrEnum

from queuety_async.recording import recorded_in_bodies
from queuety_async.store.database import AnyConnection
from queuety_async.workflows.handle import RunHandle
from queuety_async.workflows.status import RunStatus


class MachinePhase(StrEnum):
    RUNNING = "running"
    WAITING_EVENT = "waiting_event"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class MachineStatus(RunStatus, frozen=True):
    """A row of the view `machine_status`."""

    status: MachinePhase
    current_state: str


@recorded_in_bodies
class MachineHandle(RunHandle[MachineStatus]):
    """The handle of a machine."""

    __slots__ = ()

    status_type = MachineStatus
    view = "machine_status"
    is_machine = True

    async def send(
        self,
        event: str,
        payload: object = None,
        *,
        idempotency_key: str | None = None,
        connection: AnyConnection = None,
    ) -> None:
        """Take the first transition whose guard passes, and merge the payload.

        If there is none, this raises `InvalidTransition` and changes nothing. An event sent during an
        action is kept, in order, until the machine waits again.
        """
        await self._send(event, payload, idempotency_key, connection)
