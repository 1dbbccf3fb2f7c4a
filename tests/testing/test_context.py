import pytest

from queuety_async import BudgetExceeded, InvalidPayload, InvalidTransition, Queuety, current, testing

app = Queuety()


@app.job
async def draft(prompt: str) -> str:
    context = current()
    charge = await context.charge(100)
    text = await context.checkpoint("ask", lambda: context.resources(prompt))
    await charge.settle(len(text))
    await context.emit(text)
    await context.progress({"attempt": context.attempt})
    await context.put_artifact("draft", text)
    return await context.get_artifact("draft")


async def test_a_handler_is_called_directly_and_what_it_stores_is_kept():
    with testing.context(attempt=2, resources=str.upper) as context:
        assert await draft("hi") == "HI"
    assert (context.charges, context.emitted, context.last_progress) == ([2], ["HI"], {"attempt": 2})
    assert (context.checkpoints, context.artifacts) == ({"ask": "HI"}, {"draft": "HI"})


async def test_a_given_checkpoint_is_not_made_again():
    with testing.context(checkpoints={"ask": "earlier"}):
        assert await draft("hi") == "earlier"


async def test_a_charge_past_max_spend_is_refused():
    with testing.context(max_spend=99) as context, pytest.raises(BudgetExceeded, match="max_spend"):
        await draft("hi")
    assert context.charges == []


async def test_it_refuses_the_values_that_a_worker_would():
    with testing.context(), pytest.raises(InvalidPayload):
        await current().emit(float("nan"))


async def test_transaction_gives_the_connection_or_says_how_to_pass_one():
    with testing.context(connection="conn"):
        assert await current().transaction() == "conn"
    with testing.context(), pytest.raises(InvalidTransition, match="connection="):
        await current().transaction()


def test_contexts_nest_and_end():
    with testing.context(job_id=1):
        with testing.context(job_id=2):
            assert current().job_id == 2
        assert current().job_id == 1
    with pytest.raises(InvalidTransition):
        current()
