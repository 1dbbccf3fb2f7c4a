"""Find a folder's files, and count what is in them."""

import os
import re
import stat
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec

# So that any folder takes seconds.
MOST_FILES = 1000
MOST_BYTES = 32 * 2**20
LARGEST_FILE = MOST_BYTES // 2

WORD = re.compile(r"[^\W\d_]+")
SHORTEST_TOPIC = 6


class Unreadable(Exception):
    """A file is not readable text."""


class FileListing(msgspec.Struct):
    sizes: dict[Path, int] = {}
    too_large: list[Path] = []
    is_cut_short: bool = False


class Counts(msgspec.Struct):
    lines: int
    words: int
    topics: list[str]
    """Its most frequent long words."""


def list_files(folder: Path) -> FileListing:
    """The files below `folder`, but for hidden ones and Python's caches. It follows no link to a folder."""
    listing, room = FileListing(), MOST_BYTES
    for path in _walk(folder):
        size = os.path.getsize(path) if os.path.isfile(path) else 0
        if len(listing.sizes) + len(listing.too_large) == MOST_FILES or room < size <= LARGEST_FILE:
            listing.is_cut_short = True
            break
        if size > LARGEST_FILE:
            listing.too_large.append(path.relative_to(folder))
        else:
            listing.sizes[path.relative_to(folder)] = size
            room -= size
    return listing


def _walk(folder: Path) -> Iterator[Path]:
    try:
        paths = sorted(folder.iterdir())
    except OSError:
        yield folder  # reading it will say what is wrong
        return
    for path in paths:
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if not os.path.isdir(path):
            yield path
        elif not path.is_symlink():
            yield from _walk(path)


def count(path: Path) -> Counts:
    lines, words = 0, Counter[str]()
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode) and not stat.S_ISDIR(mode):  # opening a pipe would wait for ever
            raise Unreadable("not a regular file")
        with path.open(encoding="utf-8-sig") as file:
            while batch := file.readlines(2**16):
                if "\0" in (text := "".join(batch)):
                    raise Unreadable("not text")
                lines += len(batch)
                words.update(WORD.findall(text.lower()))
    except UnicodeDecodeError:
        raise Unreadable("not UTF-8") from None
    except OSError as error:
        is_dangling = isinstance(error, FileNotFoundError) and path.is_symlink()
        raise Unreadable("a dangling link" if is_dangling else str(error.strerror).lower()) from None
    topics = Counter({word: times for word, times in words.items() if SHORTEST_TOPIC <= len(word) <= 30})
    return Counts(lines, words.total(), [word for word, _ in topics.most_common(3)])
