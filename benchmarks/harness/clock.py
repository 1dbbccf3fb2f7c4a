"""A clock for a PostgreSQL server that can be stepped while it runs, through libfaketime."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class SteppedClock:
    def __init__(self, directory: Path) -> None:
        self.offset = 0.0
        """How far ahead of the real time it is, in seconds."""
        self._file = directory / "offset"
        self.step(0)
        library = subprocess.check_output(["faketime", "-f", "+0", "printenv", "LD_PRELOAD"], text=True)
        self.environment = {
            "LD_PRELOAD": library.strip(),
            "FAKETIME_TIMESTAMP_FILE": str(self._file),
            "FAKETIME_NO_CACHE": "1",  # All of the server's processes see a step at once.
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_DISABLE_SHM": "1",
            "NO_FAKE_STAT": "1",
        }
        """Start the server with these variables."""

    def step(self, seconds: float) -> None:
        self.offset += seconds
        written = self._file.with_suffix(".new")
        written.write_text(f"{self.offset:+f}\n")
        written.chmod(0o644)
        written.replace(self._file)


@contextmanager
def stepped_clock() -> Iterator[SteppedClock]:
    # The server may run as another user, who can't enter TMPDIR.
    with tempfile.TemporaryDirectory(prefix="queuety-clock-", dir="/tmp") as directory:
        Path(directory).chmod(0o755)
        yield SteppedClock(Path(directory))
