"""Send a long list to the database as one text.

asyncpg takes up to half a microsecond for each item of a list, which is a twentieth of all that a job costs.
`queuety.unpack_list` makes the text an array again.
"""

from collections.abc import Iterable

DIVIDER = "\x01"


def pack_list(items: Iterable[str]) -> str:
    """For names, numbers and JSON texts. None of those is empty, or can hold the divider."""
    return DIVIDER.join(items)
