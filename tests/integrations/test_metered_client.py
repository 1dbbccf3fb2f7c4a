"""`metered_client`, through both real SDKs, against a provider that keeps its own bill."""

import asyncio
import gc
import json
import math
import random
import socket
from contextlib import suppress

import anthropic
import httpx2
import openai
import pytest
from genai_prices import Usage, calc_price

from queuety_async import Allowance, BudgetExceeded, InvalidDefinition, Queuety, Rate
from queuety_async.integrations.llm import Price, metered_client
from queuety_async.integrations.llm import streams as streams_module
from tests.support import model_provider as fake
from tests.support.waiting import eventually

ACCOUNT = "tenant:acme"
HELLO = [{"role": "user", "content": "Say hello in Polish."}]
CALLS = [(api, streams) for api in ("chat", "responses", "messages") for streams in (False, True)]
CALLS.append(("embeddings", False))
SDK_ERRORS = (openai.APIError, anthropic.APIError, httpx2.TransportError)


@pytest.fixture
async def provider():
    async with fake.model_provider() as provider:
        yield provider


class Sdks:
    def __init__(self, http, url, retries):
        self.http = http
        options = {"api_key": "none", "http_client": http, "max_retries": retries, "timeout": 30}
        self.openai = openai.AsyncOpenAI(base_url=f"{url}/v1", **options)
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, **options)

    def start(self, api, **options):
        options.setdefault("model", "my-model")
        if api == "chat":
            return self.openai.chat.completions.create(**{"messages": HELLO} | options)
        if api == "messages":
            return self.anthropic.messages.create(**{"messages": HELLO, "max_tokens": 100} | options)
        create = self.openai.responses.create if api == "responses" else self.openai.embeddings.create
        return create(**{"input": "Say hello in Polish."} | options)

    async def ask(self, api, streams=False, *, leaves_after=None, **options):
        """The reply's text."""
        if not streams:
            reply = await self.start(api, **options)
            return "Cześć" if api == "embeddings" or "Cześć" in repr(reply) else None
        words = []
        async with await self.start(api, stream=True, **options) as stream:
            async for event in stream:
                if api == "chat":
                    words.append(event.choices[0].delta.content)
                elif api == "responses":
                    words.append(getattr(event, "delta", ""))
                else:
                    words.append(event.delta.text if event.type == "content_block_delta" else "")
                if len(words) == leaves_after:
                    break
        return "".join(words)


@pytest.fixture
async def sdks(app, provider):
    clients = []

    def make(retries=0, url=provider.url, **options):
        defaults = {
            "uses": {"provider": 1, "{account}": 1},
            "tokens": "provider:tokens",
            "prices": fake.PRICES,
        }
        clients.append(metered_client(app, **defaults | {"max_output_tokens": 100} | options))
        return Sdks(clients[-1], url, retries)

    yield make
    for client in clients:
        await client.aclose()


@pytest.fixture
def ledger(app, conn):
    async def read():
        await app.accounts.balance(ACCOUNT)  # A later call of the process sees the permits that it has left.
        rows = await conn.fetch(
            "SELECT amount, is_settled, account, labels, job_id FROM spend_ledger ORDER BY id"
        )
        return [dict(row, labels=json.loads(row["labels"])) for row in rows]

    return read


async def test_each_call_is_settled_to_its_bill_and_labelled(app, provider, sdks, ledger):
    client = sdks()
    with app.acting_for(ACCOUNT):
        assert [await client.ask(*call) for call in CALLS] == ["Cześć"] * len(CALLS)

    assert await ledger() == [
        {
            "amount": use.cost,
            "is_settled": True,
            "account": ACCOUNT,
            "labels": {"model": "my-model", "input_tokens": str(use.input), "output_tokens": str(use.output)},
            "job_id": None,
        }
        for use in provider.uses
    ]


@pytest.mark.parametrize(
    "fault", ["400", "429", "408", "500", "breaks", "no usage", "partial usage", "rambles"]
)
async def test_a_refusal_costs_nothing_and_an_unknown_cost_stays_at_its_worst(provider, sdks, ledger, fault):
    client = sdks()
    for call in CALLS:
        provider.faults = [fault]
        with suppress(*SDK_ERRORS):
            await client.ask(*call)

    rows = await ledger()
    assert [row["is_settled"] for row in rows] == [fault not in fake.LEAVE_THE_COST_UNKNOWN] * len(CALLS)
    costs = [use.cost for use in provider.uses] or [0] * len(CALLS)
    for row, cost in zip(rows, costs, strict=True):
        assert row["amount"] == cost if row["is_settled"] else row["amount"] >= cost


@pytest.mark.parametrize("count", [60, pytest.param(600, marks=pytest.mark.slow)])
async def test_with_retries_and_every_fault_the_ledger_covers_the_bill_within_the_allowance(
    app, provider, sdks, ledger, count
):
    chance, limit = random.Random(15), count * 60
    faults = [None] * 6 + ["429", "408", "500", "breaks", "no usage", "partial usage", "rambles"]
    provider.faults = chance.choices(faults, k=count * 3)
    await app.accounts.set_allowance(ACCOUNT, Allowance(limit, per=None))
    await app.groups.set_budget("provider", 8)
    client = sdks(retries=2)

    with app.acting_for(ACCOUNT):
        outcomes = await asyncio.gather(
            *(
                client.ask(*chance.choice(CALLS), leaves_after=chance.choice([1, None, None]))
                for _ in range(count)
            ),
            return_exceptions=True,
        )

    errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
    assert [error for error in errors if not isinstance(error, (BudgetExceeded, *SDK_ERRORS))] == []
    assert any(isinstance(error, BudgetExceeded) for error in errors)
    assert "Cześć" in outcomes
    rows = await ledger()
    unexplained = [use.cost for use in provider.uses]
    for row in rows:
        if row["is_settled"] and row["amount"]:
            unexplained.remove(row["amount"])
    unsettled = sorted(row["amount"] for row in rows if not row["is_settled"])
    assert all(amount >= cost for amount, cost in zip(unsettled, sorted(unexplained), strict=True))
    assert provider.billed <= sum(row["amount"] for row in rows) <= limit


@pytest.mark.parametrize(("api", "streams"), CALLS)
async def test_budget_exceeded_reaches_the_caller_once_and_nothing_is_sent(app, provider, sdks, api, streams):
    await app.accounts.set_allowance(ACCOUNT, Allowance(1, per=None))
    client, tries = sdks(retries=2), []
    send = client.http.send
    client.http.send = lambda *args, **options: (tries.append(None), send(*args, **options))[1]

    with app.acting_for(ACCOUNT), pytest.raises(BudgetExceeded) as refusal:
        await client.ask(api, streams)

    assert (refusal.value.budget, len(tries), provider.bodies) == ("allowance", 1, [])


async def test_in_a_step_the_spend_is_the_runs_and_its_limit_holds(app, provider, sdks, ledger):
    client = sdks()

    @app.step
    async def chat_for_ever(state):
        while True:
            await client.ask("messages", True)

    run = await app.workflow("flow").account(ACCOUNT).max_spend(500).then(chat_for_ever).dispatch()
    await app.worker().flush()

    status = await run.status()
    assert (status.status, "max_spend" in status.error) == ("failed", True)
    assert 0 < status.budget.spend == provider.billed <= 500
    assert {(row["account"], row["job_id"] is None) for row in await ledger()} == {(ACCOUNT, False)}


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.slow_after_first
async def test_a_job_gathers_more_calls_than_its_budget_admits_at_once(app, provider, sdks, streams):
    await app.groups.set_budget("provider", 2)
    client, provider.faults = sdks(), ["slow"] * 2

    @app.job(max_attempts=1)
    async def many() -> list[str]:
        return await asyncio.gather(*(client.ask("chat", streams) for _ in range(6)))

    job = await many.dispatch()
    async with app.worker():
        assert await job.result(timeout=20) == ["Cześć"] * 6
    assert (await job.status()).spend == provider.billed


async def test_a_stream_that_nobody_reads_or_closes_frees_its_units_and_can_still_be_read(
    app, sdks, ledger, monkeypatch
):
    monkeypatch.setattr(streams_module, "WAIT_FOR_READER", 0.05)
    await app.groups.set_budget("provider", 1)
    client, kept = sdks(), []

    @app.job
    async def careless() -> None:
        kept.append(await client.start("chat", stream=True))

    async with app.worker(), asyncio.timeout(20):
        await (await careless.dispatch()).result()
        assert await client.ask("chat") == "Cześć"
    assert [chunk.choices[0].delta.content async for chunk in kept[0]] == ["Cze", "ś", "ć"]
    assert [row["is_settled"] for row in await ledger()] == [True, True]


async def test_the_sdks_helpers_for_streams_are_metered_too(provider, sdks, ledger):
    client, options = sdks(), {"model": "my-model", "messages": HELLO}
    async with client.anthropic.messages.stream(max_tokens=100, **options) as stream:
        assert await stream.get_final_text() == "Cześć"
    async with client.openai.chat.completions.stream(**options) as stream:
        assert (await stream.get_final_completion()).choices[0].message.content == "Cześć"
    async with client.openai.with_options(timeout=9).chat.completions.with_streaming_response.create(
        **options
    ) as raw:
        assert (await raw.parse()).choices[0].message.content == "Cześć"

    assert [row["amount"] for row in await ledger()] == [use.cost for use in provider.uses]


@pytest.mark.parametrize("ending", ["closed", "dropped", "cancelled"])
@pytest.mark.slow_after_first
async def test_a_stream_keeps_its_permit_until_it_is_given_up(app, provider, sdks, ledger, ending):
    await app.groups.set_budget("provider", 1)
    client, provider.faults = sdks(), ["stalls"]
    if ending == "cancelled":
        first = asyncio.ensure_future(client.ask("chat", True))
        await eventually(lambda: provider.bodies)
    else:
        first = await client.start("chat", stream=True)
    second = asyncio.ensure_future(client.ask("chat"))
    await asyncio.wait([second], timeout=0.2)
    assert len(provider.bodies) == 1

    if ending == "closed":
        await asyncio.create_task(first.close())
    elif ending == "cancelled":
        first.cancel()
    del first
    gc.collect()

    assert await asyncio.wait_for(second, 20) == "Cześć"
    assert [row["is_settled"] for row in await ledger()] == [False, True]


async def test_a_call_does_not_wait_for_the_charge_of_a_stream_that_its_caller_has_yet_to_read(
    app, provider, sdks, ledger
):
    await app.accounts.set_allowance(ACCOUNT, Allowance(400, per=None))  # one worst case, but not two
    client = sdks()
    with app.acting_for(ACCOUNT):
        async with asyncio.timeout(20), await client.start("chat", stream=True):
            assert await client.ask("chat") == "Cześć"
        provider.faults = ["no usage"]
        async with asyncio.timeout(20), await client.start("chat", stream=True):
            with pytest.raises(BudgetExceeded):
                await client.ask("chat")

    rows = await ledger()
    assert [row["is_settled"] for row in rows] == [True, True, False]
    assert [row["amount"] for row in rows[:2]] == [use.cost for use in provider.uses[:2]]


async def test_a_call_in_the_body_of_a_durable_function_is_refused(app, provider, sdks):
    client = sdks(retries=2)

    @app.durable
    async def careless() -> None:
        await client.ask("chat")

    run = await careless.dispatch()
    await app.worker().flush()
    assert "step" in (await run.status()).error.splitlines()[0]
    assert provider.bodies == []


async def test_tokens_that_were_not_used_go_back_to_the_rate(app, sdks):
    await app.groups.set_rate("provider:tokens", Rate(1_500, per=3600))
    client = sdks(max_output_tokens=1_000)
    async with asyncio.timeout(20):
        assert [await client.ask("chat") for _ in range(4)] == ["Cześć"] * 4
    with pytest.raises(BudgetExceeded):
        await client.ask("chat", n=2)


@pytest.mark.parametrize("header", [{"retry-after": "600"}, {"retry-after-ms": "600000", "retry-after": "1"}])
async def test_a_429_pauses_the_providers_groups_and_not_the_accounts(app, provider, sdks, conn, header):
    provider.faults, provider.retry_after = ["429"], header
    with app.acting_for(ACCOUNT), pytest.raises(openai.RateLimitError):
        await sdks().ask("chat")

    paused = (
        "SELECT array_agg(scope ORDER BY scope) FROM limits WHERE paused_until > now() + interval '500 s'"
    )
    assert await conn.fetchval(paused) == ["group:provider", "group:provider:tokens"]
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(sdks().ask("chat"), 0.2)
    assert len(provider.bodies) == 1


async def test_a_request_that_was_never_sent_costs_nothing(sdks, ledger):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(openai.APIConnectionError):
            await sdks(url=f"http://127.0.0.1:{closed.getsockname()[1]}").ask("chat")
    assert [(row["amount"], row["is_settled"]) for row in await ledger()] == [(0, True)]


async def test_what_cannot_be_priced_is_not_sent_and_what_is_free_takes_no_permit(provider, sdks, ledger):
    client = sdks(retries=2)
    for call, culprit in (
        (lambda: client.start("chat", model="nameless"), "'nameless' has no known price"),
        (lambda: client.start("messages", model="nameless"), "'nameless' has no known price"),
        (lambda: client.openai.images.generate(prompt="A cat"), "/v1/images/generations"),
        (lambda: client.anthropic.messages.batches.create(requests=[]), "/v1/messages/batches"),
        (lambda: client.start("responses", background=True), "background"),
        (lambda: client.start("responses", previous_response_id="1"), "max_input_tokens"),
    ):
        with pytest.raises(InvalidDefinition, match=culprit):
            await call()
    await client.openai.models.list()
    assert (await client.anthropic.messages.count_tokens(model="my-model", messages=HELLO)).input_tokens == 3
    assert provider.bodies == await ledger() == []


def with_part(part):
    return {"messages": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("api", "options"),
    [
        ("chat", with_part({"type": "image_url", "image_url": {"url": "https://example.com/cat.png"}})),
        ("responses", {"previous_response_id": "resp_1"}),
        ("responses", {"input": [{"id": "msg_1"}]}),
        ("responses", {"tools": [{"type": "web_search"}]}),
        ("messages", with_part({"type": "document", "source": {"type": "base64", "data": "A" * 100_000}})),
    ],
)
async def test_input_that_cannot_be_seen_reserves_max_input_tokens(provider, sdks, ledger, api, options):
    provider.faults = ["no usage"]
    await sdks(max_input_tokens=10_000).ask(api, **options)
    assert [row["amount"] for row in await ledger()] == [10_000 * fake.INPUT + 100 * fake.REASONING]


async def test_a_listed_model_has_its_listed_prices_and_context_window(provider, sdks, ledger):
    client, provider.faults = sdks(), [None, None, "no usage"]
    await client.ask("chat", model="gpt-4o")
    await client.ask("messages", True, model="claude-haiku-4-5")
    await client.ask("responses", model="gpt-4o", previous_response_id="resp_1")

    def listed(use, model):
        usage = Usage(input_tokens=use.input, cache_read_tokens=use.cached, output_tokens=use.output)
        return math.ceil(calc_price(usage, model).total_price * 10**6)

    whole_window = fake.Use(None, 128_000, 0, 100, 0)
    expected = zip([*provider.uses[:2], whole_window], ["gpt-4o", "claude-haiku-4-5", "gpt-4o"], strict=True)
    assert [row["amount"] for row in await ledger()] == [listed(*each) for each in expected]


async def test_the_bound_on_a_chat_is_sent_by_the_name_that_its_server_knows(provider, sdks):
    client = sdks(prices=fake.PRICES | {"gpt-5": Price(1, 2)})
    for options in ({}, {"model": "gpt-4o"}, {"model": "gpt-5"}, {"max_completion_tokens": 7}):
        await client.ask("chat", **options)

    bounds = [(body.get("max_tokens"), body.get("max_completion_tokens")) for body in provider.bodies]
    assert bounds == [(100, None), (None, 100), (None, 100), (None, 7)]


async def test_a_caller_that_asks_for_a_streams_usage_gets_it(sdks):
    stream = await sdks().start("chat", stream=True, stream_options={"include_usage": True})
    assert [chunk async for chunk in stream][-1].usage.completion_tokens == 21


@pytest.mark.parametrize(
    ("make", "culprit"),
    [
        (lambda app: metered_client(app, uses={"tenant:{tenant}": 1}), "only {account}"),
        (lambda app: metered_client(app, uses={"tokens": 1}, tokens="tokens"), "leave it out"),
        (lambda app: metered_client(app, prices={"mine": (1, 2)}), "must be a Price"),
        (lambda app: metered_client(app, max_output_tokens=0), "max_output_tokens"),
        (lambda app: Price(input=float("nan"), output=1), "input"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(make, culprit):
    with pytest.raises(InvalidDefinition, match=culprit):
        make(Queuety())
