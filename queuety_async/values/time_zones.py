"""Find a time zone by its name as people type it."""

from functools import cache
from zoneinfo import available_timezones

from queuety_async.errors import InvalidDefinition
from queuety_async.values.text import brief


def checked_zone(name: object, owner: str) -> str:
    """The zone's name as the time zone database spells it."""
    lowercase = str(name).strip().lower()
    zone = "UTC" if lowercase == "utc" else _zones().get(lowercase)
    if zone is None:
        raise InvalidDefinition(
            f"{owner} has the unknown time zone {brief(name)}. Use a name such as Europe/Warsaw."
        )
    return zone


@cache
def _zones() -> dict[str, str]:
    return {zone.lower(): zone for zone in available_timezones()}
