"""Find the passages in a folder that share the most words with a query. Rare words count for more."""

import re
import textwrap
from collections import Counter
from pathlib import Path


def search(folder: Path, query: str, count: int = 2) -> list[str]:
    shared = {
        f"{path.relative_to(folder)}: {text}": words(query) & words(text)
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in (".md", ".txt") and path.is_file()
        for text in textwrap.wrap(path.read_text("utf-8", errors="replace"), 600)
    }
    frequency = Counter(word for found in shared.values() for word in found)
    scores = {
        passage: sum(1 / frequency[word] for word in found) for passage, found in shared.items() if found
    }
    return sorted(scores, key=scores.__getitem__, reverse=True)[:count]


def words(text: str) -> set[str]:
    return set(re.findall(r"\w{3,}", text.casefold()))
