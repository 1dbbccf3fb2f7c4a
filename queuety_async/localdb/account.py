"""The account that a local server runs as, and the directory that only it can enter."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from queuety_async.errors import DatabaseUnavailable

if TYPE_CHECKING:
    from pwd import struct_passwd


class ProcessOptions(TypedDict, total=False):
    user: int
    group: int
    extra_groups: list[int]
    start_new_session: bool


def server_account() -> "struct_passwd | None":
    """The unprivileged account that stands in for root, whom PostgreSQL refuses; None for other users."""
    import pwd  # Windows lacks it, and must be able to import this module.

    if os.geteuid() != 0:
        return None
    for name in ("postgres", "nobody"):
        with suppress(KeyError):
            return pwd.getpwnam(name)
    raise DatabaseUnavailable(
        "PostgreSQL won't run as root, and there is no user postgres or nobody. Run this as an ordinary user."
    )


def server_process() -> ProcessOptions:
    """Options for `Popen`: run as the server's account, out of reach of the terminal's Ctrl-C."""
    if account := server_account():
        return {
            "start_new_session": True,
            "user": account.pw_uid,
            "group": account.pw_gid,
            "extra_groups": [],
        }
    return {"start_new_session": True}


def hand_over(path: Path) -> None:
    """Give a file or directory to the server's account."""
    if account := server_account():
        os.chown(path, account.pw_uid, account.pw_gid, follow_symlinks=False)


def refuse_foreign(directory: Path) -> None:
    """Refuse a directory that another user may have made so that we would trust their socket or files."""
    found = directory.lstat()
    account = server_account()
    owners = (os.geteuid(), account.pw_uid) if account else (os.geteuid(),)
    if not stat.S_ISDIR(found.st_mode):
        raise DatabaseUnavailable(f"{directory} is a link or a file. Remove it, or choose another directory.")
    if found.st_uid not in owners:
        raise DatabaseUnavailable(f"{directory} belongs to another user. Choose another directory.")
