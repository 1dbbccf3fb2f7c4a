"""Keep Python's garbage collector from going through the work in memory again and again.

It runs whenever some hundreds more objects are alive than at its last run. Many jobs or bodies that advance
together pass that mark all the time, although they make no cycles. That took up to a third of the time.
"""

import gc

AT_A_TIME = 50
MOST_ADDED = 100_000


class Collector:
    """Raises the collector's first threshold in step with the work, and lowers it again as that leaves.

    So the garbage that may wait is small beside what is alive, and a worker with little work changes nothing.
    """

    def __init__(self, objects_each: int) -> None:
        self._objects_each = objects_each
        self._added = 0

    def fit(self, count: int) -> None:
        wanted = min(MOST_ADDED, (count - count % AT_A_TIME) * self._objects_each)
        if wanted == self._added:
            return
        first, *others = gc.get_threshold()
        # The program may have set a threshold of its own meanwhile, and 0 turns the collector off.
        own = first - self._added if first > self._added else first
        self._added = wanted if own else 0
        gc.set_threshold(own + self._added, *others)
