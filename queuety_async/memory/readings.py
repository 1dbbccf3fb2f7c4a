"""Read how much memory this process holds, and how much its container or host has left."""

import os
import re
import sys
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path, PurePosixPath

import psutil

UNLIMITED = 2**62  # cgroup v1 writes "no limit" as 2**63, rounded down to a page.


def process_memory() -> int:
    """This process's resident memory, in bytes."""
    return _process(os.getpid()).memory_info().rss


def highest_process_memory() -> int:
    """The most that has been resident so far, in bytes."""
    import resource  # Windows lacks it, and must be able to import this module.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@lru_cache(maxsize=1)
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


class SystemMemory:
    """The memory left to this process. Its cgroups are found once; their limits are read each time."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._meminfo = root / "proc/meminfo"
        self._has_no_proc = sys.platform != "linux" and root == Path("/")
        # A host can have both versions, but only one of them then has the memory controller.
        self._v1 = _own_cgroups(root, "cgroup", "memory")
        self._v2 = [] if self._v1 else _own_cgroups(root, "cgroup2", "")
        # The host's root cgroup, the only one with a release_agent, can't have a limit and is slow to read.
        self._v1 = [cgroup for cgroup in self._v1 if not os.path.exists(cgroup / "release_agent")]

    def available(self) -> int | None:
        """Bytes left under the tightest of the cgroups' limits and the host's memory; None if none is known.

        Page cache and reclaimable slab (such as cached directory entries) count as free, since the kernel
        drops them before it kills anything. It can't drop shared memory or tmpfs, so those count as used.
        """
        return min((*self._left_in_v1(), *self._left_in_v2(), *self._left_on_host()), default=None)

    def identity(self) -> str:
        """A name that is the same for all processes that draw on this memory.

        It stands for the outermost cgroup with a limit, or else for the host.
        """
        limit_files = [cgroup / "memory.limit_in_bytes" for cgroup in self._v1]
        limit_files += [cgroup / name for cgroup in self._v2 for name in ("memory.max", "memory.high")]
        limited = [file.parent for file in limit_files if _limit(file) < UNLIMITED]
        if not limited:
            return f"host{zlib.crc32(bytes(self._meminfo)):x}"
        # Containers see their own cgroups under one path, but with different inodes.
        return f"cgroup{limited[-1].stat().st_ino:x}"

    def _left_in_v1(self) -> Iterator[int]:
        for cgroup in self._v1:
            stat = _read(cgroup / "memory.stat")
            # This covers all ancestors, also those that a container can't see.
            limit = _field(stat, "hierarchical_memory_limit") or _limit(cgroup / "memory.limit_in_bytes")
            if limit >= UNLIMITED:
                return
            cache = _field(stat, "total_active_file") + _field(stat, "total_inactive_file")
            # v1 doesn't say how much of the kernel's memory is reclaimable. Nearly all of a large amount
            # is, but never more than on the whole host.
            kernel = int(_read(cgroup / "memory.kmem.usage_in_bytes") or 0)
            slab = kernel and min(kernel, self._on_host("SReclaimable") or 0)
            yield _left(limit, cgroup / "memory.usage_in_bytes", cache + slab)

    def _left_in_v2(self) -> Iterator[int]:
        for cgroup in self._v2:
            # Past memory.high nothing is killed, but everything is throttled to a crawl.
            limit = min(_limit(cgroup / "memory.max"), _limit(cgroup / "memory.high"))
            if limit < UNLIMITED:
                stat = _read(cgroup / "memory.stat")
                cache = sum(
                    _field(stat, name) for name in ("active_file", "inactive_file", "slab_reclaimable")
                )
                yield _left(limit, cgroup / "memory.current", cache)

    def _left_on_host(self) -> Iterator[int]:
        if self._has_no_proc:
            yield psutil.virtual_memory().available
        elif (available := self._on_host("MemAvailable")) is not None:
            yield available

    def _on_host(self, name: str) -> int | None:
        match = re.search(rf"^{name}: +(\d+) kB", _read(self._meminfo), re.MULTILINE)
        return int(match[1]) * 1024 if match else None


def _own_cgroups(root: Path, filesystem: str, controller: str) -> list[Path]:
    """The directories of this process's cgroup and of the ancestors that it can see, innermost first."""
    memberships = (line.split(":", 2) for line in _read(root / "proc/self/cgroup").splitlines())
    own = next(
        (PurePosixPath(path) for _, names, path in memberships if controller in names.split(",")), None
    )
    if own is None or ".." in own.parts:  # No mount shows a cgroup outside our namespace.
        return []
    views = []
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split(" ")
        if kind != filesystem or (controller and controller not in options.split(",")):
            continue
        # A container's mount may show only a subtree, while /proc/self/cgroup has the host's whole path.
        subtree, mount_point = (_unescaped(path) for path in mount.split(" ")[3:5])
        if own.is_relative_to(subtree):
            inner = own.relative_to(subtree)
            views.append([root / mount_point.lstrip("/") / path for path in (inner, *inner.parents)])
    # A mount that a later one covers is still listed, but its directories are gone.
    return max((view for view in views if os.path.isdir(view[0])), key=len, default=[])


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)


def _left(limit: int, usage_file: Path, cache: int) -> int:
    used = max(int(_read(usage_file) or 0) - cache, 0)
    return max(limit - used, 0)


def _limit(file: Path) -> int:
    text = _read(file)
    return int(text) if text.isdecimal() else UNLIMITED


def _field(stat: str, name: str) -> int:
    match = re.search(rf"\n{name} (\d+)", f"\n{stat}")
    return int(match[1]) if match else 0


def _read(file: Path) -> str:
    """The file's text, or nothing: a cgroup has no memory files until the controller is enabled for it."""
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except OSError:
        return ""
