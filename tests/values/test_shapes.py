"""A shape tells which fields of a value its annotation would drop."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import pytest
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, RootModel, model_validator
from typing_extensions import TypeAliasType, TypedDict

from queuety_async.values.shapes import (
    Shape,
    dropped_fields,
    drops_nested_fields,
    fields_at_default,
    shape_of,
)


@dataclass
class Tree:
    name: str = ""
    below: list["Tree"] = field(default_factory=list)


class Cat(msgspec.Struct, tag=True, rename="camel"):
    lives_left: int = 9


class Dog(msgspec.Struct, tag=True):
    trick: str = ""


class Pair(NamedTuple):
    anything: Any
    tree: Tree


class Labels(TypedDict):
    colour: str


class Address(BaseModel):
    postcode: str = Field("", validation_alias=AliasChoices("zip", "plz"))
    next: "Address | None" = None


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    address: Address | None = None


class Converting(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def convert(cls, value):
        return value


class Card(BaseModel):
    kind: Literal["card"] = "card"
    number: str = ""


class Cash(BaseModel):
    kind: Literal["cash"] = "cash"
    number: str = ""
    tip: int = 0


class Cheque(BaseModel):
    bank: str
    number: str = ""
    tip: int = 0


@dataclass
class Wallet:
    means: Card | Cash


class Sum(BaseModel):
    left: "Sum | Product | int"


class Product(BaseModel):
    left: "Sum | Product | int"


Sum.model_rebuild()


def nested(depth):
    return {"left": nested(depth - 1)} if depth else {"left": 1, "right": 2}


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (Tree, {"name": "a", "below": [{"below": [{"age": 1}]}]}, {".below[].below[].age"}),
        (Annotated[Tree | None, "optional"], {"age": 1}, {".age"}),
        (Tree | None, None, set()),
        (dict[str, Tree], {"secret": {"age": 1}}, {"[].age"}),
        (tuple[Any, Tree], [{"any": 1}, {"age": 1}], {"[].age"}),
        (Pair, [{"any": 1}, {"age": 1}], {"[].age"}),
        (Labels, {"colour": "red", "size": 1}, {".size"}),
        (Cat | Dog, {"type": "Cat", "livesLeft": 1, "trick": "sit"}, {".trick"}),
        (Cat | Dog, {"type": "Dog", "trick": "sit"}, set()),
        (Address, {"zip": "1", "next": {"postcode": "2", "floor": 3}}, {".next.floor"}),
        (Open, {"more": 1, "address": {"floor": 3}}, {".address.floor"}),
        (RootModel[list[Address]], [{"floor": 3}], {"[].floor"}),
        (Converting, {"old_name": 1}, set()),
        (RootModel[Card | Cash], {"kind": "card", "tip": 1}, {".tip"}),
        (RootModel[Card | Cash], {"tip": 1}, set()),
        (RootModel[Card | Cheque], {"number": "1", "tip": 1}, {".tip"}),
        (RootModel[Card | str], {"tip": 1}, {".tip"}),
        (RootModel[Card | list[Card]], [{"tip": 1}], {"[].tip"}),
        (RootModel[list[Card] | list[Cash]], [{"kind": "cash", "tip": 1, "new": 1}], {"[].new"}),
        (
            RootModel[dict[str, Annotated[Card | Cash, Field(discriminator="kind")]]],
            {"a": {"new": 1}},
            {"[].new"},
        ),
        (RootModel[tuple[TypeAliasType("Means", Card | Cash), ...]], [{}, {"new": 1}], {"[].new"}),
        (RootModel[Wallet], {"means": {"kind": "card", "tip": 1}, "new": 1}, {".means.tip", ".new"}),
        (RootModel[Tree | Labels], {"colour": "red", "size": 1}, {".size"}),
        (Sum, nested(60), {".left" * 60 + ".right"}),
    ],
)
def test_a_stored_shape_finds_what_would_be_dropped(annotation, value, expected):
    stored = msgspec.json.decode(msgspec.json.encode(shape_of(annotation)), type=Shape)
    assert dropped_fields(stored, value) == expected


@pytest.mark.parametrize("annotation", [int, Any, dict[str, list[Any]], str | None, Converting, [int]])
def test_an_annotation_that_drops_nothing_has_no_shape_to_check(annotation):
    assert shape_of(annotation) == []


@pytest.mark.parametrize(
    ("annotation", "expected"), [(Labels, False), (int, False), (Tree, True), (Open, True)]
)
def test_a_shape_tells_whether_it_drops_more_than_the_outermost_keys(annotation, expected):
    assert drops_nested_fields(shape_of(annotation)) == expected


@dataclass
class Price:
    amount: Decimal = Decimal("1.5")
    count: int = 0
    note: str | None = None
    tags: list[str] = field(default_factory=list)
    code: str = field(default_factory=lambda: "made")


class Mixed(BaseModel):
    price: Price | Card
    tags: list[str] = Field(default_factory=list)


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (
            Price,
            {"amount": "1.5", "count": 0, "note": None, "tags": []},
            {".amount", ".count", ".note", ".tags"},
        ),
        (Price, {"amount": "2", "count": False, "note": "", "tags": ["a"], "code": "made", "new": 0}, set()),
        (list[Price], [{"count": 0, "note": None}, {"count": 1}, {"count": 0}], {"[].note"}),
        (Cheque, {"bank": None, "tip": 0}, {".tip"}),
        (Mixed, {"price": {"count": 0}, "tags": []}, {".price.count", ".tags"}),
    ],
)
def test_a_stored_shape_finds_the_fields_that_hold_their_default(annotation, value, expected):
    stored = msgspec.json.decode(msgspec.json.encode(shape_of(annotation)), type=Shape)
    assert fields_at_default(stored, value) == expected
