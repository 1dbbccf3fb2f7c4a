"""Keep Python's garbage collector from going through the bodies in memory again and again.

It runs whenever some hundreds more objects are alive than at its last run. Many bodies that advance together
pass that mark at every step, although they make no cycles, and that took a third of a worker's time.
"""

import gc

OBJECTS_OF_A_BODY = 100
BODIES_AT_A_TIME = 50
MOST_ADDED = 100_000


class Collector:
    """Raises the collector's first threshold in step with the bodies, and lowers it again as they leave.

    So the garbage that may wait is small beside what is alive, and a worker with few bodies changes nothing.
    """

    def __init__(self) -> None:
        self._added = 0

    def fit(self, bodies: int) -> None:
        wanted = min(MOST_ADDED, (bodies - bodies % BODIES_AT_A_TIME) * OBJECTS_OF_A_BODY)
        if wanted == self._added:
            return
        first, *others = gc.get_threshold()
        # The program may have set a threshold of its own meanwhile, and 0 turns the collector off.
        own = first - self._added if first > self._added else first
        self._added = wanted if own else 0
        gc.set_threshold(own + self._added, *others)
