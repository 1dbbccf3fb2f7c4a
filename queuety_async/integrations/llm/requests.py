"""Read a request to a model: which API it calls, and the most that it can use."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import httpx2
import msgspec

from queuety_async.errors import InvalidDefinition

Api = Literal["chat", "responses", "embeddings", "messages"]

PAID: dict[str, Api] = {"/chat/completions": "chat", "/responses": "responses", "/embeddings": "embeddings"}
FREE = re.compile(
    r"/(count_tokens|input_tokens|moderations|cancel|files|uploads(/.*)?|conversations(/.*)?|oauth/token)$"
)
# With any of these fields, the server adds input of its own.
STORED_INPUT = (
    "compaction",
    "container",
    "context_management",
    "conversation",
    "mcp_servers",
    "previous_response_id",
    "prompt",
    "resumption",
    "thread",
    "web_search_options",
)
# The size of these parts says nothing of their tokens. A small file can hold a large image, or many pages.
OPAQUE_PARTS = (
    "computer_screenshot",
    "container_upload",
    "document",
    "file",
    "image",
    "image_url",
    "input_audio",
    "input_file",
    "input_image",
    "item_reference",
)
TOOL_PROMPT_TOKENS = 1_000
"""Anthropic adds a prompt to a request with tools. It can have more tokens than the request has bytes."""
SEARCHES = 10
"""How many searches are reserved for a search tool that has no limit of its own."""


def paid_api(request: httpx2.Request) -> Api | None:
    """`None` if the request costs nothing."""
    path = request.url.path.rstrip("/")
    if request.method != "POST" or FREE.search(path):
        return None
    if path.endswith("/v1/messages"):
        return "messages"
    for ending, api in PAID.items():
        if path.endswith(ending):
            return api
    raise InvalidDefinition(
        f"The metered client can't tell what POST {path} costs, so it was not sent. It knows OpenAI's chat, "
        "responses and embeddings, and Anthropic's messages. Use another client, inside app.permit(...)."
    )


@dataclass
class ModelRequest:
    api: Api
    body: dict[str, Any]
    size: int
    """The body's bytes."""
    is_changed: bool = False
    hides_usage: bool = False
    """Whether only we asked for the usage in its stream, so that the caller doesn't expect that chunk."""

    @classmethod
    def parse(cls, api: Api, content: bytes) -> "ModelRequest":
        try:
            body = msgspec.json.decode(content, type=dict[str, Any])
        except msgspec.DecodeError as error:
            raise InvalidDefinition(f"The metered client needs a JSON object as the body: {error}") from None
        request = cls(api, body, len(content))
        if not isinstance(body.get("model"), str):
            raise InvalidDefinition("The request names no model, so the metered client can't price it.")
        unpriced = [name for name in ("background", "fallbacks") if body.get(name)]
        if unpriced := unpriced + [kind for kind in request.tool_kinds if kind == "image_generation"]:
            raise InvalidDefinition(
                f"The metered client can't tell what a request with {unpriced[0]} costs, so it was not sent."
            )
        return request

    @property
    def model(self) -> str:
        return str(self.body["model"])

    @property
    def tools(self) -> list[dict[str, Any]]:
        return [tool for tool in self.body.get("tools") or () if isinstance(tool, dict)]

    @property
    def tool_kinds(self) -> list[str]:
        return [str(tool.get("type") or "custom") for tool in self.tools]

    def bound_output(self, default: int, chat_field: str) -> int:
        """The most tokens that the reply can have. A request that names no bound is given `default`."""
        if self.api == "embeddings":
            return 0
        fields = {
            "chat": (chat_field, "max_completion_tokens", "max_tokens"),
            "responses": ("max_output_tokens",),
            "messages": ("max_tokens",),
        }[self.api]
        if all(self.body.get(name) is None for name in fields):
            self._set(fields[0], default)
        most = max(self._count(name, 0) for name in fields)
        # Tokens of a prediction that the model rejects are billed as output too.
        predicted = len(msgspec.json.encode(self.body["prediction"])) if self.body.get("prediction") else 0
        return (most + predicted) * self._count("n", 1)

    def ask_for_usage(self) -> None:
        options = self.body.get("stream_options") or {}
        if self.api == "chat" and self.body.get("stream") and not options.get("include_usage"):
            self._set("stream_options", options | {"include_usage": True})
            self.hides_usage = True

    def visible_input(self) -> tuple[int, bool]:
        """The most tokens of the input that can be seen here, and whether there is other input too."""
        opaque = [
            len(msgspec.json.encode(part))
            for name in ("messages", "input", "system")
            for part in _opaque_parts(self.body.get(name))
        ]
        has_more = (
            bool(opaque)
            or any(self.body.get(name) is not None for name in STORED_INPUT)
            or any(kind not in ("function", "custom") for kind in self.tool_kinds)
        )
        added = TOOL_PROMPT_TOKENS if self.api == "messages" and self.tools else 0
        return max(1, self.size - sum(opaque)) + added, has_more

    def most_searches(self) -> int:
        return sum(
            tool.get("max_uses") or self._count("max_tool_calls", SEARCHES)
            for tool, kind in zip(self.tools, self.tool_kinds, strict=True)
            if kind.startswith(("web_search", "file_search"))
        )

    def _count(self, name: str, default: int) -> int:
        value = self.body.get(name)
        if value is None:
            return default
        if type(value) is not int or value < 0:
            raise InvalidDefinition(f"The request's {name} must be a whole number from 0 up, not {value!r}.")
        return value

    def _set(self, name: str, value: object) -> None:
        self.body[name] = value
        self.is_changed = True


def _opaque_parts(value: object) -> Iterator[object]:
    waiting = [value]
    while waiting:
        part = waiting.pop()
        if isinstance(part, list):
            waiting += part
        elif isinstance(part, dict):
            # A part with only an id, or reasoning that isn't sent along, names what the server keeps.
            is_stored = set(part) == {"id"} or (
                part.get("type") == "reasoning" and not part.get("encrypted_content")
            )
            if is_stored or part.get("type") in OPAQUE_PARTS:
                yield part
            else:
                # The "input" of an earlier tool call is any JSON, and is only text to the server.
                waiting += (inner for name, inner in part.items() if name != "input")
