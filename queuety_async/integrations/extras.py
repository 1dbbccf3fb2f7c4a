"""Name the extra that a missing library comes with."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Wrap the imports of a library that only the extra `name` installs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed. Install Queuety with its extra: queuety-async[{name}]",
            name=error.name,
        ) from None
