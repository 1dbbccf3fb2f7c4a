"""An OpenAI-compatible server that enforces its limits and counts what it served."""

import asyncio
import socket
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

PLAN = "1. Why did the bridge close?\n2. How many used the ferry?\n3. Where did the market move?"


@dataclass
class Provider:
    """It bills a token for every four bytes, and holds a call's most against its rate, as OpenAI does."""

    calls_at_once: int = 6
    tokens_per_minute: int = 60_000
    plan: str | None = PLAN
    answer: str | None = "The shops lost a third of their trade."
    reports_usage: bool = True
    refusals: dict = field(default_factory=dict)
    """By the number of the request, from 0: its status, headers and error code."""

    url: str = ""
    billed: int = 0
    served: int = 0
    breaches: int = 0
    active: int = 0
    most_active: int = 0
    skipped_seconds: float = 0
    prompts: list = field(default_factory=list)
    window: list = field(default_factory=list)

    async def complete(self, request: Request):
        body = await request.json()
        prompt = body["messages"][0]["content"]
        self.prompts.append(prompt)
        if refusal := self.refusals.get(len(self.prompts) - 1):
            return refuse(*refusal)
        now = time.monotonic() + self.skipped_seconds
        prompt_tokens = 30 + len(prompt.encode()) // 4
        most = prompt_tokens + body["max_tokens"]
        self.window = [(at, tokens) for at, tokens in self.window if at > now - 60]
        if (
            self.active >= self.calls_at_once
            or most + sum(t for _, t in self.window) > self.tokens_per_minute
        ):
            self.breaches += 1
            return refuse(429, {"Retry-After": "1"})
        self.window.append((now, most))

        self.active += 1
        self.most_active = max(self.most_active, self.active)
        await asyncio.sleep(0.05)
        self.active -= 1

        text = self.plan if prompt.startswith("Topic") else self.answer
        reply_tokens = min(body["max_tokens"], len(text or "") // 4)
        reason = "length" if reply_tokens == body["max_tokens"] else "stop"
        self.billed += prompt_tokens + reply_tokens
        self.served += 1
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": reply_tokens,
            "total_tokens": prompt_tokens + reply_tokens,
        }
        return {
            "id": f"reply-{self.served}",
            "object": "chat.completion",
            "created": 0,
            "model": body["model"],
            "choices": [
                {"index": 0, "finish_reason": reason, "message": {"role": "assistant", "content": text}}
            ],
            "usage": usage if self.reports_usage else None,
        }

    @asynccontextmanager
    async def serving(self):
        api = FastAPI()
        api.post("/v1/chat/completions")(self.complete)
        server = uvicorn.Server(uvicorn.Config(api, log_config=None, lifespan="off", ws="none"))
        with socket.create_server(("127.0.0.1", 0)) as listening:
            self.url = f"http://127.0.0.1:{listening.getsockname()[1]}/v1"
            task = asyncio.create_task(server.serve([listening]))
            try:
                yield self
            finally:
                server.should_exit = True
                await task


def refuse(status, headers=None, code=None):
    return JSONResponse({"error": {"message": f"Refused with {status}", "code": code}}, status, headers)
