from datetime import UTC, datetime, timedelta

import pytest

from queuety_async import BudgetExceeded, InvalidDefinition, InvalidPayload, Queuety, current

HINTS = {"concurrency_group": "openai", "concurrency_limit": 3, "cost_units": 5}


def nothing(value=None): ...


def hints(status):
    return {name: getattr(status, name) for name in HINTS}


async def test_a_bare_job_has_the_defaults(note):
    status = await (await note.dispatch()).status()
    assert (status.name, status.queue, status.priority, status.max_attempts) == (
        "note",
        "default",
        "normal",
        3,
    )
    assert (status.concurrency_group, status.cost_units, status.rate_units) == (None, 1, 1)


async def test_each_option_of_a_dispatch_wins_on_its_own(app):
    job = app.job(nothing, queue="providers", priority="low", **HINTS)
    status = await (
        await job.options(cost_units=9, priority=" HIGH\n").options(cost_units=8).dispatch()
    ).status()
    assert hints(status) == HINTS | {"cost_units": 8}
    assert (status.queue, status.priority, status.rate_units) == ("providers", "high", 8)
    assert hints(await (await job.dispatch()).status()) == HINTS


@pytest.mark.parametrize(
    "option",
    [
        {"queue": ""},
        {"queue": "a\0b"},
        {"priority": "asap"},
        {"priority": 1},
        {"max_attempts": 0},
        {"max_attempts": 2**31},
        {"backoff": "sometimes"},
        {"backoff": []},
        {"backoff": [1, -1]},
        {"timeout": 0},
        {"timeout": float("nan")},
        {"concurrency_limit": 2},
        {"cost_units": 0},
        {"cost_units": 1.5},
        {"cost_units": True},
        {"cost_units": 2**63},
        {"cost_units": "5"},
        {"rate_units": -1},
        {"retries": 3},
    ],
    ids=str,
)
def test_a_wrong_option_is_refused_naming_it_and_its_handler(option):
    app, [name] = Queuety(), option
    with pytest.raises(InvalidDefinition, match=rf"(?=.*{name})(?=.*'sendMail')"):
        app.job(nothing, name="sendMail", **option)
    with pytest.raises(InvalidDefinition, match=rf"(?=.*{name})(?=.*'sendMail')"):
        app.job(nothing, name="sendMail").options(**option)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"delay": -1}, "delay"),
        ({"delay": 1, "run_at": datetime.now(UTC)}, "not both"),
        ({"run_at": datetime(2030, 1, 1)}, "time zone"),
        ({"run_at": datetime.fromisoformat("0001-01-01T00:00+02:00")}, "outside the years"),
        ({"dealy": 1}, "no option 'dealy'. It takes .*delay, run_at"),
        ({"unique": ""}, "unique"),
        ({"unique": 7}, "unique"),
        ({"after": "7"}, "id of a job"),
        ({"memory_mb": 5}, "no option 'memory_mb'"),
    ],
)
def test_a_wrong_option_of_a_dispatch_is_refused(options, why):
    with pytest.raises(InvalidDefinition, match=why):
        Queuety().job(nothing).options(**options)


@pytest.mark.parametrize("option", [{"delay": 1}, {"unique": True}, {"memory_mb": 0}, {"rate_limit": 5}])
def test_the_decorator_refuses_what_is_not_its_own(option):
    with pytest.raises(InvalidDefinition, match=next(iter(option)).removesuffix("_limit")):
        Queuety().job(nothing, **option)


async def test_templates_are_filled_from_arguments_and_their_defaults(app):
    @app.job(concurrency_group="{{t}}:{tenant}:{region}", cost_units="{doc.pages}", rate_units="{doc.tokens}")
    async def read(tenant: int, doc: dict, region: str = "eu"): ...

    status = await (await read.dispatch(7, {"pages": 4, "tokens": 0})).status()
    assert (status.concurrency_group, status.cost_units, status.rate_units) == ("{t}:7:eu", 4, 0)


async def test_a_value_in_a_template_stays_text(app):
    job = await app.job(nothing, concurrency_group="t:{value}").dispatch("{value}'; --")
    assert (await job.status()).concurrency_group == "t:{value}'; --"


@pytest.mark.parametrize(
    "template", ["{", "{}", "{value!r}", "{value:>3}", "{value[0]}", "{value.}", "{other}"]
)
def test_a_malformed_template_is_refused_when_declared(template):
    with pytest.raises(InvalidDefinition, match="template"):
        Queuety().job(nothing, concurrency_group=template)


@pytest.mark.parametrize(
    ("option", "value", "why"),
    [
        ({"concurrency_group": "t:{value}"}, None, "None"),
        ({"concurrency_group": "t:{value}"}, "x" * 254, "255"),
        ({"concurrency_group": "t:{value}"}, "a\0", "character"),
        ({"concurrency_group": "{value.__class__}"}, "a", "no 'value.__class__'"),
        ({"cost_units": "{value}"}, 0, "at least 1"),
        ({"cost_units": "{value}"}, "3", "whole number"),
        ({"rate_units": "{value}"}, 2**63, "64-bit"),
    ],
)
def test_a_value_that_cannot_fill_its_template_is_refused(option, value, why):
    with pytest.raises(InvalidPayload, match=why):
        Queuety().job(nothing, **option).bind(value)


async def test_work_that_could_never_fit_its_budget_is_refused_at_dispatch(app, note):
    await app.queues.set_budget("default", 4)
    await note.options(cost_units=4).dispatch()
    with pytest.raises(BudgetExceeded) as refusal:
        await note.options(cost_units=5).dispatch()
    assert (refusal.value.limit, refusal.value.needed, len(await app.jobs.list())) == (4, 5, 1)


@pytest.mark.parametrize(
    "declared", [HINTS, HINTS | {"concurrency_group": "{group}", "cost_units": "{cost}"}]
)
async def test_every_way_to_make_a_job_keeps_the_group_limit_and_cost(app, env, conn, open_app, declared):
    seen = {}

    async def look(way):
        seen[way] = hints(await app.jobs.get(current().job_id).status())

    @app.job(**declared, max_attempts=2, backoff=[0])
    async def work(way, group="openai", cost=5):
        if way == "second attempt" and current().attempt == 1:
            raise RuntimeError
        await look(way)

    @app.step(**declared)
    async def step(state, second=None):
        await look("step" if second is None else "branch" if second == 1 else "action")

    app.schedule("tick", work.bind("schedule"), every=timedelta(hours=1))
    await app.worker().flush()
    state = {"group": "openai", "cost": 5, "items": [1]}
    await work.dispatch("single")
    await work.dispatch("second attempt")
    await work.options(delay=5).dispatch("delayed")
    await work.options(unique=True).dispatch("unique")
    await work.options(connection=conn).dispatch("connection")
    await app.jobs.dispatch_many([work.bind("many"), work.bind("many more")])
    await app.jobs.dispatch("work", {"way": "name"})
    await (await open_app()).jobs.dispatch("work", {"way": "name, elsewhere"})
    await conn.execute("""SELECT dispatch('work', '{"way": "sql"}')""")
    retried = await work.dispatch("retry")
    await retried.cancel()
    await retried.retry()
    await work.options(after=retried).dispatch("after")
    await app.workflow("flow").then(step).for_each("items", step).dispatch(state)
    await app.machine("machine").state("a").action(step).dispatch(state)
    await env.advance(timedelta(hours=1))
    await app.worker().flush()
    assert len(seen) == 16
    assert seen == dict.fromkeys(seen, HINTS)
