"""Find the machine's PostgreSQL server programs."""

import glob
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

from queuety_async.errors import DatabaseUnavailable

OLDEST_VERSION = 14
SERVER_PROGRAMS = ("postgres", "initdb", "pg_ctl")
# Debian, Red Hat and Homebrew all keep the server's programs off PATH.
PACKAGED_PLACES = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/home/linuxbrew/.linuxbrew/opt/postgresql*/bin",
)


def find_binaries(version: int | None = None) -> Path:
    """The directory of the newest server, or of the given major version. `QUEUETY_PG_BIN` overrides."""
    override = os.environ.get("QUEUETY_PG_BIN", "").strip()
    if override:
        places = [override]
    else:
        places = [*os.get_exec_path(), *(place for each in PACKAGED_PLACES for place in glob.glob(each))]
    directories = [Path(place, "initdb").expanduser().resolve().parent for place in places]
    found = {directory: _major_version(directory) for directory in directories if _has_server(directory)}
    usable = [each for each, major in found.items() if major >= OLDEST_VERSION and version in (None, major)]
    if usable:
        return max(usable, key=found.__getitem__)

    wanted = f"PostgreSQL {version}, which made this data" if version else f"PostgreSQL {OLDEST_VERSION}+"
    if override:
        raise DatabaseUnavailable(
            f"QUEUETY_PG_BIN is {override!r}, which has no server of {wanted}. "
            "Set it to the directory of postgres, initdb and pg_ctl, or unset it."
        )
    raise DatabaseUnavailable(
        f"Found no server of {wanted}. Install it (`{_install_command(version)}`), "
        "or set QUEUETY_PG_BIN to the directory of its initdb."
    )


def _has_server(directory: Path) -> bool:
    return all(os.access(directory / program, os.X_OK) for program in SERVER_PROGRAMS)


@cache
def _major_version(directory: Path) -> int:
    reply = subprocess.run([directory / "postgres", "--version"], capture_output=True, text=True, check=False)
    match = re.search(r"\(PostgreSQL\) (\d+)", reply.stdout)
    return int(match[1]) if match else 0


def _install_command(version: int | None) -> str:
    if sys.platform == "darwin":
        return f"brew install postgresql@{version or 17}"
    return f"sudo apt-get install postgresql{f'-{version}' if version else ''}"
