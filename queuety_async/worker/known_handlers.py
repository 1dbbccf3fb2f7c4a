"""The handlers that a worker claims jobs for."""

from queuety_async.jobs.handler import Registry
from queuety_async.jobs.interface import digest_of
from queuety_async.memory.headroom import Headroom
from queuety_async.memory.profile import Profile


class KnownHandlers:
    """A program may add handlers while its worker runs. Each is published before its jobs are claimed."""

    def __init__(self, registry: Registry, headroom: Headroom) -> None:
        self.names: list[str] = []
        """Sorted, so that a claim can find one by a binary search."""
        self.batch_sizes: list[int | None] | None = None
        self.batch_waits: list[float | None] | None = None
        """These two run beside `names`, if any handler takes batches."""
        self.digest = ""
        self._registry = registry
        self._headroom = headroom

    @property
    def has_new(self) -> bool:
        return len(self.names) != len(self._registry.handlers)

    def beside_names(self, by_name: dict[str, int]) -> list[int | None] | None:
        """The values as a list that runs beside `names`, or `None` if there are none."""
        return list(map(by_name.get, self.names)) if by_name else None

    async def publish(self) -> None:
        registry, session = self._registry, self._registry.db.session
        handlers = [registry.handlers[name] for name in sorted(registry.handlers)]
        await registry.publish(session)
        for handler in handlers:
            self._headroom.profiles.setdefault(handler.name, Profile(handler.name, handler.memory_bytes))
        self.names = [handler.name for handler in handlers]
        batches = [handler.declared.batch for handler in handlers]
        if any(batches):
            self.batch_sizes = [batch.size if batch else None for batch in batches]
            self.batch_waits = [batch.wait if batch else None for batch in batches]
        self.digest = digest_of({handler.name: handler.signature.interface for handler in handlers})
