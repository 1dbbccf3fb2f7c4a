"""Check the answer to an agent's deferred tool calls before it is recorded, since a bad one fails the run."""

import inspect
from typing import Any, Self

import msgspec
from pydantic import TypeAdapter, ValidationError
from pydantic_ai import DeferredToolRequests, DeferredToolResults
from pydantic_ai.capabilities import HandleDeferredToolCalls

from queuety_async.errors import InvalidPayload

_read_results = TypeAdapter(DeferredToolResults).validate_python


class Question(msgspec.Struct):
    """The ids of the tool calls that wait for an answer."""

    approvals: list[str]
    calls: list[str]

    @classmethod
    def being_asked(cls) -> Self | None:
        """The question of the `HandleDeferredToolCalls` that is calling, or `None` in any other wait.

        pydantic-ai doesn't pass it to an engine, so it is read from the arguments of that capability's hook.
        """
        frame = inspect.currentframe()
        while frame and frame.f_code is not HandleDeferredToolCalls.handle_deferred_tool_calls.__code__:
            frame = frame.f_back
        if frame is None:
            return None
        requests: DeferredToolRequests = frame.f_locals["requests"]
        return cls(
            [call.tool_call_id for call in requests.approvals], [call.tool_call_id for call in requests.calls]
        )

    def check(self, answer: Any, *, may_be_partial: bool) -> None:
        """Raise `InvalidPayload` unless the agent can go on with this JSON."""
        try:
            results = _read_results(answer)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"][:2])) or "as a whole"
            raise InvalidPayload(
                f"The answer is not a DeferredToolResults ({where}: {fault['msg']})."
            ) from None
        waiting = [*self.approvals, *self.calls]
        for field, ids in (
            ("approvals", self.approvals),
            ("calls", self.calls),
            ("metadata", waiting),
            ("answered_by", waiting),
        ):
            if unknown := getattr(results, field).keys() - ids:
                raise InvalidPayload(
                    f"The answer has {min(unknown)!r} in its {field}, but only these may be there: {ids}."
                )
        if not may_be_partial and (left := {*waiting} - {*results.approvals, *results.calls}):
            raise InvalidPayload(
                f"The answer leaves {sorted(left)} undecided. Decide every call, or pass partial=True if the "
                "agent has a further handler, or DeferredToolRequests among its output types."
            )
