import copy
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


async def test_a_large_value_is_read_only_and_says_so(app):
    @app.step
    async def meddle(state, item):
        state["large"]["rows"].append(item)

    status = await outcome(
        app, app.workflow("w").for_each("items", meddle), {"items": [1], "large": {"rows": LARGE}}
    )
    assert "Copy one before you change it" in status.error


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
async def test_a_branch_that_changes_a_large_typed_state_changes_no_other(app, kind, history):
    @app.step
    async def meddle(state: kind, item: int):
        chat, notes = (state["chat"], state["notes"]) if kind is AsDict else (state.chat, state.notes)
        chat.messages.append(item)
        notes.append(item)
        return chat.messages[len(history) :] + notes

    state = {"chat": {"messages": history}, "notes": [], "large": LARGE}
    assert await outputs(app, meddle, state) == [[1, 1], [2, 2], [3, 3]]
