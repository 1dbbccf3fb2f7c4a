"""The shop's own tables. Queuety's are beside them, in the schema `queuety`."""

import os

from sqlalchemy import BigInteger, ForeignKey, make_url
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, mapped_column

engine = create_async_engine(make_url(os.environ["QUEUETY_DSN"]).set(drivername="postgresql+asyncpg"))
new_session = async_sessionmaker(engine, expire_on_commit=False)

OPEN = ("placed", "approved", "rejected")


class Base(MappedAsDataclass, DeclarativeBase):
    pass


class Product(Base):
    __tablename__ = "products"

    name: Mapped[str] = mapped_column(primary_key=True)
    stock: Mapped[int]


class Order(Base):
    __tablename__ = "orders"

    # An order has the id of the run that fulfils it.
    id: Mapped[int] = mapped_column(BigInteger, primary_key=True, autoincrement=False)
    tenant: Mapped[str]
    product: Mapped[str] = mapped_column(ForeignKey(Product.name))
    quantity: Mapped[int]
    # It goes from placed to approved or rejected, and ends as shipped or cancelled.
    status: Mapped[str] = mapped_column(default="placed")


async def create_tables() -> None:
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
        products = [{"name": "teapot", "stock": 100}, {"name": "samovar", "stock": 2}]
        await connection.execute(insert(Product).values(products).on_conflict_do_nothing())
