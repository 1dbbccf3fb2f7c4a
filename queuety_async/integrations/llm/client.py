"""Send each request to a model under a permit for its worst case, and settle it to what the reply used."""

import logging
import math
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cache, partial
from typing import Any

import httpx2
import msgspec

from queuety_async.app import Queuety
from queuety_async.errors import DatabaseUnavailable, InvalidDefinition, QueuetyError
from queuety_async.integrations.llm.prices import Price, PricedModel, PriceList
from queuety_async.integrations.llm.replies import NOTHING, Bill, Reply
from queuety_async.integrations.llm.requests import ModelRequest, paid_api
from queuety_async.integrations.llm.streams import OpenResponse, Relay, is_event_stream
from queuety_async.jobs.templates import fill_text, roots
from queuety_async.permits.permit import Permit
from queuety_async.spend.owner import NOBODY, current_owner
from queuety_async.values.text import checked_name
from queuety_async.values.units import whole

log = logging.getLogger("queuety")

NEVER_SENT = (
    httpx2.ConnectError,
    httpx2.ConnectTimeout,
    httpx2.PoolTimeout,
    httpx2.ProxyError,
    httpx2.UnsupportedProtocol,
)
# A timeout, or a client that left, may come after the work was done. So may any 5xx but "overloaded".
MAY_HAVE_BEEN_BILLED = {408, 499, *range(500, 600)} - {529}
LONGEST_PAUSE = 86_400
PAUSE_GROUPS = "SELECT queuety.pause_scope('group:' || name, $2) FROM unnest($1::text[]) AS name"


def metered_client(
    app: Queuety,
    *,
    uses: Mapping[str, int] | None = None,
    tokens: str | None = None,
    prices: Mapping[str, Price] | None = None,
    max_output_tokens: int = 4_096,
    max_input_tokens: int | None = None,
    **options: Any,
) -> httpx2.AsyncClient:
    """An HTTP client to give the OpenAI or Anthropic SDK as `http_client=`.

    Each request waits for a permit, is charged its worst case before it is sent, and is settled to the usage
    in its reply. One whose cost stays unknown remains charged at its worst case. Spend is in millionths of
    a dollar.

    Args:
        uses: The groups that each request draws on. `{account}` in a name is the current account.
        tokens: The group whose rates count tokens.
        prices: By model name, for models that `genai-prices` doesn't list, or that you pay differently for.
        max_output_tokens: The bound that is sent with a request that names none.
        max_input_tokens: What to reserve for input that the client can't see. By default, the context window.
        options: Any others go to `httpx2.AsyncClient`.
    """
    meter = _Meter(
        app,
        {_checked_group(name): whole(units, f"uses[{name!r}]") for name, units in (uses or {}).items()},
        None if tokens is None else _checked_group(tokens),
        PriceList(prices or {}),
        whole(max_output_tokens, "max_output_tokens"),
        None if max_input_tokens is None else whole(max_input_tokens, "max_input_tokens"),
    )
    if tokens in meter.uses:
        raise InvalidDefinition(f"The group {tokens!r} counts tokens, so leave it out of uses.")
    # The budgets decide how many requests are under way. A second limit here would only make them time out.
    defaults = {"follow_redirects": True, "limits": httpx2.Limits(max_keepalive_connections=100)}
    return _MeteredClient(meter, **defaults | options)


def _checked_group(name: str) -> str:
    if roots(checked_name(name, "a group's name")) - {"account"}:
        raise InvalidDefinition(f"The metered client fills only {{account}}, so it can't use {name!r}.")
    return name


@dataclass(frozen=True)
class _Meter:
    app: Queuety
    uses: dict[str, int]
    tokens: str | None
    prices: PriceList
    max_output_tokens: int
    max_input_tokens: int | None

    def worst_case(self, request: ModelRequest, model: PricedModel) -> Bill:
        # OpenAI's reasoning models refuse max_tokens, and other servers may ignore its successor. Where we
        # can't tell, a refusal is better than a reply with no bound.
        is_openai = model.provider is not None and model.provider.id in ("openai", "azure")
        output = request.bound_output(
            self.max_output_tokens, "max_completion_tokens" if is_openai else "max_tokens"
        )
        input, has_more = request.visible_input()
        if has_more:
            if (most := self.max_input_tokens or model.info.context_window) is None:
                raise InvalidDefinition(
                    "The request has input whose size can't be seen, such as an image, and the context "
                    f"window of {request.model!r} is unknown. Give metered_client a max_input_tokens."
                )
            input = max(input, most)
        return Bill(model.worst_cost(input, output, request.most_searches(), request.body), input, output)

    @asynccontextmanager
    async def exchange(
        self, send: Callable[[], Awaitable[httpx2.Response]], model: str, worst: Bill, reply: Reply
    ) -> AsyncIterator[OpenResponse]:
        """Gives a response that has been read, or an event stream that the block must show to `reply`."""
        account, bill = (current_owner(self.app.db) or NOBODY).account, None
        uses = _filled(self.uses, account) | self._tokens_in(worst, account)
        async with self.app.permit(uses=uses, spend=worst.spend, labels={"model": model}) as permit:

            def close_charge() -> None:
                self._settle(permit, reply.bill(), account)
                permit._close_charge()

            try:
                async with aclosing(await send()) as response:
                    if not response.is_success and response.status_code not in MAY_HAVE_BEEN_BILLED:
                        bill = NOTHING
                    if response.status_code == 429:
                        await self._pause(response.headers, account)
                    if not is_event_stream(response):
                        content = await response.aread()
                        if response.is_success:
                            reply.read_body(content)
                    yield OpenResponse(response, close_charge)
            except NEVER_SENT:
                bill = NOTHING
                raise
            finally:
                self._settle(permit, bill or reply.bill(), account)

    def _settle(self, permit: Permit, bill: Bill | None, account: str | None) -> None:
        if bill is not None:
            labels = {"input_tokens": str(bill.input_tokens), "output_tokens": str(bill.output_tokens)}
            permit.settle(spend=bill.spend, uses=self._tokens_in(bill, account), labels=labels)

    def _tokens_in(self, bill: Bill, account: str | None) -> dict[str, int]:
        return _filled({self.tokens: bill.input_tokens + bill.output_tokens} if self.tokens else {}, account)

    async def _pause(self, headers: httpx2.Headers, account: str | None) -> None:
        """A provider's limit is shared, so every process must wait. An account's group is left alone."""
        named = [*self.uses, *([self.tokens] if self.tokens else [])]
        groups = sorted({fill_text(name, {}) for name in named if not roots(name)} - {account})
        if groups and (seconds := _retry_after(headers)):
            try:
                await self.app.db.session.dedicated.fetch(PAUSE_GROUPS, groups, seconds)
            except DatabaseUnavailable as error:
                log.warning("The provider asked for a pause, which could not be stored: %s", error)


def _filled(uses: Mapping[str, int], account: str | None) -> dict[str, int]:
    """Work that has no account draws on no account's group."""
    return {
        fill_text(name, {"account": account}): units
        for name, units in uses.items()
        if account is not None or not roots(name)
    }


def _retry_after(headers: httpx2.Headers) -> float | None:
    for name, read in (
        ("retry-after-ms", lambda text: float(text) / 1000),
        ("retry-after", float),
        ("retry-after", lambda text: parsedate_to_datetime(text).timestamp() - time.time()),
    ):
        with suppress(KeyError, ValueError):
            seconds: float = read(headers[name])
            if 0 < seconds < math.inf:
                return min(seconds, LONGEST_PAUSE)
    return None


class _MeteredClient(httpx2.AsyncClient):
    def __init__(self, meter: _Meter, **options: Any) -> None:
        super().__init__(**options)
        self._meter = meter

    async def send(self, request: httpx2.Request, *, stream: bool = False, **options: Any) -> httpx2.Response:
        try:
            response = await self._send_metered(request, stream, options)
        except QueuetyError as error:
            # Anthropic's SDK retries any error but its own, and then reports a broken connection.
            if "anthropic-version" in request.headers and (sdk := sys.modules.get("anthropic")):
                ours: type = type(error)
                error.__class__ = _also(ours, sdk.AnthropicError)
            raise
        if not stream:
            async with aclosing(response):
                await response.aread()
        return response

    async def _send_metered(
        self, request: httpx2.Request, stream: bool, options: dict[str, Any]
    ) -> httpx2.Response:
        if (api := paid_api(request)) is None:
            return await super().send(request, stream=stream, **options)
        asked = ModelRequest.parse(api, await request.aread())
        model = self._meter.prices.find(asked.model, str(request.url))
        worst = self._meter.worst_case(asked, model)
        asked.ask_for_usage()
        if asked.is_changed:
            request = _with_body(request, msgspec.json.encode(asked.body))
        reply = Reply(asked, model)
        send = partial(super().send, request, stream=True, **options)
        return await Relay(self._meter.exchange(send, asked.model, worst, reply), reply).response()


def _with_body(request: httpx2.Request, content: bytes) -> httpx2.Request:
    headers = [
        each
        for each in request.headers.raw
        if each[0].lower() not in (b"content-length", b"transfer-encoding")
    ]
    return httpx2.Request(
        request.method, request.url, headers=headers, content=content, extensions=request.extensions
    )


@cache
def _also(ours: type, theirs: type) -> type[QueuetyError]:
    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__})
