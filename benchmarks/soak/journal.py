"""What the handlers say they did, in a file for each process. The queue has no part in it."""

import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

VARIABLE = "SOAK_DIRECTORY"


class Entry(NamedTuple):
    pid: int
    at: float
    kind: str
    fields: list[str]


@functools.cache
def _file() -> int:
    return os.open(path_of(Path(os.environ[VARIABLE]), os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def path_of(directory: Path, pid: int) -> Path:
    return directory / f"{pid}.journal"


def note(kind: str, *fields: object) -> None:
    """One unbuffered write, so that a kill loses no entry."""
    os.write(_file(), f"{time.time()} {kind} {' '.join(map(str, fields))}\n".encode())


def entries(directory: Path) -> Iterator[Entry]:
    for path in directory.glob("*.journal"):
        pid = int(path.stem)
        with path.open() as file:
            for line in file:
                if line.endswith("\n"):
                    at, kind, *fields = line.split()
                    yield Entry(pid, float(at), kind, fields)
