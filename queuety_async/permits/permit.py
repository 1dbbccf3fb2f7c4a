"""What the block of `app.permit` is given."""

from collections.abc import Mapping

from queuety_async.errors import InvalidDefinition, InvalidTransition
from queuety_async.jobs.options import MOST_GROUPS
from queuety_async.spend.open_charge import OpenCharge
from queuety_async.values.tags import checked_labels
from queuety_async.values.text import brief, checked_name
from queuety_async.values.units import whole


def checked_amounts(uses: object, what: str) -> dict[str, int]:
    """A permit is taken where its values are at hand, so its names are not templates."""
    if not isinstance(uses, Mapping):
        raise InvalidDefinition(
            f"{what} must be a dict of groups and units, such as {{'openai': 1}}, not {brief(uses)}."
        )
    if len(uses) > MOST_GROUPS:
        raise InvalidDefinition(f"{what} names {len(uses)} groups; the limit is {MOST_GROUPS}.")
    return {
        checked_name(group, f"A group in {what}"): whole(
            units, f"The units of {group!r} in {what}", minimum=0
        )
        for group, units in uses.items()
    }


class Permit:
    """What the block of `app.permit` is given. The permit holds its units until the block ends."""

    def __init__(self, uses: dict[str, int], charge: OpenCharge | None = None) -> None:
        self._admitted = uses
        self._charge = charge
        self._used: dict[str, int] = {}
        self._spend: int | None = None
        self._labels: dict[str, str] | None = None
        self._has_ended = False

    def settle(
        self,
        *,
        spend: int | None = None,
        uses: Mapping[str, int] | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        """Say what the call really came to, up or down. It is stored as the block ends, even past a limit.

        `uses` corrects what its groups' rates count, and `labels` are added to those of its charge.
        """
        if self._has_ended:
            raise InvalidTransition("This permit has ended. Call settle() inside its block.")
        # The money is spent, so it is counted even if another argument is wrong.
        if spend is not None:
            self._spend = whole(spend, "the settled spend", minimum=0)
        if labels is not None:
            self._labels = (self._labels or {}) | (checked_labels(labels) or {})
        used = {} if uses is None else checked_amounts(uses, "the settled uses")
        if unknown := used.keys() - self._admitted.keys():
            own = ", ".join(self._admitted) or "none"
            raise InvalidDefinition(f"This permit doesn't use the group {min(unknown)!r}, only: {own}.")
        self._used |= used

    def _close_charge(self) -> None:
        """The spend is final, so no other charge need wait for the rest of the block."""
        if self._charge is None:
            return
        if self._spend is None:
            self._charge.close()
        else:
            self._charge.settle(self._spend, self._labels)

    def _end(self) -> tuple[int | None, list[int] | None, dict[str, str] | None]:
        """The settled spend, the units of each group if any differs, and the further labels."""
        self._has_ended = True
        used = self._admitted | self._used
        return self._spend, None if used == self._admitted else list(used.values()), self._labels
