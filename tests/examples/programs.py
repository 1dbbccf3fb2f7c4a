import secrets
from contextlib import asynccontextmanager
from pathlib import Path

import asyncpg
from sqlalchemy import make_url

ROOT = Path(__file__).parents[2]


@asynccontextmanager
async def new_database(server_dsn):
    """The examples use the default schema, so as programs they need a database to themselves."""
    name = f"queuety_example_{secrets.token_hex(6)}"
    admin = await asyncpg.connect(server_dsn)
    await admin.execute(f"CREATE DATABASE {name}")
    try:
        yield make_url(server_dsn).set(drivername="postgresql", database=name).render_as_string(False)
    finally:
        await admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
        await admin.close()
