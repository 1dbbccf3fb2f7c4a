"""Refuse clearly, on Windows, what works only on Unix."""

from importlib.util import find_spec

from queuety_async.errors import InvalidDefinition


def require_unix(what: str) -> None:
    if find_spec("fcntl") is None or find_spec("resource") is None:
        raise InvalidDefinition(f"{what} needs Linux or macOS. On Windows, run it in WSL or a container.")
