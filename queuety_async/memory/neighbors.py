"""Tell the other workers in this container how much of its free memory this one is about to take.

A job's memory shows in the system's readings only once the job has allocated it. Until then, every
worker would count it as free. So each keeps that amount in a small file, which the others read. The
database can't serve for this: workers of different apps share a container too, and it would be too slow.
"""

import logging
import os
import secrets
import struct
import tempfile
from contextlib import suppress
from functools import cache
from io import FileIO
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet

log = logging.getLogger("queuety")

RECORD = struct.Struct("qq")


class Demand(NamedTuple):
    """Bytes that a worker has not allocated yet, and may."""

    expected: int = 0
    """For jobs that are running."""
    reserved: int = 0
    """For whatever jobs a claim that is under way may bring."""


class Neighbors:
    """The workers of this user whose `SystemMemory` has the same identity.

    Each holds a lock on its file while it lives, so the file of a killed worker is known to be void.
    Nobody ever waits for a lock, since its holder might be frozen.
    """

    def __init__(self, identity: str) -> None:
        self._prefix = f"{identity}-"
        self._name = self._prefix + secrets.token_hex(8)
        self._published = Demand()
        self._file: FileIO | None = None
        try:
            self._directory = _own_directory()
            self._file = self._create_file()
        except OSError as error:
            log.warning("This worker can't share the container's free memory with others: %s", error)
        _open_in_this_process().add(self)

    def _create_file(self) -> FileIO:
        import fcntl  # Windows lacks it, and must be able to import this module.

        # It gets its real name only once it is locked, or another worker could remove it as void.
        unlocked = self._directory / f"new-{self._name}"
        file = FileIO(unlocked, "x")
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(RECORD.pack(*self._published))
        unlocked.rename(self._directory / self._name)
        return file

    def publish(self, demand: Demand) -> None:
        if demand != self._published and self._file is not None:
            os.pwrite(self._file.fileno(), RECORD.pack(*demand), 0)
            self._published = demand

    def demands(self) -> list[Demand]:
        """What each of the other live workers has published."""
        import fcntl

        found = []
        with suppress(OSError):
            for name in os.listdir(self._directory) if self._file is not None else ():
                if name.startswith(self._prefix) and name != self._name:
                    path = f"{self._directory}/{name}"
                    with suppress(FileNotFoundError), FileIO(path) as file:
                        try:
                            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                        except BlockingIOError:
                            found.append(Demand(*RECORD.unpack(file.read(RECORD.size))))
                        else:
                            os.unlink(path)
        return found

    def close(self) -> None:
        if self._file is not None:
            (self._directory / self._name).unlink(missing_ok=True)
        self._close_file()

    def _close_file(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None


def _own_directory() -> Path:
    # /dev/shm can be written even in a container whose root is read-only.
    parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir()
    directory = Path(parent, f"queuety-memory-{os.geteuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    if directory.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{directory} belongs to another user")
    return directory


@cache
def _open_in_this_process() -> WeakSet[Neighbors]:
    """A forked process closes their files, or its copies would keep the locks of a worker that has died."""
    instances: WeakSet[Neighbors] = WeakSet()

    def close_files() -> None:
        for neighbors in instances:
            neighbors._close_file()

    os.register_at_fork(after_in_child=close_files)
    return instances
