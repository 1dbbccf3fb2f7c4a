"""States, events, guards and timers."""

import asyncio
from dataclasses import dataclass

import pytest

from queuety_async import BudgetExceeded, InvalidPayload, InvalidTransition, NotFound, WorkflowFailed


@pytest.fixture
def door(app):
    return (
        app.machine("door")
        .state("closed").on("open", "opened").on("remove", "gone")
        .state("opened").on("close", "closed")
        .state("gone", terminal="completed")
    )  # fmt: skip


async def where(machine):
    status = await machine.status()
    return status.status, status.current_state


async def test_a_machine_starts_in_its_first_state_and_moves_with_no_worker(door):
    machine = await door.dispatch({"room": 1, "by": None})
    assert await where(machine) == ("waiting_event", "closed")

    await machine.send("open", {"by": "ana"})
    assert await where(machine) == ("waiting_event", "opened")
    await machine.send("close")
    await machine.send("remove")
    assert await where(machine) == ("completed", "gone")
    assert await machine.result(timeout=0) == {"room": 1, "by": "ana"}


@pytest.mark.parametrize("terminal", ["failed", "cancelled"])
async def test_a_terminal_state_ends_the_machine_as_it_says(app, terminal):
    machine = await app.machine("m").state("a").on("go", "b").state("b", terminal=terminal).dispatch()
    await machine.send("go")

    assert await where(machine) == (terminal, "b")
    with pytest.raises(WorkflowFailed, match="the state 'b'"):
        await machine.result(timeout=0)
    with pytest.raises(InvalidTransition, match=f"it is {terminal}"):
        await machine.send("go")


async def test_an_event_with_no_transition_names_those_allowed_and_changes_nothing(door):
    machine = await door.dispatch()
    before = await machine.export()

    with pytest.raises(InvalidTransition, match=r"'closed'.*'close'.*allowed are: open, remove"):
        await machine.send("close", {"by": "ana"}, idempotency_key="click")
    assert await machine.export() == before
    await machine.send("open", idempotency_key="click")
    assert await where(machine) == ("waiting_event", "opened")


@pytest.mark.parametrize("payload", [{"_event": "remove"}, [1], {"n": float("inf")}])
async def test_a_wrong_payload_is_refused(door, payload):
    machine = await door.dispatch()

    with pytest.raises(InvalidPayload):
        await machine.send("open", payload)
    assert await where(machine) == ("waiting_event", "closed")


@pytest.mark.parametrize(("amount", "target"), [(500, "large"), (50, "medium"), (5, "small")])
async def test_the_first_transition_whose_guard_passes_is_taken(app, amount, target):
    def over(limit):
        return app.guard(lambda state, event: event.payload["amount"] > limit, name=f"over_{limit}")

    flow = (
        app.machine("m").state("new").on("pay", "large", guard=over(100)).on("pay", "medium", guard=over(10))
    )
    machine = await flow.on("pay", "small").state("large").state("medium").state("small").dispatch()
    await machine.send("pay", {"amount": amount})

    assert await where(machine) == ("waiting_event", target)


@dataclass
class Post:
    editor: str


@pytest.fixture
async def review(app):
    @app.guard
    def is_editor(state: Post, event):
        return event.payload["editor"] == state.editor

    flow = app.machine("review").state("review").on("approve", "done", guard=is_editor)
    return await flow.state("done", terminal="completed").dispatch({"editor": "ana", "other": 1})


async def test_a_guard_sees_the_state_before_the_merge(review):
    with pytest.raises(InvalidTransition, match="no guard passed"):
        await review.send("approve", {"editor": "bob"})
    await review.send("approve", {"editor": "ana"})

    assert await review.result(timeout=0) == {"editor": "ana", "other": 1}


async def test_the_error_of_a_guard_reaches_the_sender_and_changes_nothing(review):
    with pytest.raises(InvalidTransition, match="KeyError: 'editor'"):
        await review.send("approve")
    assert await where(review) == ("waiting_event", "review")


async def test_a_sender_needs_the_guard_but_not_the_definition(open_app, review, door):
    other = await open_app()
    with pytest.raises(InvalidTransition, match=r"'is_editor'.*Import it"):
        await other.machines.get(review.id).send("approve", {"editor": "ana"})

    machine = await door.dispatch()
    await other.machines.get(machine.id).send("open")
    assert await where(machine) == ("waiting_event", "opened")


async def test_of_concurrent_events_only_those_valid_in_their_turn_are_taken(door):
    machine = await door.dispatch()
    answers = await asyncio.gather(*(machine.send("open") for _ in range(8)), return_exceptions=True)

    assert [answer for answer in answers if not isinstance(answer, InvalidTransition)] == [None]


async def test_no_concurrent_event_is_lost(app):
    machine = await app.machine("m").state("a").on("note", "a").dispatch()
    await asyncio.gather(*(machine.send("note", {f"key{n}": n}) for n in range(30)))

    status = await machine.status()
    assert (len(status.state), status.budget.transitions) == (30, 30)


async def test_a_redelivered_event_counts_once_even_after_the_end(door):
    machine = await door.dispatch()
    await asyncio.gather(*(machine.send("open", idempotency_key="1") for _ in range(5)))
    await machine.send("close")
    for _ in range(2):
        await machine.send("remove", idempotency_key="2")

    assert (await machine.status()).budget.transitions == 3


async def test_an_event_commits_or_rolls_back_with_the_senders_transaction(door, conn):
    machine = await door.dispatch()
    await conn.execute("BEGIN")
    await machine.send("open", connection=conn)
    await conn.execute("ROLLBACK")
    assert await where(machine) == ("waiting_event", "closed")

    async with conn.transaction():
        with pytest.raises(InvalidTransition):
            await machine.send("close", connection=conn)
        await machine.send("open", connection=conn)
    assert await where(machine) == ("waiting_event", "opened")


@pytest.fixture
def session(app):
    return (
        app.machine("session")
        .state("active").on("ping", "active").on("pin", "pinned").after(100, "expired")
        .state("pinned")
        .state("expired", terminal="completed")
    )  # fmt: skip


async def test_a_timer_starts_afresh_on_each_entry_but_not_on_a_refused_event(app, env, session):
    machine = await session.dispatch()
    await env.advance(70)
    await machine.send("ping")
    await env.advance(70)
    await app.worker().flush()
    with pytest.raises(InvalidTransition, match="allowed"):
        await machine.send("nonsense")
    assert await where(machine) == ("waiting_event", "active")

    await env.advance(31)
    await app.worker().flush()
    assert await where(machine) == ("completed", "expired")


async def test_leaving_a_state_drops_its_timer(app, env, session):
    machine = await session.dispatch()
    await machine.send("pin")
    await env.advance(101)
    await app.worker().flush()

    assert await where(machine) == ("waiting_event", "pinned")
    assert (await machine.status()).wake_at is None


async def test_a_timer_that_is_due_comes_before_a_late_event(env, session):
    machine = await session.dispatch()
    await env.advance(101)

    with pytest.raises(InvalidTransition, match="completed"):
        await machine.send("ping")


@pytest.mark.parametrize(("budget", "limit"), [("max_transitions", 1), ("max_state_bytes", 10)])
async def test_an_event_that_would_pass_a_limit_is_refused_and_the_machine_waits_on(door, budget, limit):
    machine = await getattr(door, budget)(limit).dispatch()
    await machine.send("open")

    with pytest.raises(BudgetExceeded, match=budget):
        await machine.send("close", {"note": "gently"})
    assert await where(machine) == ("waiting_event", "opened")
    await machine.set_limits(**{budget: 100})
    await machine.send("close", {"note": "gently"})


async def test_a_machine_has_a_version_a_key_and_a_timeline(app, door):
    keyed = door.version("door.v2").idempotency_key("door:1")
    machine, repeat = await keyed.dispatch(), await keyed.dispatch()
    await machine.send("open", {"by": "ana"})

    status = await machine.status()
    assert (machine.created, repeat.created, repeat.id) == (True, False, machine.id)
    assert (status.definition_version, status.idempotency_key) == ("door.v2", "door:1")
    assert await app.machines.find(idempotency_key="door:1") == machine
    assert [(entry.number, entry.kind, entry.detail) for entry in await machine.timeline()] == [
        (None, "started", None),
        (None, "event", "open"),
        (1, "transition", "open -> opened"),
    ]
    assert await machine.state_at(1) == {"by": "ana"}


async def test_machines_are_listed_cancelled_and_purged_apart_from_workflows(app, door):
    run = await app.workflow("flow").wait_for_signal("open").dispatch()
    first, second = await app.machines.dispatch_many([door.bind(), door.bind()])
    await first.cancel()

    assert [each.id for each in await app.machines.list(status="waiting_event")] == [second.id]
    assert [each.id for each in await app.workflows.list()] == [run.id]
    with pytest.raises(NotFound, match="id of a workflow run"):
        await app.machines.get(run.id).send("open")
    with pytest.raises(NotFound, match="id of a machine"):
        await app.signal(second.id, "open")
    assert await app.machines.purge(status="cancelled") == 1
