"""Describing an exception takes time in step with its size, however its groups are nested."""

import asyncio
import traceback

import anyio
import pytest

from queuety_async.values.text import described, errors_in, loggable, traceback_of


class Counted(Exception):
    printed = 0

    def __str__(self):
        self.printed += 1
        return "the real cause"


def nested(error, depth, width=1):
    for _ in range(depth):
        error = ExceptionGroup("nested", [error] * width)
    return error


@pytest.mark.parametrize("task_group", [asyncio.TaskGroup, anyio.create_task_group])
async def test_an_error_under_many_task_groups_is_shown_with_the_line_that_raised_it(task_group):
    async def descend(depth):
        if not depth:
            raise Counted
        async with task_group():
            await descend(depth - 1)

    with pytest.raises(ExceptionGroup) as caught:
        await descend(16)
    text = traceback_of(caught.value)
    assert "raise Counted" in text
    assert text.count("the real cause") == 1
    assert described(caught.value).endswith("(1 sub-exception): Counted: the real cause")


@pytest.mark.parametrize(("depth", "width"), [(12, 2), (200, 2), (3000, 1)])
def test_each_error_is_visited_once_however_many_paths_lead_to_it(depth, width):
    cause = Counted()
    group = nested(cause, depth, width)
    assert list(errors_in(group)) == [cause]
    assert "the real cause" in described(group)
    assert "the real cause" in traceback_of(group)
    assert cause.printed == 2


@pytest.mark.parametrize("attribute", ["__cause__", "__context__"])
def test_a_nested_group_behind_another_error_is_cheap_to_log_too(attribute):
    cause, error = Counted(), KeyError("later")
    setattr(error, attribute, nested(cause, 12, width=2))
    assert loggable(error) is error
    assert "the real cause" in "".join(traceback.format_exception(error))
    assert cause.printed == 1


def test_an_ordinary_error_or_flat_group_is_logged_as_it_is():
    for error in (KeyError("a"), ExceptionGroup("two", [KeyError("a"), OSError()])):
        assert loggable(error) is error
