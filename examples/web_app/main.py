"""A shop's HTTP API, with the worker and the dashboard in the same process."""

import pathlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated

from fastapi import Depends, FastAPI, Header, HTTPException, Path, Query, Response
from fastapi.responses import HTMLResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel, Field
from sqlalchemy import select, update

from queuety_async import InvalidTransition, NotFound
from queuety_async.dashboard import Dashboard

from .database import OPEN, Order, Product, create_tables, engine, new_session
from .fulfilment import TENANT_BUDGET, Decision, Fulfilment, app, fulfil_order
from .staff import require_staff
from .streams import joined, notice_stop_signals

PAGE = pathlib.Path(__file__).with_name("index.html").read_bytes()
MOST_ORDERS = 200

# A real shop takes the tenant from the login.
Tenant = Annotated[str, Path(pattern=r"^[a-z0-9-]{1,40}$")]
Id = Annotated[int, Field(ge=1, lt=2**63)]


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
    notice_stop_signals()
    async with app, app.worker():
        yield
    await engine.dispose()


api = FastAPI(lifespan=lifespan)
api.mount("/queuety", Dashboard(app, authorize=require_staff))


@api.get("/", include_in_schema=False)
async def index() -> HTMLResponse:
    return HTMLResponse(PAGE)


@api.get("/products")
async def list_products() -> list[dict[str, str | int]]:
    async with new_session() as session:
        products = await session.scalars(select(Product).order_by(Product.name))
        return [{"name": product.name, "stock": product.stock} for product in products]


@api.get("/tenants/{tenant}/orders", response_model=list[Receipt])
async def list_orders(tenant: Tenant) -> list[Order]:
    """The open orders, and then the newest of the others."""
    orders = select(Order).where(Order.tenant == tenant).order_by(Order.status.not_in(OPEN), Order.id.desc())
    async with new_session() as session:
        return list(await session.scalars(orders.limit(MOST_ORDERS)))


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
            first = await session.get_one(Order, run.id)
            if (first.product, first.quantity) != (cart.product, cart.quantity):
                raise HTTPException(422, "That Idempotency-Key was used for another cart.")
            response.status_code = 200
            return first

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
    async for event in joined(order_events(order, last_event_id)):
        yield event


@api.get("/tenants/{tenant}/events", response_class=EventSourceResponse)
async def follow_orders(
    tenant: Tenant, order: Annotated[list[Id], Query(max_length=MOST_ORDERS)]
) -> AsyncIterator[ServerSentEvent]:
    """The events of several orders on one connection, from their beginnings."""

    async def with_id(each: Order) -> AsyncIterator[ServerSentEvent]:
        async for event in order_events(each, None):
            yield ServerSentEvent(event=event.event, data={"order": each.id, "line": event.data})

    async with new_session() as session:
        orders = list(await session.scalars(select(Order).where(Order.tenant == tenant, Order.id.in_(order))))
    async for event in joined(*map(with_id, orders)):
        yield event


async def order_events(order: Order, after: int | None) -> AsyncIterator[ServerSentEvent]:
    with suppress(NotFound):  # the run of an old order has been purged
        async for chunk in app.workflows.get(order.id).stream(after=after):
            yield ServerSentEvent(data=chunk.data, id=str(chunk.id))
    yield ServerSentEvent(event="end", data=(await get_order(order.tenant, order.id)).status)


@api.post(
    "/tenants/{tenant}/orders/{order_id}/approval", status_code=204, dependencies=[Depends(require_staff)]
)
async def decide(order: Annotated[Order, Depends(get_order)], decision: Decision) -> None:
    verdict = "approved" if decision.approved else "rejected"
    # The order's row is locked, and the signal commits with its new status. So the first decision wins.
    async with new_session.begin() as session:
        order = await session.get_one(Order, order.id, with_for_update=True)
        if order.status == verdict:
            return
        if order.status != "placed":
            raise HTTPException(409, f"The order is already {order.status}.")
        order.status = verdict
        try:
            await app.signal(order.id, "approval", decision, connection=session)
        except (InvalidTransition, NotFound):
            raise HTTPException(409, "The order is closed.") from None
