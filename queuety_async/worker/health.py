"""What keeps a worker from working, for its log, the view `worker_status` and health checks."""

import logging
import math
import time
from dataclasses import dataclass

log = logging.getLogger("queuety")

CALM_SECONDS = 2.0
"""A problem is over once its activity has worked again and not failed for this long.

Otherwise an activity that fails for one item in many would be reported anew every time.
"""
REMIND_EVERY = 60.0


@dataclass
class _Problem:
    cause: str
    failed_at: float
    logged_at: float
    has_worked_since: bool = False


class Health:
    """Each activity is named by words that can start a sentence, such as "Claiming jobs".

    The lease's thread uses this too, so each change is a single operation on a dict.
    """

    def __init__(self) -> None:
        self._problems: dict[str, _Problem] = {}
        self.limitations: dict[str, str] = {}
        """What the worker can't do here and works without, each with the cause and the cure."""

    @property
    def problems(self) -> dict[str, str]:
        """The cause of each activity that is failing."""
        return {activity: problem.cause for activity, problem in self._problems.copy().items()}

    def failed(self, activity: str, cause: str, bug: BaseException | None = None) -> None:
        """Log the first failure at once, and a lasting one each minute. A `bug` is logged with its stack."""
        now = time.monotonic()
        known = self._problems.get(activity)
        logged_at = -math.inf if known is None else known.logged_at
        if now - logged_at >= REMIND_EVERY:
            logged_at = now
            log.error("%s failed, and will be tried again: %r", activity, cause, exc_info=bug)
        self._problems[activity] = _Problem(cause, now, logged_at)

    def worked(self, activity: str) -> None:
        if (problem := self._problems.get(activity)) is not None:
            problem.has_worked_since = True

    def cannot(self, activity: str, cause: str) -> None:
        """Note something that this worker will have to do without."""
        if activity not in self.limitations:
            self.limitations[activity] = cause
            log.warning("%s is not possible: %s", activity, cause)

    def forget_solved(self, now: float) -> None:
        for activity, problem in self._problems.copy().items():
            if problem.has_worked_since and now - problem.failed_at >= CALM_SECONDS:
                self._problems.pop(activity, None)
                log.info("%s works again.", activity)
