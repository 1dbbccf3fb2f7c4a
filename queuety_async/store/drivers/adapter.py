"""What our statements need of a user's connection."""

from abc import ABC, abstractmethod
from typing import Any


class Adapter(ABC):
    """The methods of an asyncpg connection that we call, with asyncpg's rows and errors."""

    @abstractmethod
    async def fetch(self, sql: str, *args: Any, timeout: float | None = None) -> list[Any]: ...

    @abstractmethod
    async def execute(self, sql: str) -> object: ...

    @abstractmethod
    def is_in_transaction(self) -> bool: ...

    @abstractmethod
    def is_closed(self) -> bool: ...

    @abstractmethod
    def terminate(self) -> None: ...
