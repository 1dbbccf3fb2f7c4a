"""A shape tells which fields of a value its annotation would drop."""

from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import msgspec
import pytest
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, RootModel, model_validator
from typing_extensions import TypedDict

from queuety_async.values.shapes import Shape, dropped_fields, shape_of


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
    ],
)
def test_a_stored_shape_finds_what_would_be_dropped(annotation, value, expected):
    stored = msgspec.json.decode(msgspec.json.encode(shape_of(annotation)), type=Shape)
    assert dropped_fields(stored, value) == expected


@pytest.mark.parametrize("annotation", [int, Any, dict[str, list[Any]], str | None, Converting])
def test_an_annotation_that_drops_nothing_has_no_shape_to_check(annotation):
    assert shape_of(annotation) == []
