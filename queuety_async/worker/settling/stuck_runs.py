"""The due runs that a worker has tried to move, and could not."""

from itertools import islice

MOST_RETRIED_AT_ONCE = 500


class StuckRuns:
    """Somebody's transaction holds what they need, or they need other code.

    They stay due, so maintenance would find them first every time, and never the runs behind them. Instead
    it skips them, and they are tried again from here.
    """

    def __init__(self) -> None:
        self._retry_at: dict[int, float] = {}

    def __contains__(self, run_id: int) -> bool:
        return run_id in self._retry_at

    @property
    def ids(self) -> list[int]:
        return list(self._retry_at)

    def add(self, run_id: int, retry_at: float) -> None:
        self._retry_at.pop(run_id, None)  # It goes to the back of the line.
        self._retry_at[run_id] = retry_at

    def to_retry(self, now: float) -> list[int]:
        due = (run_id for run_id, retry_at in self._retry_at.items() if retry_at <= now)
        return list(islice(due, MOST_RETRIED_AT_ONCE))

    def forget(self, run_id: int) -> None:
        self._retry_at.pop(run_id, None)

    def forget_due(self, now: float) -> None:
        """Maintenance will find these again, as fast as they can be moved."""
        self._retry_at = {run_id: at for run_id, at in self._retry_at.items() if at > now}
