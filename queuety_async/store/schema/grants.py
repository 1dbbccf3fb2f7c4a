"""Give what an upgrade creates the grants that its predecessors had, so that narrow roles keep working."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from queuety_async.store.connections import SchemaConnection

PUBLIC = "PUBLIC"
# These have their owner's rights only to do bookkeeping that every caller needs, and they reveal nothing.
BOOKKEEPING = {"note_use", "skip_lost_ids"}

FIND_OWNER = """
SELECT relowner::regrole::text FROM pg_class JOIN pg_namespace AS n ON relnamespace = n.oid
WHERE nspname = $1 AND relname = 'schema_version'
"""
READ_OBJECTS = """
SELECT json_build_object(
    'id', id::bigint, 'kind', kind, 'name', regexp_replace(name, '_[0-9a-f]{8}$', ''), 'reference', reference,
    'runs_as_owner', runs_as_owner,
    'grants', ARRAY(
        SELECT json_build_object('privilege', privilege_type,
            'role', CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
        FROM aclexplode(acl) WHERE grantee <> owner))::text
FROM (
    SELECT oid, relnamespace, relowner, CASE relkind WHEN 'S' THEN 'SEQUENCE' ELSE 'TABLE' END, relname,
        oid::regclass::text, false, relacl
    FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'S')
    UNION ALL
    SELECT oid, pronamespace, proowner, 'FUNCTION', proname, oid::regprocedure::text, prosecdef,
        coalesce(proacl, acldefault('f', proowner))
    FROM pg_proc WHERE prokind = 'f'
) AS objects (id, namespace, owner, kind, name, reference, runs_as_owner, acl)
WHERE namespace = (SELECT oid FROM pg_namespace WHERE nspname = $1)
ORDER BY id
"""


class Grant(msgspec.Struct, frozen=True, order=True):
    role: str
    """Quoted by the server, where it needs to be."""
    privilege: str


class SchemaObject(msgspec.Struct, frozen=True):
    id: int
    kind: Literal["TABLE", "SEQUENCE", "FUNCTION"]
    """As GRANT spells it. A view counts as a table."""
    name: str
    """Without a function set's checksum."""
    reference: str
    """How a statement names it."""
    runs_as_owner: bool
    grants: frozenset[Grant]


async def act_as_owner(connection: SchemaConnection) -> None:
    """Whoever runs an upgrade, what it creates belongs to the role that owns the rest."""
    [(owner,)] = await connection.fetch(FIND_OWNER, connection.address.schema)
    await connection.connection.execute(f"SET LOCAL ROLE {owner}")


async def read_objects(connection: SchemaConnection) -> list[SchemaObject]:
    rows = await connection.fetch(READ_OBJECTS, connection.address.schema)
    return [msgspec.json.decode(text, type=SchemaObject) for (text,) in rows]


async def extend_to_new_objects(connection: SchemaConnection, before: list[SchemaObject]) -> None:
    old_ids = {each.id for each in before}
    new = [each for each in await read_objects(connection) if each.id not in old_ids]
    if statements := [statement for each in new for statement in _statements(each, _inherited(each, before))]:
        await connection.connection.execute(";\n".join(statements))


def _inherited(new: SchemaObject, before: list[SchemaObject]) -> frozenset[Grant]:
    # Where several function sets have a name, the one that was installed last wins.
    by_name = {each.name: each for each in before if each.kind == new.kind}
    namesake = by_name.get(new.name)
    if new.kind == "FUNCTION":
        return _inherited_by_function(new, namesake, list(by_name.values()))
    if namesake is not None:
        return namesake.grants
    if new.kind == "SEQUENCE":
        return by_name["job_ids"].grants
    # Whatever a role may do to both jobs and runs, it may do to the tables that come to support them.
    return by_name["jobs"].grants & by_name["runs"].grants


def _inherited_by_function(
    new: SchemaObject, namesake: SchemaObject | None, functions: list[SchemaObject]
) -> frozenset[Grant]:
    """Functions come to call others from one release to the next, so a role needs more than it had by name.

    That gives nothing away, since most functions have only their caller's rights. One that has its owner's
    rights is granted only as it was before, or as others of that sort were.
    """
    if new.runs_as_owner and new.name not in BOOKKEEPING:
        if namesake is not None:
            return namesake.grants
        functions = [each for each in functions if each.runs_as_owner and each.name not in BOOKKEEPING]
    grants = frozenset(grant for each in functions for grant in each.grants)
    by_name = frozenset(grant for grant in grants if grant.role != PUBLIC)
    return grants if namesake is None else by_name | namesake.grants


def _statements(new: SchemaObject, inherited: frozenset[Grant]) -> Iterator[str]:
    # Of the grants that a new object is born with, only PostgreSQL's own default is taken back. The others
    # come from the administrator's ALTER DEFAULT PRIVILEGES.
    if Grant(PUBLIC, "EXECUTE") in new.grants - inherited:
        yield f"REVOKE EXECUTE ON FUNCTION {new.reference} FROM PUBLIC"
    for grant in sorted(inherited - new.grants):
        yield f"GRANT {grant.privilege} ON {new.kind} {new.reference} TO {grant.role}"
