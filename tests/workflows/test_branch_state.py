import copy
import heapq
import json
import pickle
import random
from dataclasses import dataclass
from typing import TypedDict

import msgspec
import pydantic
import pytest

from tests.workflows.scenes import outcome

LARGE = list(range(20_000))


async def outputs(app, branch, state):
    status = await outcome(
        app, app.workflow("w").for_each("items", branch, "out"), {"items": [1, 2, 3], **state}
    )
    assert status.error is None
    assert {key: status.state[key] for key in state} == state
    return [result["output"] for result in status.state["out"]["results"]]


@pytest.mark.parametrize("large", [[], LARGE], ids=["small", "large"])
async def test_a_branch_that_changes_its_state_changes_no_other(app, large):
    @app.step
    async def meddle(state, item):
        state["chat"]["messages"].append(item)
        state["items"].remove(item)
        del state["large"]
        return state

    assert await outputs(app, meddle, {"chat": {"messages": [0]}, "large": large}) == [
        {"items": others, "chat": {"messages": [0, item]}}
        for item, others in [(1, [2, 3]), (2, [1, 3]), (3, [1, 2])]
    ]


WAYS_TO_A_ROW = [
    lambda state: state["table"]["rows"][0],
    lambda state: state.get("table").get("rows")[-len(state["table"]["rows"])],
    lambda state: state.setdefault("table")["rows"][:2][0],
    lambda state: next(iter(dict(state)["table"]["rows"])),
    lambda state: list(reversed({**state}["table"].copy()["rows"]))[-1],
    lambda state: (state | {})["table"]["rows"].copy()[0],
    lambda state: ([] + ({} | state["table"])["rows"])[0],
    lambda state: (next(iter(state["table"].values())) + [])[0],  # noqa: RUF005
    lambda state: (dict(state.items())["table"]["rows"] * 1)[0],
    lambda state: sorted(state["table"]["rows"], key=lambda row: row["n"])[0],
    lambda state: min(copy.copy(state)["table"]["rows"], key=lambda row: row["n"]),
    lambda state: [*copy.copy(state["table"]["rows"])][0],  # noqa: RUF015
    lambda state: tuple(state["table"]["rows"])[0],  # noqa: RUF015
]


@pytest.mark.parametrize("size", [3, 5_000])
@pytest.mark.slow_after_first
async def test_a_branch_may_change_any_part_of_its_state_at_any_size(app, size):
    @app.step
    async def meddle(state, item):
        WAYS_TO_A_ROW[item](state)["seen"].append(item)
        seen = list(state["table"]["rows"][0]["seen"])
        state["table"]["rows"].pop()["seen"].append(item)
        random.shuffle(state["table"]["rows"])
        heapq.heappush(state["numbers"], -1)
        assert json.loads(json.dumps(state)) == pickle.loads(pickle.dumps(state)) == state
        state.pop("table").popitem()[1].clear()
        return [seen, state["numbers"][0], len(state["numbers"])]

    items = list(range(len(WAYS_TO_A_ROW)))
    rows = [{"n": n, "seen": []} for n in range(size)]
    state = {"items": items, "table": {"rows": rows}, "numbers": list(range(size))}
    assert await outputs(app, meddle, state) == [[[item], -1, size + 1] for item in items]


async def test_a_large_value_can_be_copied_and_returned(app):
    @app.step
    async def extend(state, item):
        own = copy.deepcopy(state["large"])
        own["rows"].append(item)
        return [own["rows"][len(LARGE) :], state["large"]]

    large = {"rows": LARGE}
    assert await outputs(app, extend, {"large": large}) == [[[item], large] for item in (1, 2, 3)]


@dataclass
class Chat:
    messages: list[int]


class AsStruct(msgspec.Struct, frozen=True):
    chat: Chat
    notes: list[int]
    large: list[int]


@dataclass(slots=True)
class AsDataclass:
    chat: Chat
    notes: list[int]
    large: list[int]


class AsModel(pydantic.BaseModel):
    chat: Chat
    notes: list[int]
    large: list[int]


class AsDict(TypedDict):
    chat: Chat
    notes: list[int]
    large: list[int]


@pytest.mark.parametrize("kind", [AsStruct, AsDataclass, AsModel, AsDict])
@pytest.mark.parametrize("history", [[], LARGE], ids=["small model", "large model"])
@pytest.mark.slow_after_first
async def test_a_branch_that_changes_a_large_typed_state_changes_no_other(app, kind, history):
    @app.step
    async def meddle(state: kind, item: int):
        chat, notes = (state["chat"], state["notes"]) if kind is AsDict else (state.chat, state.notes)
        chat.messages.append(item)
        notes.append(item)
        large = state["large"] if kind is AsDict else state.large
        assert large.pop() == LARGE[-1]
        return chat.messages[len(history) :] + notes

    state = {"chat": {"messages": history}, "notes": [], "large": LARGE}
    assert await outputs(app, meddle, state) == [[1, 1], [2, 2], [3, 3]]
