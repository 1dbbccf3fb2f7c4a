"""Read our SQL files, and give the names in any statement of ours their installed form.

All our SQL is written for a schema called `queuety`, with plain names. What `sql/internal` creates is
installed with a checksum of the SQL after its name, as in `exchange_1a2b3c4d`. So a change to any function
makes a whole new set, which stands beside the old one while two releases run together.
"""

import hashlib
import re
from dataclasses import dataclass
from functools import cache, lru_cache
from graphlib import TopologicalSorter
from pathlib import Path

PACKAGE = Path(__file__).parent.parent
# A wheel has the SQL inside the package; a checkout has it beside.
SQL = PACKAGE / "sql" if (PACKAGE / "sql").is_dir() else PACKAGE.parent / "sql"

CREATE = re.compile(r"^CREATE (?:OR REPLACE )?(FUNCTION|VIEW|TYPE) queuety\.(\w+)", re.MULTILINE)
# A migration that older code can't work with says so in a line `-- oldest code: N`.
OLDEST_CODE = re.compile(r"^-- oldest code: (\d+)$", re.MULTILINE)
# A name that opens a string is a lock's key or a channel. Every release must spell those alike.
QUALIFIED_NAME = re.compile(r"('?)\bqueuety\.(\w*)")


@dataclass(frozen=True)
class CreateStatement:
    """The statement that creates one function, view or type, with what follows it up to the next."""

    kind: str
    name: str
    text: str

    def mentions(self) -> set[str]:
        """The names that must exist before it. PostgreSQL doesn't read a function's body until it runs."""
        declaration = self.text.partition("$$")[0] if self.kind == "FUNCTION" else self.text
        declaration = re.sub(r"--.*", "", declaration)
        return {name for _, name in QUALIFIED_NAME.findall(declaration)} - {self.name}


@dataclass(frozen=True)
class Source:
    migrations: dict[int, str]
    """By the number in each file's name."""
    internal: list[CreateStatement]
    public: list[CreateStatement]
    checksum: str
    internal_names: frozenset[str]

    @property
    def version(self) -> int:
        return max(self.migrations)

    @property
    def oldest_code(self) -> int:
        """The lowest schema version whose code can work with these migrations."""
        return max(int(number) for text in self.migrations.values() for number in OLDEST_CODE.findall(text))

    @property
    def release(self) -> list[int]:
        """Tells which of two function sets for the same tables is the newer."""
        from importlib import metadata  # slow to import, and needed only to install a set

        return [int(number) for number in re.findall(r"\d+", metadata.version("queuety-async"))[:3]]

    def render(self, sql: str, schema: str) -> str:
        def installed_name(found: re.Match[str]) -> str:
            quote, name = found.groups()
            suffix = f"_{self.checksum}" if name in self.internal_names and not quote else ""
            return f'{quote}"{schema}".{name}{suffix}'

        return QUALIFIED_NAME.sub(installed_name, sql)

    def render_migration(self, sql: str, schema: str) -> str:
        """A migration belongs to no function set, even where a later function has taken one of its names."""
        return QUALIFIED_NAME.sub(rf'\1"{schema}".\2', sql)

    def internal_script(self) -> str:
        # A function's body may qualify a parameter with the function's own name, which has the suffix too.
        return "\n".join(
            re.sub(rf"(?<![.\w]){each.name}\.(?=\w)", f"{each.name}_{self.checksum}.", each.text)
            for each in self.internal
        )


@cache
def read_source(folder: Path = SQL) -> Source:
    internal, public = _creations(folder / "internal"), _creations(folder / "public")
    paths = sorted((folder / "migrations").glob("*.sql"))
    migrations = {int(path.name[:4]): path.read_text() for path in paths}
    assert len(migrations) == len(paths), "two migrations have the same number"
    # A view or type is made from the tables as they are then, so a new migration makes a new set too.
    content = [str(max(migrations)), *(each.text for each in (*internal, *public))]
    checksum = hashlib.sha256("".join(content).encode()).hexdigest()[:8]
    return Source(migrations, internal, public, checksum, frozenset(each.name for each in internal))


@lru_cache(maxsize=1024)
def in_schema(sql: str, schema: str) -> str:
    """A statement of ours as the database must get it."""
    return read_source().render(sql, schema)


def _creations(folder: Path) -> list[CreateStatement]:
    """All that the files under `folder` create, each after what it mentions."""
    by_name: dict[str, list[CreateStatement]] = {}
    for path in sorted(folder.rglob("*.sql")):
        text = path.read_text()
        starts = list(CREATE.finditer(text))
        for start, end in zip(starts, [*(each.start() for each in starts[1:]), len(text)], strict=True):
            by_name.setdefault(start[2], []).append(
                CreateStatement(start[1], start[2], text[start.start() : end])
            )
    needs = {
        name: sorted(by_name.keys() & {other for each in overloads for other in each.mentions()})
        for name, overloads in by_name.items()
    }
    return [each for name in TopologicalSorter(needs).static_order() for each in by_name[name]]
