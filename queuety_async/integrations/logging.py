"""Add the running job's ids to a program's own log records."""

import logging

from queuety_async.context import running

FIELDS = {
    "job_id": "job_id",
    "workflow_id": "workflow_id",
    "handler": "name",
    "step_name": "step_name",
    "attempt": "attempt",
}


class JobFilter(logging.Filter):
    """Gives every record `job_id`, `workflow_id`, `handler`, `step_name` and `attempt`, and drops none.

    They are `None` outside a job, so a format can always name them. A field that a record already has
    is kept. Add it to a logging handler: a logger's filters don't see the records of the loggers below it.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        context = running.get()
        for field, attribute in FIELDS.items():
            vars(record).setdefault(field, context and getattr(context, attribute))
        return True
