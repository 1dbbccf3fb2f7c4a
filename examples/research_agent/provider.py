"""Calls to the model: the one place where tokens are spent."""

import os
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import openai

from queuety_async import Abort, RetryLater, current

LONGEST_REPLY = 200
CHAT_TEMPLATE_TOKENS = 100
"""Room for what a server wraps around a prompt, such as its default system message."""


def open_client() -> openai.AsyncOpenAI:
    return openai.AsyncOpenAI(
        base_url=os.environ["RESEARCH_BASE_URL"],
        api_key=os.environ.get("RESEARCH_API_KEY") or "none",
        max_retries=0,  # Queuety retries, so that each try is admitted and charged
    )


def worst_case(prompt: str) -> int:
    """The most tokens that a call can take. No token is shorter than a byte, in any model."""
    return len(prompt.encode()) + CHAT_TEMPLATE_TOKENS + LONGEST_REPLY


async def ask(prompt: str) -> str:
    client: openai.AsyncOpenAI = current().resources
    # If the run can't afford this, the call is never made. If no reply tells what it cost, this stands.
    charge = await current().charge(worst_case(prompt))
    try:
        reply = await client.chat.completions.create(
            model=os.environ["RESEARCH_MODEL"],
            messages=[{"role": "user", "content": prompt}],
            max_tokens=LONGEST_REPLY,
        )
    except openai.APIStatusError as error:
        if error.status_code >= 500:
            raise
        await charge.settle(0)  # refused, so not billed
        if error.status_code == 429 and error.code != "insufficient_quota":
            raise RetryLater(
                seconds_until(error.response.headers.get("Retry-After", "")), pause="group"
            ) from None
        raise Abort(f"The provider refused the call: {error.message}") from None
    if reply.usage:
        await charge.settle(reply.usage.total_tokens)
    choice = reply.choices[0]
    text = (choice.message.content or "").strip()
    return f"{text} [cut off]" if text and choice.finish_reason == "length" else text


def seconds_until(retry_after: str) -> float:
    """The header holds seconds, or a date, or is missing."""
    if retry_after.replace(".", "", 1).isdecimal():
        return float(retry_after) or 1
    try:
        return max(1, (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds())
    except (TypeError, ValueError):
        return 10
