"""Find the passages in a folder that share the most words with a question."""

import heapq
import re
import textwrap
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

PASSAGE_LENGTH = 600


@dataclass
class Passage:
    source: str
    text: str


def read(folder: Path) -> list[Passage]:
    return [
        Passage(str(path.relative_to(folder)), text)
        for path in sorted(folder.rglob("*"))
        if path.suffix.lower() in (".md", ".txt") and path.is_file()
        for text in textwrap.wrap(path.read_text("utf-8", errors="replace"), PASSAGE_LENGTH)
    ]


def search(passages: list[Passage], question: str, count: int = 2) -> list[Passage]:
    """Rare words count for more. A passage that shares none is left out."""
    wanted = words(question)
    shared = [wanted & words(passage.text) for passage in passages]
    frequency = Counter(word for found in shared for word in found)
    scores = [sum(1 / frequency[word] for word in found) for found in shared]
    best = heapq.nlargest(count, range(len(passages)), key=scores.__getitem__)
    return [passages[index] for index in best if scores[index]]


def words(text: str) -> set[str]:
    return set(re.findall(r"\w{3,}", text.casefold()))
