"""The handlers that a worker claims jobs for."""

from queuety_async.jobs.handler import Registry
from queuety_async.memory.headroom import Headroom
from queuety_async.memory.profile import Profile
from queuety_async.values.digest import digest_of


class KnownHandlers:
    """A program may add handlers while its worker runs. Each is published before its jobs are claimed."""

    def __init__(self, registry: Registry, headroom: Headroom) -> None:
        self.names: list[str] = []
        """Sorted, so that a claim can find one by a binary search."""
        self.batch_sizes: dict[str, int] = {}
        self.batch_waits: dict[str, float] = {}
        self.digest = ""
        self._registry = registry
        self._headroom = headroom

    @property
    def has_new(self) -> bool:
        return len(self.names) != len(self._registry.handlers)

    async def publish(self) -> None:
        registry, session = self._registry, self._registry.db.session
        handlers = [registry.handlers[name] for name in sorted(registry.handlers)]
        await registry.publish(session)
        for handler in handlers:
            self._headroom.profiles.setdefault(handler.name, Profile(handler.name, handler.memory_bytes))
        self.names = [handler.name for handler in handlers]
        batches = {each.name: each.declared.batch for each in handlers if each.declared.batch is not None}
        self.batch_sizes = {name: batch.size for name, batch in batches.items()}
        self.batch_waits = {name: batch.wait for name, batch in batches.items()}
        self.digest = digest_of({handler.name: handler.signature.interface for handler in handlers})
