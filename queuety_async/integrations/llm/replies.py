"""Find in a model's reply, whole or streamed, what the request used."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from genai_prices import Usage
from genai_prices.data_snapshot import get_snapshot

from queuety_async.integrations.llm.prices import PRICE_VARIANTS, PricedModel
from queuety_async.integrations.llm.requests import Api, ModelRequest

LAST_RESPONSE_EVENTS = ("response.completed", "response.incomplete", "response.failed")


@dataclass(frozen=True)
class Bill:
    spend: int
    input_tokens: int
    output_tokens: int


NOTHING = Bill(0, 0, 0)


class Reply:
    """Until a reply has given its final usage, whole and well formed, what it cost is unknown."""

    def __init__(self, request: ModelRequest, model: PricedModel) -> None:
        self._request = request
        self._model = model
        self._body: dict[str, Any] = {}
        self.is_final = False

    def read_body(self, content: bytes) -> None:
        self._body, self.is_final = _object(content), True

    def read_event(self, data: str) -> bool:
        """Returns whether the caller should get the event too."""
        if data.startswith("[DONE]"):
            self.is_final = True
        elif '"usage"' in data:
            event = _object(data)
            with suppress(KeyError, TypeError, AttributeError):
                return self._read_usage(event)
        return True

    def _read_usage(self, event: dict[str, Any]) -> bool:
        kind = event.get("type")
        if self._request.api == "chat" and event["usage"]:
            # Some servers put a running count in every chunk. The last one comes in a chunk with no choices.
            self._body, self.is_final = event, not event.get("choices")
            return not (self.is_final and self._request.hides_usage)
        if kind in LAST_RESPONSE_EVENTS:
            self._body, self.is_final = event["response"], True
        elif kind == "message_start":
            # Its count of output tokens is only a beginning, and must not pass for the final one.
            self._body = {"usage": event["message"]["usage"] | {"output_tokens": None}}
        elif kind == "message_delta":
            counts = {name: count for name, count in event["usage"].items() if count is not None}
            self._body = {"usage": self._body.get("usage", {}) | counts}
            self.is_final = "output_tokens" in counts and event["delta"].get("stop_reason") is not None
        return True

    def bill(self) -> Bill | None:
        """`None` if the cost is unknown."""
        if not self.is_final:
            return None
        try:
            usage = self._usage()
            # Anthropic names the tier of its prices inside the usage, and OpenAI beside it.
            chosen = {
                name: self._body["usage"].get(name) or self._body.get(name) or self._request.body.get(name)
                for name in PRICE_VARIANTS
            }
            bill = Bill(self._model.cost(usage, chosen), int(usage.input_tokens), int(usage.output_tokens))
        except (ValueError, KeyError, TypeError, AttributeError):
            return None
        # A server that doesn't count reports zeros.
        return bill if bill.input_tokens else None

    def _usage(self) -> Usage:
        usage = self._extract(self._body)
        for iteration in self._body["usage"].get("iterations") or ():
            # Anthropic leaves compaction out of its totals. Any other side step may have used another model.
            if iteration["type"] == "compaction":
                usage += self._extract({"usage": iteration})
            elif iteration["type"] != "message":
                raise ValueError(iteration["type"])
        # OpenAI bills its searches, and counts them nowhere but in the output.
        if self._request.api == "responses":
            calls = [item.get("type") for item in self._body.get("output") or ()]
            usage += Usage(
                web_searches=calls.count("web_search_call"), storage_searches=calls.count("file_search_call")
            )
        return usage

    def _extract(self, body: dict[str, Any]) -> Usage:
        api: Api = self._request.api
        provider = self._model.provider
        # Another provider's version of an OpenAI API may name its cached or reasoning tokens differently.
        if provider is None or all(each.api_flavor != api for each in provider.extractors or ()):
            provider = get_snapshot().find_provider(
                None, "anthropic" if api == "messages" else "openai", None
            )
        return provider.extract_usage(body, api_flavor="default" if api == "messages" else api)[1]


def _object(text: str | bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError:
        return {}
