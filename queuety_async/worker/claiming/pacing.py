"""Keep a crowd of processes from all claiming at each hint, when one of them can use what there is.

Pacing only delays a claim, and by less than a poll. A few processes are not paced at all.
"""

import random
from collections.abc import Iterable

from queuety_async.worker.claiming.messages import LaneReport
from queuety_async.worker.claiming.sharing import digest

UNPACED = 2
"""So many rivals, or so many reservations ahead, delay nothing."""
SECONDS_FOR_EACH = 0.02
LONGEST_DELAY = 0.5


def _delay_behind(others: int) -> float:
    return min(LONGEST_DELAY, max(0, others - UNPACED) * SECONDS_FOR_EACH)


class Pacing:
    def __init__(self) -> None:
        self.rivals = 0
        """The other workers that serve the same queues with the same handlers."""
        self._rests_until = 0.0
        self._ahead: dict[str, int] = {}
        """The reservations ahead of this process's, by the digest of each scope that refused it last time."""

    def rest(self, now: float) -> None:
        """A claim got nothing. The rivals rest for other times, so one of them soon sees any new work."""
        self._rests_until = now + random.uniform(0, _delay_behind(self.rivals))

    def learn(self, refused: list[LaneReport], took_jobs: bool, now: float) -> None:
        self._ahead = {digest(lane.scope): lane.reservations_ahead or 0 for lane in refused if lane.scope}
        if took_jobs:
            self._rests_until = 0.0
        else:
            self.rest(now)

    def rest_left(self, now: float) -> float:
        return max(0.0, self._rests_until - now)

    def delay_in_line(self, digests: Iterable[str] | None = None) -> float:
        """How long to leave new room in these scopes, or in any, to those who are ahead in line."""
        ahead = self._ahead
        places = ahead.values() if digests is None else (ahead[each] for each in digests if each in ahead)
        return _delay_behind(min(places, default=0))
