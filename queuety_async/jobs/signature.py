"""A handler's parameters and types."""

import inspect
import typing
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import msgspec

from queuety_async.errors import InvalidDefinition, InvalidPayload
from queuety_async.jobs.interface import Interface, parameter_type
from queuety_async.values import checks, codec, readers

Parameter = inspect.Parameter

MOST_CALL_FORMS = 100


class Signature:
    """Annotations are resolved on first use, so that they may name what is defined further down."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function = function
        self._name = name
        self.inspected = inspect.signature(function)
        parameters = self.inspected.parameters.values()
        self.named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self.takes_any_name = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._required = {p.name for p in self.named.values() if p.default is p.empty}
        self._good_call_forms: set[tuple[Any, ...]] = set()
        """The ways to call it that are known to fit: how many arguments by position, and which by name."""
        self._arguments = f"The arguments of {name!r}"

    def check_is_by_name(self) -> None:
        for parameter in self.inspected.parameters.values():
            if parameter.kind in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL):
                raise InvalidDefinition(
                    f"The job {self._name!r} can't take {parameter} by position only: "
                    "arguments are stored by name."
                )

    @cached_property
    def hints(self) -> dict[str, Any]:
        function = self._function
        while isinstance(function, partial):
            function = function.func
        try:
            return typing.get_type_hints(
                function if inspect.isroutine(function) else type(function).__call__, include_extras=True
            )
        except NameError as error:
            raise InvalidDefinition(
                f"An annotation of {self._name!r} can't be resolved: {error}. Import it at run time."
            ) from error

    @cached_property
    def _readers(self) -> dict[str, readers.Reader]:
        return {name: readers.reader_of(self.hints.get(name, Any)) for name in (*self.named, "return")}

    @cached_property
    def _argument_readers(self) -> dict[str, readers.Reader]:
        """Annotations that no worker could read are refused here, before a job is stored."""
        _ = self.decode_arguments
        return self._readers

    @cached_property
    def interface(self) -> Interface:
        try:
            hints = self.hints
        except InvalidDefinition:  # This is reported where the handler is used, and must not stop the others.
            hints = {}
        parameters = {
            name: parameter_type(hints.get(name, Any), is_required=name in self._required)
            for name in self.named
        }
        return Interface(parameters, self.takes_any_name)

    @cached_property
    def may_drop_fields(self) -> bool:
        return any(parameter.shape for parameter in self.interface.parameters.values())

    @cached_property
    def _annotated_classes(self) -> dict[str, Any]:
        """The annotation of each parameter that doesn't take just anything."""
        hints = {name: self.hints.get(name, Any) for name in self.named}
        return {name: hint for name, hint in hints.items() if hint not in (Any, object)}

    def find_misfits(self, arguments: dict[str, Any]) -> list[str]:
        """The parameters that can't read their values in these arguments, which have come from JSON."""
        misfits = []
        for name in arguments.keys() & self._annotated_classes.keys():
            try:
                self.reader(self._annotated_classes[name], name)(codec.dump(arguments[name]))
            except InvalidPayload:
                misfits.append(name)
        return misfits

    def reader(self, annotation: Any, what: str) -> Callable[[str], Any]:
        try:
            return codec.reader(annotation, what)
        except TypeError as error:
            raise InvalidDefinition(
                f"The annotations of {self._name!r} can't be read from JSON: {error}"
            ) from error

    def encode_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        form = (len(args), *kwargs)
        if form not in self._good_call_forms:
            self._check_call_form(form, args, kwargs)
        arguments = dict(zip(self._positional, args))  # noqa: B905 - zip is slower with a keyword.
        if kwargs:
            arguments.update(kwargs)
        payload = self.encode_payload(arguments)
        classes = self._annotated_classes
        for name, value in arguments.items():
            # An instance of the very class that is annotated needs no trial, and most arguments are one.
            if type(value) is not classes.get(name) and name in classes:
                self.decode_arguments(payload)
                break
        return payload

    def _check_call_form(self, form: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        try:
            self.inspected.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidPayload(f"{self._arguments} are wrong: {error}.") from None
        # A function that takes any name could be given new ones without end.
        if len(self._good_call_forms) < MOST_CALL_FORMS:
            self._good_call_forms.add(form)

    def encode_payload(self, arguments: dict[str, Any]) -> str:
        size = 0
        for name, value in arguments.items():
            if type(value) is not int or value.bit_length() > 64:
                reader = self._argument_readers.get(name, readers.NOTHING)
                checked, least = checks.check(value, self._arguments, reader, name)
                if checked is not value:
                    arguments = arguments | {name: checked}
                size += least
                if size > codec.LARGEST_VALUE:
                    raise InvalidPayload(f"{self._arguments} take more than the limit of 64 MiB as JSON.")
        return codec.encode_checked(arguments, self._arguments)

    def encode_defaults(self, names: set[str] | None = None) -> str:
        """The defaults of these parameters, or else of all, leaving out those that JSON can't hold."""
        defaults = {}
        for name, parameter in self.named.items():
            if name not in self._required and (names is None or name in names):
                try:
                    defaults[name] = msgspec.Raw(
                        codec.encode(parameter.default, name, restored_by=readers.ANNOTATION)
                    )
                except InvalidPayload:
                    continue
        return codec.dump(defaults)

    @cached_property
    def decode_arguments(self) -> Callable[[str], dict[str, Any]]:
        fields = [
            (
                name,
                self.hints.get(name, Any),
                msgspec.NODEFAULT
                if name in self._required
                else msgspec.field(default_factory=partial(getattr, p, "default")),
            )
            for name, p in self.named.items()
        ]
        kind = msgspec.defstruct(
            "Arguments", fields, kw_only=True, forbid_unknown_fields=not self.takes_any_name
        )
        read, as_dict = self.reader(kind, f"The payload of {self._name!r}"), msgspec.structs.asdict
        if self.takes_any_name:
            return lambda payload: (
                as_dict(read(payload))
                | {name: value for name, value in codec.decode(payload).items() if name not in self.named}
            )
        return lambda payload: as_dict(read(payload))

    def encode_result(self, value: object) -> str:
        return codec.encode(value, f"The result of {self._name!r}", restored_by=self._readers["return"])

    @cached_property
    def decode_result(self) -> Callable[[str], Any]:
        hint = self.hints.get("return", Any)
        return self.reader(Any if hint is typing.NoReturn else hint, f"The result of {self._name!r}")
