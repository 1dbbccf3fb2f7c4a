import re
from pathlib import Path

from prometheus_client import CollectorRegistry
from sqlalchemy import make_url, text
from sqlalchemy.ext.asyncio import create_async_engine

from queuety_async import testing
from queuety_async.integrations.prometheus import Metrics

PAGE = (Path(__file__).parents[2] / "docs/integrations.md").read_text()


async def test_the_sqlalchemy_example_ships_an_order(queuety_dsn):
    example = {}
    exec(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[0], example)

    async with testing.isolated(example["app"], queuety_dsn) as env:
        engine = create_async_engine(
            make_url(env.dsn).set(drivername="postgresql+asyncpg"),
            connect_args={"server_settings": {"search_path": env.schema}},
        )
        example["new_session"].configure(bind=engine)
        async with engine.begin() as connection:
            await connection.execute(text("CREATE TABLE orders (id int, status text)"))
        await example["place_order"](7)
        await env.app.worker().flush()
        async with engine.connect() as connection:
            assert (await connection.execute(text("TABLE orders"))).all() == [(7, "shipped")]
        await engine.dispose()


async def test_every_metric_is_listed(app):
    await Metrics(app, registry := CollectorRegistry()).refresh()

    names = [family.name.removeprefix("queuety_") for family in registry.collect()]
    assert len(names) > 10
    assert [name for name in names if f"`{name}`" not in PAGE] == []
