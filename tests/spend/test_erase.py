"""`app.erase` leaves nothing of an account, or of tagged work, in a dump of the database."""

import asyncio
from contextlib import contextmanager, suppress
from datetime import timedelta

import pytest

from queuety_async import (
    Allowance,
    Debounce,
    InvalidDefinition,
    InvalidTransition,
    NotFound,
    Queuety,
    Rate,
    current,
)
from queuety_async.localdb.binaries import find_binaries
from tests.support.waiting import eventually, reaches


@pytest.fixture
def queuety_app():
    return Queuety(group_rate_limits={"tenant:*": Rate(1000, per=timedelta(days=30))})


@pytest.fixture
def dump(env):
    async def dump():
        process = await asyncio.create_subprocess_exec(
            find_binaries() / "pg_dump", "--schema", env.schema, env.dsn, stdout=asyncio.subprocess.PIPE
        )
        output, _ = await process.communicate()
        assert process.returncode == 0
        return output.decode()

    return dump


class Tenants:
    """Does work of every kind. All that it stores for a tenant holds `secret-of-` and the tenant's name."""

    def __init__(self, app):
        self.app = app
        self.running = []

        async def store_everything(secret):
            context = current()
            charge = await context.charge(10, labels={"user": secret})
            await charge.settle(7)
            await context.emit(secret)
            await context.progress(secret)
            await context.put_artifact(secret, secret)
            await context.checkpoint(secret, lambda: secret)

        @app.job(max_attempts=1, concurrency_group="tenant:{tenant}")
        async def job(tenant: str, secret: str, ending: str) -> str:
            await store_everything(secret)
            if ending == "raise":
                raise ValueError(secret)
            if ending == "hang":
                await self.hang(tenant, secret)
            return secret

        @job.on_buried
        async def hook(status):
            await store_everything(status.payload["secret"])

        @app.step
        async def step(state, second=None):
            await store_everything(state["secret"])
            return {"copy": state["secret"]}

        @app.step
        async def hanging_step(state):
            await self.hang(state["tenant"], state["secret"])

        @app.durable
        async def function(tenant: str, secret: str) -> None:
            await job(tenant, secret, "return")
            await current().step("copy", lambda: secret)
            await asyncio.gather(current().wait_for_signal("go"), asyncio.sleep(3600))

        self.function = function
        self.job, self.step, self.hanging_step = job, step, hanging_step

    async def hang(self, tenant, secret):
        charge = await current().charge(10)
        self.running.append(tenant)
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await charge.settle(3, labels={"late": secret})
        await self.job.options(delay=3600).dispatch(tenant, secret, "return")
        raise ValueError(secret)

    async def work_that_is_purged(self, tenant):
        with self.acting_for(tenant) as secret:
            flow = self.app.workflow("old").then(self.step).idempotency_key(f"old-{secret}")
            await flow.dispatch({"secret": secret})

    async def work(self, tenant):
        app, step = self.app, self.step
        with self.acting_for(tenant) as secret:
            state = {"tenant": tenant, "secret": secret, "items": [secret]}
            for ending in ("return", "raise", "hang"):
                await self.job.dispatch(tenant, secret, ending)
            await self.job.options(delay=3600, unique=secret).dispatch(tenant, secret, "return")
            child = app.workflow("child").for_each("items", step)
            flow = app.workflow("flow").max_tree_spend(1000).then(step, compensate=step).run_workflow(child)
            await flow.dispatch(state)
            await flow.then(self.hanging_step).dispatch(state)
            waiting = await flow.wait_for_signal("go").idempotency_key(secret).dispatch(state)
            await waiting.signal("note", {"text": secret}, idempotency_key=secret)
            await app.machine("machine").state("open").action(step).on("close", "open").dispatch(state)
            await self.function.options(idempotency_key=f"function-{secret}").dispatch(tenant, secret)
        return waiting

    @contextmanager
    def acting_for(self, tenant):
        secret = f"secret-of-{tenant}"
        with self.app.acting_for(f"tenant:{tenant}", tags={"user": secret, "region": "eu"}):
            yield secret


@pytest.mark.parametrize("by", ["account", "tags"])
@pytest.mark.slow_after_first
async def test_a_dump_has_nothing_of_what_was_erased_and_all_of_the_rest(app, conn, dump, by):
    tenants = Tenants(app)
    for tenant in ("acme", "globex"):
        await app.accounts.set_allowance(f"tenant:{tenant}", Allowance(1000, per="month"))
        await app.accounts.credit(f"tenant:{tenant}", 5, idempotency_key=f"payment-of-{tenant}")
        await app.groups.set_budget(f"tenant:{tenant}", 9)
        await tenants.work_that_is_purged(tenant)
    await app.worker().flush()
    assert await app.workflows.purge() == 2

    async with app.worker(drain_timeout=0):
        waiting = [await tenants.work(tenant) for tenant in ("acme", "globex")]
        await eventually(lambda: len(tenants.running) == 4)
        busy = "SELECT count(*) = 4 FROM job_status WHERE status IN ('pending', 'processing')"
        for run in waiting:
            await reaches(run, "waiting_for_signal")
        await eventually(lambda: conn.fetchval(busy))
        before, spent = await dump(), (await app.accounts.balance("tenant:acme")).spent
        ledger = await conn.fetch("SELECT id, at FROM spend_ledger ORDER BY id")
        total = await conn.fetchval("SELECT sum(amount) FROM spend_ledger")

        whose = {"account": "tenant:acme"} if by == "account" else {"tags": {"user": "secret-of-acme"}}
        erased = await app.erase(**whose)

        after = await dump()
        assert "secret-of-acme" not in after
        assert after.count("secret-of-globex") == before.count("secret-of-globex")
        assert ("acme" in after) is (by == "tags")
        assert erased.runs == 8
        # The two handlers that were running settled from 10 to 3 as they stopped.
        assert await conn.fetch("SELECT id, at FROM spend_ledger ORDER BY id") == ledger
        assert await conn.fetchval("SELECT sum(amount) FROM spend_ledger") == total - 14
        assert (await app.accounts.balance("tenant:acme")).spent == (spent - 14 if by == "tags" else 0)
        with pytest.raises(NotFound):
            await waiting[0].result(timeout=20)
        await waiting[1].signal("go")
        await waiting[1].result(timeout=20)


async def test_keys_and_schedules_go_too_with_no_worker_and_a_shared_key_passes_on(app, env, dump):
    @app.job(max_attempts=1)
    async def job(ending: str) -> None:
        if ending == "raise":
            raise ValueError

    for tenant in ("acme", "globex"):
        with app.acting_for(f"tenant:{tenant}"):
            for ending in ("raise", "return"):
                await job.options(ordered_by=f"own-of-{tenant}").dispatch(ending)
            await job.options(debounce=Debounce(60, key=f"edits-of-{tenant}")).dispatch("return")
            await app.schedules.set(f"digest-of-{tenant}", job.bind("return"), every=3600)
            behind = await job.options(ordered_by="shared").dispatch(
                "raise" if tenant == "acme" else "return"
            )
    await app.worker().flush()
    await job.options(ordered_by="new-of-acme", account="tenant:acme").dispatch("return")
    before = await dump()

    await app.erase(account="tenant:acme")

    after = await dump()
    assert "acme" not in after
    assert after.count("globex") == before.count("globex")
    await app.worker().flush()
    assert (await behind.status()).status == "completed"


async def test_a_run_that_waits_for_an_erased_one_is_told_and_its_tree_gets_the_units_back(app):
    handles = []

    @app.step(cost_units=5, queue="unserved")
    async def never_runs(state): ...

    @app.step
    async def start(state):
        handles.append(await app.workflow("theirs").account("acme").then(never_runs).dispatch())
        return {"runs": [handles[0].id]}

    @app.step(cost_units=5)
    async def heavy(state): ...

    flow = app.workflow("ours").max_tree_cost_units(6).then(start).wait_for_workflows("runs", mode="settled")
    run = await flow.then(heavy).dispatch()
    await app.worker(queues=["default"]).flush()
    assert (await app.erase(account="acme")).runs == 1
    await app.worker().flush()
    assert (await run.status()).status == "completed"


async def test_a_step_for_the_account_in_anothers_run_is_erased_once_that_has_ended(app):
    @app.step(account="tenant:{item}")
    async def ask(state, item):
        await current().emit(item)

    flow = app.workflow("all").for_each("items", ask).wait_for_signal("go")
    run = await flow.dispatch({"items": ["acme", "globex"]})
    await app.worker().flush()
    with pytest.raises(InvalidTransition, match=f"run {run.id}"):
        await app.erase(account="tenant:acme")
    await run.signal("go")
    assert (await app.erase(account="tenant:acme")).jobs == 1
    assert {job.account for job in await app.jobs.list()} == {None, "tenant:globex"}
    assert [chunk.data async for chunk in run.stream()] == ["globex"]


async def test_a_handler_that_will_not_stop_is_named_and_a_second_call_finishes(app):
    is_running, may_stop = asyncio.Event(), asyncio.Event()

    @app.step
    async def stubborn(state):
        is_running.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await may_stop.wait()
        return {"late": True}

    await app.workflow("flow").account("acme").then(stubborn).dispatch()
    async with app.worker():
        await is_running.wait()
        with pytest.raises(TimeoutError, match="has not stopped"):
            await app.erase(account="acme", timeout=0.2)
        may_stop.set()
        await app.erase(account="acme")
    assert await app.jobs.list() == []


async def test_a_job_cannot_erase_itself(app):
    @app.job(max_attempts=1)
    async def forget(account: str):
        await app.erase(account=account)

    own = await forget.options(account="acme").dispatch("acme")
    await app.worker().flush()
    assert "cancel itself" in (await own.status()).error
    await forget.options(account="privacy").dispatch("acme")
    await app.worker().flush()
    assert [(job.account, job.status) for job in await app.jobs.list()] == [("privacy", "completed")]


@pytest.mark.parametrize(
    "whose",
    [{}, {"tags": {}}, {"account": "a", "tags": {"b": "c"}}, {"account": ""}, {"account": "tenant:*"}],
)
async def test_erasing_everything_by_mistake_is_refused(whose):
    with pytest.raises(InvalidDefinition):
        await Queuety().erase(**whose)
