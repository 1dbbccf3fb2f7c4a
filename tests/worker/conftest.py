import pytest


@pytest.fixture
def echo(app):
    @app.job
    async def echo(text: str = "") -> str:
        return text

    return echo


@pytest.fixture
def fault(conn):
    """Makes the database refuse the writes to a table that match a condition, until the result is awaited."""

    async def fault(table, event, condition, code="raise_exception"):
        await conn.execute(f"""
            CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN RAISE {code} USING MESSAGE = 'out of order'; END $$;
            CREATE TRIGGER refuse BEFORE {event} ON {table} FOR EACH ROW WHEN ({condition})
            EXECUTE FUNCTION refuse()
        """)
        return lambda: conn.execute(f"DROP TRIGGER refuse ON {table}")

    return fault
