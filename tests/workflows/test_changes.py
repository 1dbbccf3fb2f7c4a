"""A large value that changes a little is recorded by its changes."""

import copy
import json
import random

import pytest

from queuety_async.values import codec
from queuety_async.workflows.engine.changes import apply_change, as_changes, read_changes
from queuety_async.workflows.engine.state import split
from tests.workflows.scenes import step_of

STORED_BYTES = "SELECT sum(coalesce(length(patch), 0) + coalesce(length(changes), 0)) FROM history"


def message(number):
    return {"number": number, "text": "é" * 50}


@pytest.mark.slow
async def test_a_loop_that_appends_stores_and_exports_only_what_it_added(app, conn):
    def talk(state):
        messages = [*state["chat"]["messages"], message(state["chat"]["turns"])]
        chat = {"turns": len(messages), "messages": messages}
        return state | {"chat": chat, "log": state["log"] + "x" * 100, "done": len(messages) == 200}

    flow = app.workflow("flow").then(step_of(app, "talk", talk)).repeat_until("talk", "done")
    run = await flow.dispatch({"chat": {"turns": 0, "messages": []}, "log": "", "manual": "m" * 5000})
    await app.worker().flush()

    final = await run.result(0)
    assert await conn.fetchval(STORED_BYTES) < 4 * len(json.dumps(final))
    assert len(json.dumps(await run.export())) < 5 * len(json.dumps(final))
    assert await run.state_at(400) == final
    assert (await run.state_at(199))["chat"] == {"turns": 100, "messages": [*map(message, range(100))]}
    assert (await run.timeline())[-3].changes == [
        {"op": "set", "path": ["chat", "turns"], "value": 200},
        {"op": "extend", "path": ["chat", "messages"], "value": [message(199)]},
        {"op": "extend", "path": ["log"], "value": "x" * 100},
    ]
    fork = await run.fork(at=391)
    await app.worker().flush()
    assert await fork.result(0) == final


def random_value(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice([None, True, 1, 1.0, 12, "", '\\"\0,' * rng.choice([1, 400]), [], {}])
    members = [random_value(rng, depth - 1) for _ in range(rng.randint(1, 7))]
    return members if rng.random() < 0.5 else {f"key {rng.randrange(20)}": member for member in members}


def edited(rng, value):
    if isinstance(value, str):
        return value + rng.choice(["", "more", '"'])
    if not isinstance(value, list | dict):
        return rng.choice([value, value, 1, True])
    pairs = list(value.items() if isinstance(value, dict) else enumerate(value))
    pairs = [(key, edited(rng, member) if rng.random() < 0.2 else member) for key, member in pairs]
    for _ in range(rng.randint(0, 2)):
        start = rng.choice([0, len(pairs), rng.randint(0, len(pairs))])
        added = [(f"key {rng.randrange(40)}", random_value(rng, 1))] * rng.randint(0, 1)
        pairs[start : start + rng.randint(0, 1)] = added
    return dict(pairs) if isinstance(value, dict) else [member for _, member in pairs]


def test_changes_give_back_exactly_the_new_value():
    operations = set()
    for seed in range(400):
        rng = random.Random(seed)
        old = {"value": random_value(rng, 3)}
        new = {"value": edited(rng, old["value"])}
        whole, changes = as_changes(split(codec.dump(old)), split(codec.dump(new)))
        state = copy.deepcopy(old) | codec.decode(codec.dump(whole))
        for change in read_changes(codec.dump(changes)):
            apply_change(state, change)
            operations.add(change.op)
        assert codec.dump(state) == codec.dump(new), seed
    assert operations == {"set", "remove", "extend", "splice"}


def test_a_window_over_the_newest_members_records_only_those_that_came():
    old, new = ({"chat": ["system", *map(message, range(start, start + 100))]} for start in (0, 2))
    whole, changes = as_changes(split(codec.dump(old)), split(codec.dump(new)))
    assert (whole, len(codec.dump(changes)) < 500) == ({}, True)
