"""Check tags, labels and the names of accounts."""

from collections.abc import Mapping

from queuety_async.errors import InvalidDefinition, QueuetyError
from queuety_async.values.text import brief, checked_name

MOST_LABELS = 64


def checked_tags(tags: object, noun: str = "tag") -> dict[str, str]:
    if not isinstance(tags, Mapping):
        raise InvalidDefinition(f"{noun}s must be a dict of names and values, not {brief(tags)}.")
    return {
        checked_name(name, f"a {noun}'s name"): checked_name(value, f"the {noun} {name!r}")
        for name, value in tags.items()
    }


def checked_labels(labels: object) -> dict[str, str] | None:
    """`None` if there are none."""
    if labels is None:
        return None
    if isinstance(labels, Mapping) and len(labels) > MOST_LABELS:
        raise InvalidDefinition(f"A charge has {len(labels)} labels; the limit is {MOST_LABELS}.")
    return checked_tags(labels, "label") or None


def checked_account(name: object, error: type[QueuetyError] = InvalidDefinition) -> str:
    """A star is refused at the end, where it would be taken for a pattern of allowances."""
    account = checked_name(name, "an account's name", error)
    if account.endswith("*"):
        raise error(f"The account {account!r} ends in a star, which marks a pattern. Name one account.")
    return account
