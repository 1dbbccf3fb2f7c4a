import pytest

from queuety_async import END, Event, InvalidDefinition, Queuety

offline = Queuety()
act = offline.step(lambda state, event: None, name="act")
takes_no_event = offline.step(lambda state: None, name="takes_no_event")
always = offline.guard(lambda state, event: True, name="always")
empty = offline.machine("m")
one = empty.state("a")

MISTAKES = {
    "must follow a .state": lambda: empty.on("go", "a"),
    "that is not terminal": lambda: one.state("b", terminal="completed").action(act),
    "already has a state named 'a'": lambda: one.state("a"),
    "terminal of 'b'": lambda: one.state("b", terminal="done"),
    "a state's name": lambda: one.state(""),
    "an event's name": lambda: one.on(None, "a"),
    "never taken": lambda: one.on("go", "a").on("go", "a", guard=always),
    "only one .action": lambda: one.action(act).action(act),
    "only one .after": lambda: one.after(1, "a").after(2, "a"),
    "after": lambda: one.after(-1, "a"),
    "@app.guard": lambda: one.on("go", "a", guard=lambda state, event: True),
    "@app.step": lambda: one.action(lambda state, event: None),
    r"called with \(state, event\)": lambda: one.action(takes_no_event),
    "concurrency_group": lambda: one.action(act, concurrency_limit=1),
    "colour": lambda: one.action(act, colour="red"),
    "has no state": lambda: empty.bind(),
    "'a' of 'm' leads to 'b'": lambda: one.on("go", "b").bind(),
    "leads to 'later'": lambda: one.after(1, "later").bind(),
    "leads to 'rescue'": lambda: one.action(act, on_error="rescue").bind(),
    "leads to '<end>'": lambda: one.on("go", END).bind(),
    "Two guards are named 'always'": lambda: offline.guard(lambda state, event: True, name="always"),
    r"takes \(state, event\)": lambda: offline.guard(lambda state: True, name="short"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_wrong_definition_is_refused_with_its_cause(message):
    with pytest.raises(InvalidDefinition, match=message):
        MISTAKES[message]()


def test_an_async_guard_is_refused():
    async def slow(state, event):
        return True

    with pytest.raises(InvalidDefinition, match="plain def"):
        offline.guard(slow)


def test_a_guard_is_still_a_plain_function():
    assert always({}, Event("go")) is True


def test_every_call_returns_a_new_definition_whose_hash_covers_it():
    before = one.definition_hash
    variants = [
        one.on("go", "a"),
        one.on("go", "a", guard=always),
        one.after(1, "a"),
        one.action(act),
        one.action(act, cost_units=2),
        one.version("v2"),
        one.max_transitions(1),
    ]

    assert len({before, *(variant.definition_hash for variant in variants)}) == len(variants) + 1
    assert one.idempotency_key("key").definition_hash == empty.state("a").definition_hash == before


async def test_an_unknown_target_creates_no_machine(app):
    with pytest.raises(InvalidDefinition, match="'b'"):
        await app.machine("m").state("a").on("go", "b").dispatch()
    assert await app.machines.list() == []


async def test_a_machine_is_not_dispatched_as_a_workflow(app):
    with pytest.raises(InvalidDefinition, match=r"app\.machines\.dispatch_many"):
        await app.workflows.dispatch_many([app.machine("m").state("a").bind()])
