"""A shop's HTTP API, with the worker and the dashboard in the same process."""

import pathlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException, Path, Response
from fastapi.responses import HTMLResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field
from sqlalchemy import update

from queuety_async import InvalidTransition, NotFound
from queuety_async.dashboard import Dashboard

from .database import Order, Product, create_tables, engine, new_session
from .fulfilment import TENANT_BUDGET, Decision, Fulfilment, app, fulfil_order
from .staff import require_staff

PAGE = pathlib.Path(__file__).with_name("index.html").read_bytes()

# A real shop takes the tenant from the login.
Tenant = Annotated[str, Path(pattern=r"^[a-z0-9-]{1,40}$")]


class Cart(BaseModel):
    product: str = Field(pattern=r"^[\w -]{1,40}$")
    quantity: int = Field(ge=1, le=TENANT_BUDGET)


class Receipt(Cart):
    id: int
    tenant: str
    status: str


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    await create_tables()
    async with app, app.worker():
        yield
    await engine.dispose()


api = FastAPI(lifespan=lifespan)
api.mount("/queuety", Dashboard(app, authorize=require_staff))


@api.get("/", include_in_schema=False)
async def index() -> HTMLResponse:
    return HTMLResponse(PAGE)


@api.post("/tenants/{tenant}/orders", status_code=201, response_model=Receipt)
async def place_order(
    tenant: Tenant,
    cart: Cart,
    idempotency_key: Annotated[str, Header(min_length=1, max_length=100)],
    response: Response,
) -> Order:
    # One transaction: the run, the order and the change of stock all commit, or none does.
    async with new_session.begin() as session:
        run = await (
            fulfil_order.idempotency_key(f"order:{tenant}:{idempotency_key}")
            .tags(tenant=tenant)
            .dispatch(Fulfilment(tenant=tenant, **cart.model_dump()), connection=session)
        )
        if not run.created:
            response.status_code = 200
            return await session.get_one(Order, run.id)

        taken = await session.scalar(
            update(Product)
            .where(Product.name == cart.product, Product.stock >= cart.quantity)
            .values(stock=Product.stock - cart.quantity)
            .returning(Product.name)
        )
        if taken is None:
            raise HTTPException(409, f"There is not enough of {cart.product!r} in stock.")
        order = Order(run.id, tenant, cart.product, cart.quantity)
        session.add(order)
        return order


@api.get("/tenants/{tenant}/orders/{order_id}", response_model=Receipt)
async def get_order(tenant: Tenant, order_id: Annotated[int, Path(ge=1, lt=2**63)]) -> Order:
    async with new_session() as session:
        order = await session.get(Order, order_id)
    if order is None or order.tenant != tenant:
        raise HTTPException(404, "There is no such order.")
    return order


@api.get("/tenants/{tenant}/orders/{order_id}/events", response_class=EventSourceResponse)
async def follow_order(
    order: Annotated[Order, Depends(get_order)],
    last_event_id: Annotated[int | None, Header(ge=0, lt=2**63)] = None,
) -> AsyncIterator[ServerSentEvent]:
    # A browser that reconnects sends the last id it saw, so it misses and repeats nothing.
    with suppress(NotFound):  # the run of an old order has been purged
        async for chunk in app.workflows.get(order.id).stream(after=last_event_id):
            yield ServerSentEvent(data=chunk.data, id=str(chunk.id))
    yield ServerSentEvent(event="end", data=(await get_order(order.tenant, order.id)).status)


@api.post(
    "/tenants/{tenant}/orders/{order_id}/approval", status_code=204, dependencies=[Depends(require_staff)]
)
async def decide(order: Annotated[Order, Depends(get_order)], decision: Decision) -> None:
    try:
        await app.signal(order.id, "approval", decision)
    except (InvalidTransition, NotFound):
        raise HTTPException(409, "The order is closed.") from None
