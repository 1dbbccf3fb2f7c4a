"""What happens to an order after the request has been answered."""

import asyncio
from datetime import timedelta

from pydantic import BaseModel
from sqlalchemy import update

from queuety_async import Abort, Queuety, current

from .database import OPEN, Order, Product, new_session

TENANT_BUDGET = 5

# Each tenant may have five items being packed at once, however many workers there are.
app = Queuety(group_cost_budgets={"tenant:*": TENANT_BUDGET})


class Decision(BaseModel):
    approved: bool


class Fulfilment(BaseModel):
    """The state of a run."""

    tenant: str
    product: str
    quantity: int
    decision: Decision | None = None


@app.step(concurrency_group="tenant:{tenant}", cost_units="{quantity}")
async def pack(state: Fulfilment) -> None:
    for number in range(1, state.quantity + 1):
        await asyncio.sleep(0.1)  # the warehouse at work
        await current().emit(f"Packed {state.product} {number} of {state.quantity}")
    await current().emit("Waiting for approval")


@app.step
async def ship(state: Fulfilment) -> None:
    if not (state.decision and state.decision.approved):
        raise Abort("The order was rejected.")
    # Queuety commits this session together with the step's completion, so a crash leaves both or neither.
    session = await current().transaction(new_session())
    order = await session.get_one(Order, current().workflow_id)
    if order.status not in OPEN:  # an operator has retried a failed run
        raise Abort("The order's items are back in stock.")
    order.status = "shipped"


@app.step
async def restock(state: Fulfilment) -> None:
    session = await current().transaction(new_session())
    order = await session.get_one(Order, current().workflow_id)
    if order.status in OPEN:
        order.status = "cancelled"
        await session.execute(
            update(Product).where(Product.name == order.product).values(stock=Product.stock + order.quantity)
        )


fulfil_order = (
    app.workflow("fulfil_order")
    .then(pack)
    .wait_for_signal("approval", "decision", timeout=timedelta(days=3))
    .then(ship)
    .on_failure(restock)
    .on_cancel(restock)
)
