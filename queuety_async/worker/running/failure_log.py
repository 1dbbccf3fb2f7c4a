"""Log an attempt that did not succeed."""

import logging

from queuety_async.jobs.outcome import Outcome
from queuety_async.values.text import loggable
from queuety_async.worker.running.attempt import Attempt

log = logging.getLogger("queuety")


def log_outcome(attempt: Attempt, outcome: Outcome, error: BaseException | None) -> None:
    """The record has the error as its `exc_info`, so that an error tracker gets the stack."""
    job = attempt.job
    if outcome.status == "decline":
        level, fate, error = logging.WARNING, "is left for a worker with other code", None
    elif outcome.status == "buried":
        level, fate = logging.ERROR, "is buried"
    elif outcome.status == "retry":
        level, fate = logging.WARNING, f"failed attempt {job.attempt}"
    else:
        return
    if not log.isEnabledFor(level):
        return
    error = None if error is None else loggable(error)
    record = log.makeRecord(
        log.name,
        level,
        __file__,
        0,
        "Job %d (%r) %s: %r",
        (job.id, job.handler, fate, outcome.error),
        None if error is None else (type(error), error, error.__traceback__),
        extra=attempt.log_fields,
    )
    # A formatter prints this text in place of its own, in which an error's text could pose as another
    # record, steer a terminal, or fail to encode.
    record.exc_text = "\n".join(map(_indented, (outcome.traceback or "").splitlines()))
    log.handle(record)


def _indented(line: str) -> str:
    return "  " + (line if line.isprintable() else repr(line)[1:-1])
