"""How a worker shares limited units with the others."""

from collections import Counter
from collections.abc import Iterable

PAUSES = (0.001, 0.002, 0.004, 0.008)


class Sharing:
    """Under a budget that binds, a worker gives way for a moment to one that is claiming already.

    That one picks up what this one freed, so the units gather on as few workers as can use them. Spread
    thinly over many, each exchange would move a job or two, and all would queue for one lock.
    """

    def __init__(self) -> None:
        self.is_blocked = False
        """Whether a shared limit refused a job in the last claim."""
        self._pauses = 0
        self._freed: list[int] = []

    @property
    def is_patient(self) -> bool:
        return not self.is_blocked or self._pauses >= len(PAUSES)

    def freed(self, footprints: Iterable[int | None]) -> None:
        self._freed += [footprint for footprint in footprints if footprint is not None]

    def give_way(self) -> float:
        """The seconds until the next try."""
        self._pauses += 1
        return PAUSES[self._pauses - 1]

    def has_left_units(self, claimed: Iterable[int | None]) -> bool:
        """After a claim, or an exchange with no room for one: whether others should hear of freed units."""
        self._pauses = 0
        freed, self._freed = self._freed, []
        return bool(freed and Counter(freed) - Counter([used for used in claimed if used is not None]))
