"""`queuety handler forget-versions` frees the work that waits for code which is gone."""

import json

from tests.support.waiting import reaches
from tests.worker.test_mixed_versions import ORDER, order_types, publish_checkout, waits_for_other_code


async def forgotten(queuety, *names):
    answer = await queuety("handler", "forget-versions", *names, "--yes", "--json")
    return [each["name"] for each in json.loads(answer.out)["forgotten"]]


async def test_after_a_rollback_a_run_goes_on_once_the_later_version_is_forgotten(queuety, app, open_app):
    await publish_checkout(app, order_types("struct"))
    newer = await open_app()
    checkout = await publish_checkout(newer, order_types("struct", "discount"))
    run = await checkout.dispatch({"order": ORDER})
    async with app.worker():
        [job] = await app.jobs.list(workflow_id=run.id)
        await waits_for_other_code(app.jobs.get(job.id))
        assert "queuety handler forget-versions review" in (await run.status()).error
        assert "--yes" in await queuety.refusal("handler", "forget-versions")
        assert await forgotten(queuety) == ["review"]
        assert (await run.result(20))["order"]["lines"] == [{"sku": "a"}]


async def test_it_keeps_what_live_workers_have_and_the_handlers_that_were_not_named(queuety, app, open_app):
    newer = await open_app()
    for name in ("greet", "wave"):
        app.job(lambda: "old", name=name, queue="old")
        newer.job(lambda title="": "new", name=name, queue="old")
    newer.job(lambda: None, name="only_new")
    await newer.worker().flush()
    greeting, wave = [await newer.jobs.dispatch(name, {"title": "Dr"}) for name in ("greet", "wave")]
    assert "No live worker" in await queuety.refusal("handler", "forget-versions", "greet", "--yes")
    assert "'gret'" in await queuety.refusal("handler", "forget-versions", "gret", "--yes")
    assert await forgotten(queuety) == []
    async with app.worker():
        async with newer.worker(queues=["other"]):
            await (await newer.jobs.dispatch("only_new", queue="other")).result(20)
            await waits_for_other_code(greeting)
            assert await forgotten(queuety) == []
        assert await forgotten(queuety, "greet") == ["greet"]
        assert "title" in (await reaches(greeting, "buried")).error
        await waits_for_other_code(wave)
