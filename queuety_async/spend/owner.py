"""Decide whose the work is that gets dispatched here."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import msgspec

from queuety_async.context import Acting, ParentRun, acting, running
from queuety_async.errors import InvalidDefinition
from queuety_async.values.tags import checked_account, checked_tags
from queuety_async.values.text import brief


class Owner(msgspec.Struct, frozen=True):
    """What work inherits from the place where it is dispatched. Its own account and tags win over these."""

    account: str | None
    tags: dict[str, str] | None
    parent: ParentRun | None

    def tags_under(self, own: dict[str, str] | None) -> dict[str, str] | None:
        return self.tags | own if self.tags and own else self.tags or own


NOBODY = Owner(None, None, None)


def current_owner(db: object) -> Owner | None:
    """The owner of work that is dispatched to `db` now, or `None` if there is nothing to inherit."""
    context = running.get()
    if context is not None:
        owner = Owner(context.account, context.tags or None, context._parent_in(db))
        return None if owner == NOBODY else owner
    here = acting.get()
    return None if here is None else Owner(here.account, here.tags or None, None)


def checked_detached(detached: object) -> bool:
    if not isinstance(detached, bool | None):
        raise InvalidDefinition(f"detached must be True or False, not {brief(detached)}.")
    return bool(detached)


def acting_for(account: str | None, tags: Mapping[str, str] | None) -> AbstractContextManager[None]:
    return _acting_for(
        None if account is None else checked_account(account), {} if tags is None else checked_tags(tags)
    )


@contextmanager
def _acting_for(account: str | None, tags: dict[str, str]) -> Iterator[None]:
    if (outer := acting.get()) is not None:
        account, tags = account or outer.account, outer.tags | tags
    acting.set(Acting(account, tags))
    try:
        yield
    finally:
        # Not reset(): a web framework may end a dependency's block in another context than it began in.
        acting.set(outer)
