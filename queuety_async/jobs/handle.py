"""A reference to one job."""

from collections.abc import AsyncIterator, Callable
from typing import Any, Generic, TypeVar

from queuety_async.errors import InvalidTransition, JobFailed, NotFound
from queuety_async.jobs.options import PERMIT_HANDLER
from queuety_async.jobs.status import READ_STATUS, Explanation, JobState, JobStatus, job_status
from queuety_async.jobs.streams import Chunk, read_artifacts, read_stream
from queuety_async.recording import recorded_in_bodies
from queuety_async.store.database import Database, Session
from queuety_async.store.waiters import Endings
from queuety_async.values import codec
from queuety_async.values.units import Duration

R_co = TypeVar("R_co", covariant=True)

EXPLAIN = """
SELECT j.status, w.reason, w.detail, w.scope, w.used, w.reserved, w.allowed, w.needed, w.until
FROM queuety.job_status AS j LEFT JOIN queuety.waiting_jobs AS w ON w.id = $1 WHERE j.id = $1
"""
CANCEL = "SELECT queuety.cancel_lone_job($1, 'cancel() was called')"


def _endings(session: Session) -> Endings:
    return Endings(session, "jobs")


@recorded_in_bodies
class JobHandle(Generic[R_co]):
    """A job's id, and what can be done with it. Holding one costs nothing."""

    __slots__ = ("_db", "_decode", "id")

    def __init__(self, db: Database, id: int, decode: Callable[[str], Any] = codec.decode) -> None:
        self._db = db
        self._decode = decode
        self.id: int = id

    def __repr__(self) -> str:
        return f"JobHandle({self.id})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JobHandle) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    async def result(self, timeout: Duration | None = None) -> R_co:
        """Wait for the return value. Raises `JobFailed` if it is buried or cancelled, or `TimeoutError`."""
        _, status, error, result = await self._db.session.part(_endings).wait(self.id, timeout)
        if status is None:
            raise self._not_found()
        if status != JobState.COMPLETED:
            raise JobFailed(f"Job {self.id} was {status}: {error}")
        value: R_co = None if result is None else self._decode(result)  # type: ignore[assignment]
        return value

    async def status(self) -> JobStatus:
        """Read its status, attempts, error and options."""
        return job_status(await self._read(READ_STATUS))

    async def explain(self) -> Explanation:
        """Say why it waits, with the numbers."""
        status, reason, detail, scope, *numbers, until = await self._read(EXPLAIN)
        if reason is None:
            return Explanation(status, f"it is {status}")
        used, reserved, allowed, needed = (None if number is None else int(number) for number in numbers)
        return Explanation(reason, detail, scope, used, reserved, allowed, needed, until)

    async def cancel(self) -> None:
        """Cancel it. A running async handler is stopped, and holds its units until it has."""
        if (
            not (await self._read(CANCEL))[0]
            and (job := await self.status()).status is not JobState.CANCELLED
        ):
            raise _refusal(job, "cancel", f"it is already {job.status}")

    async def retry(self) -> None:
        """Run a buried or cancelled job again, with all its attempts and the same id."""
        if not (await self._read("SELECT queuety.retry_jobs(ARRAY[$1::bigint])"))[0]:
            job = await self.status()
            if job.status not in (JobState.BURIED, JobState.CANCELLED):
                raise _refusal(job, "retry", f"it is {job.status}, not buried or cancelled")
            why = (
                "an unfinished job has its unique key" if job.finished_at else "its handler is still stopping"
            )
            raise _refusal(job, "retry", why)

    def stream(self, *, after: int | None = None) -> AsyncIterator[Chunk]:
        """Yield the chunks that it emits, in order, until it ends. `after=` resumes after a chunk's id."""
        return read_stream(self._db, "job", self.id, self.id, after)

    async def artifacts(self) -> dict[str, Any]:
        """Read what its handler stored with `put_artifact`, by name."""
        await self._read("SELECT id FROM queuety.job_status WHERE id = $1")
        return await read_artifacts(self._db, "job_artifact", self.id)

    async def _read(self, sql: str) -> Any:
        rows = await self._db.fetch(sql, self.id)
        if not rows:
            raise self._not_found()
        return rows[0]

    def _not_found(self) -> NotFound:
        return NotFound(f"There is no job {self.id}. It may be purged, or its transaction not committed.")


def _refusal(job: JobStatus, action: str, why: str) -> InvalidTransition:
    if job.workflow_id is not None:
        why = f"it is a step of run {job.workflow_id}; {action} the run instead"
    elif job.name == PERMIT_HANDLER:
        why = "it is a permit, which only its caller can end. To hold it back, pause one of its groups"
    return InvalidTransition(f"Can't {action} job {job.id}: {why}.")
