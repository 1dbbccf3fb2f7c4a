"""A provider of models on loopback, with OpenAI's and Anthropic's APIs. It keeps its own bill."""

import asyncio
import json
import math
import secrets
import socket
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from fractions import Fraction

import uvicorn
from anyio.from_thread import start_blocking_portal
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from queuety_async.integrations.llm import Price
from tests.support.waiting import eventually

INPUT, CACHED, OUTPUT, REASONING = 0.5, 0.1, 1.5, 2.0
"""Dollars for a million tokens."""
PRICES = {"my-model": Price(INPUT, OUTPUT, cache_read=CACHED, reasoning=REASONING)}
BILLED_ERRORS = ("408", "500")
LEAVE_THE_COST_UNKNOWN = (*BILLED_ERRORS, "breaks", "stalls", "no usage", "partial usage")


@dataclass
class Use:
    fault: str | None
    input: int
    cached: int
    output: int
    reasoning: int

    @property
    def cost(self):
        """In millionths of a dollar."""
        counts = (self.input - self.cached, self.cached, self.output - self.reasoning, self.reasoning)
        prices = (INPUT, CACHED, OUTPUT, REASONING)
        return math.ceil(
            sum(count * Fraction(str(price)) for count, price in zip(counts, prices, strict=True))
        )


def call_each_tool_once(body):
    """The default model. It gives the argument "tides" wherever one is required."""
    history = body.get("messages") or body["input"]
    if "tool_call_id" in str(history) or "function_call_output" in str(history):
        return "Cześć"
    tools = [tool.get("function", tool) for tool in body.get("tools", ()) if tool.get("type") == "function"]
    calls = [(tool["name"], dict.fromkeys(tool["parameters"].get("required", ()), "tides")) for tool in tools]
    return calls or "Cześć"


class Provider:
    """Each request takes the next of `faults`, if there is one. `uses` has what was billed.

    `model` is given a request's body. It returns a text, or a list of tools' names with their arguments.
    """

    def __init__(self):
        self.model = call_each_tool_once
        self.faults = []
        self.bodies = []
        self.uses = []
        self.retry_after = {"retry-after-ms": "10"}
        self.url = None

    @property
    def billed(self):
        return sum(use.cost for use in self.uses)

    async def serve(self, request):
        api = request.path_params["path"].rpartition("/")[2]
        if api in ("models", "count_tokens"):
            return JSONResponse({"data": [], "input_tokens": 3})
        content = await request.body()
        self.bodies.append(body := json.loads(content))
        fault = self.faults.pop(0) if self.faults else None
        bound = body.get("max_completion_tokens") or body.get("max_tokens") or body.get("max_output_tokens")
        # With no bound, a model may go on for as long as it likes.
        output = 0 if api == "embeddings" else min(bound or 10**6, 10**6 if fault == "rambles" else 21)
        tokens = len(content) // 4
        use = Use(fault, tokens, 0 if api == "embeddings" else tokens // 3, output, output // 3)
        if fault not in ("400", "429"):
            self.uses.append(use)
        if fault is not None and fault.isdecimal():
            return JSONResponse({"error": {"type": "error", "message": fault}}, int(fault), self.retry_after)
        if fault == "slow":
            await asyncio.sleep(0.5)
        whole, events = REPLIES[api](body, use, self.model(body))
        if body.get("stream"):
            # An older Starlette would compress the events, and so hold them back.
            headers = {"content-type": "text/event-stream", "content-encoding": "identity"}
            return StreamingResponse(_stream(events, fault), headers=headers)
        if fault in ("breaks", "stalls"):
            return StreamingResponse(_stream(["{", " ", "}"], fault), media_type="application/json")
        return JSONResponse(whole)


async def _stream(events, fault):
    for number, event in enumerate(events):
        if number == 2 and fault == "breaks":
            raise ConnectionAbortedError
        if number == 2 and fault == "stalls":
            await asyncio.Event().wait()
        if isinstance(event, dict):
            name = f"event: {event['type']}\r\n" if "type" in event else ""
            event = f": a comment\r\n\r\n{name}data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n"
        # An event, and even a character, may be split between two reads.
        data = event.encode()
        for start in range(0, len(data), 97):
            yield data[start : start + 97]


def _reported(usage, use, needed):
    if use.fault == "partial usage":
        return {name: count for name, count in usage.items() if name != needed}
    return None if use.fault == "no usage" else usage


def _pieces(text):
    return text[:-2], text[-2:-1], text[-1:]


def _calls(said):
    return [
        (f"call_{secrets.token_hex(4)}", {"name": name, "arguments": json.dumps(arguments)})
        for name, arguments in said
    ]


def _chat(body, use, said):
    usage = {
        "prompt_tokens": use.input,
        "prompt_tokens_details": {"cached_tokens": use.cached},
        "completion_tokens": use.output,
        "completion_tokens_details": {"reasoning_tokens": use.reasoning},
        "total_tokens": use.input + use.output,
    }
    usage = _reported(usage, use, "completion_tokens")
    base = {"id": "1", "model": body["model"], "created": 1, "usage": None}
    if isinstance(said, str):
        message, reason = {"content": said}, "stop"
        deltas = [{"content": piece} for piece in _pieces(said)]
    else:
        calls = [{"id": id, "type": "function", "function": call} for id, call in _calls(said)]
        message, reason = {"content": None, "tool_calls": calls}, "tool_calls"
        deltas = [{"tool_calls": [call | {"index": index}]} for index, call in enumerate(calls)]
    choices = [{"index": 0, "delta": {"role": "assistant"} | delta} for delta in deltas]
    choices[-1]["finish_reason"] = reason
    events = [base | {"object": "chat.completion.chunk", "choices": [choice]} for choice in choices]
    if usage and body.get("stream_options", {}).get("include_usage"):
        events.append(base | {"choices": [], "usage": usage})
    choice = {"index": 0, "finish_reason": reason, "message": {"role": "assistant"} | message}
    return base | {"object": "chat.completion", "choices": [choice], "usage": usage}, [
        *events,
        "data: [DONE]\n\n",
    ]


def _responses(body, use, said):
    usage = {
        "input_tokens": use.input,
        "input_tokens_details": {"cached_tokens": use.cached},
        "output_tokens": use.output,
        "output_tokens_details": {"reasoning_tokens": use.reasoning},
        "total_tokens": use.input + use.output,
    }
    if isinstance(said, str):
        content = [{"type": "output_text", "text": said, "annotations": []}]
        output = [{"id": "msg_1", "type": "message", "role": "assistant", "content": content}]
        pieces = _pieces(said)
    else:
        output, pieces = [{"type": "function_call", "call_id": id} | call for id, call in _calls(said)], ()
    whole = {"id": "1", "model": body["model"], "created_at": 1, "status": "completed", "output": output}
    whole["usage"] = _reported(usage, use, "output_tokens")
    return whole, [
        {"type": "response.created", "response": whole | {"usage": None, "output": []}},
        *({"type": "response.output_text.delta", "delta": piece} for piece in pieces),
        {"type": "response.completed", "response": whole},
    ]


def _embeddings(body, use, _):
    usage = _reported({"prompt_tokens": use.input, "total_tokens": use.input}, use, "prompt_tokens")
    return {"model": body["model"], "data": [{"index": 0, "embedding": [0.5]}], "usage": usage}, []


def _messages(body, use, said):
    first = {
        "input_tokens": use.input - use.cached,
        "cache_read_input_tokens": use.cached,
        "output_tokens": 1,
    }
    last = {"output_tokens": use.output, "output_tokens_details": {"thinking_tokens": use.reasoning}}
    base = {"id": "1", "type": "message", "role": "assistant", "model": body["model"]}
    whole = base | {"content": [{"type": "text", "text": said}], "stop_reason": "end_turn"}
    last_usage = _reported(last | {"input_tokens": None}, use, "output_tokens")
    return whole | {"usage": _reported(first | last, use, "output_tokens")}, [
        {"type": "message_start", "message": base | {"content": [], "usage": first}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": said}},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": last_usage},
        {"type": "message_stop"},
    ]


REPLIES = {"completions": _chat, "responses": _responses, "embeddings": _embeddings, "messages": _messages}


@asynccontextmanager
async def model_provider():
    provider = Provider()
    routes = [Route("/{path:path}", provider.serve, methods=["GET", "POST"])]
    application = Starlette(routes=routes, middleware=[Middleware(GZipMiddleware, minimum_size=1)])
    config = uvicorn.Config(application, log_level="critical", lifespan="off", ws="none", log_config=None)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        provider.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await eventually(lambda: server.started)
            yield provider
        finally:
            server.should_exit = True
            await serving


@contextmanager
def provider_in_thread():
    """For code that runs event loops of its own."""
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(model_provider()) as provider:
        yield provider
