"""Keep what a worker's app declares in force for as long as the worker lives."""

from queuety_async.values import codec
from queuety_async.worker.registration import Registration
from queuety_async.worker.running.services import Services

NOTE_VERSIONS = (
    "UPDATE queuety.worker_declarations SET handler_versions = $2::text::jsonb WHERE worker_id = $1"
)


class Declarer:
    def __init__(self, services: Services, registration: Registration) -> None:
        self._services = services
        self._registration = registration
        self._declarations = services.registry.declarations
        self._declared_as: int | None = None
        self._declared_count = 0

    @property
    def has_news(self) -> bool:
        """Whether the worker has a new id, or its app has declared more. It claims nothing meanwhile."""
        return (self._declared_as, self._declared_count) != (
            self._registration.worker_id,
            len(self._declarations),
        )

    async def declare(self) -> None:
        """It also puts in force what follows from the coming and going of other workers."""
        worker_id, count = self._registration.worker_id, len(self._declarations)
        assert worker_id is not None
        async with self._services.borrow() as connection:
            await self._declarations.decide_again(self._services.session, connection, worker_id)
            if self.has_news:
                handlers = self._services.registry.handlers
                versions = {name: handler.signature.interface.digest for name, handler in handlers.items()}
                await connection.fetch(NOTE_VERSIONS, worker_id, codec.dump(versions))
        self._declared_as, self._declared_count = worker_id, count
