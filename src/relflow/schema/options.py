"""The base class of user-facing options: frozen, typed, and strict about unknown names."""

from collections.abc import Iterable, Mapping
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError
lazy import numpy as np

from relflow.errors import SchemaError, suggest_name
from relflow.schema.query import parse_query


def validate_query(query: str) -> str:
    parse_query(query)
    return query


def validate_even(heads: int) -> int:
    if heads % 2:
        raise ValueError("it must be even")
    return heads


def sort_unique[Number: float](values: Iterable[Number]) -> tuple[Number, ...]:
    return tuple(sorted(set(values)))


Count = Annotated[int, Field(strict=True, gt=0)]
Flag = Annotated[bool, Field(strict=True)]
Probability = Annotated[float, Field(strict=True, ge=0, le=1)]
Dropout = Annotated[float, Field(strict=True, ge=0, lt=1)]
Heads = Annotated[Count, Field(le=256), AfterValidator(validate_even)]
Multiple = Annotated[Count, Field(le=64)]
Query = Annotated[str, AfterValidator(validate_query)]


class Options(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True, defer_build=True
    )

    # Second spellings of options, with the names under which they are stored.
    option_aliases: ClassVar[Mapping[str, str]] = {}
    # The subject of error messages, for an internal class. The default is the class name.
    display_name: ClassVar[str | None] = None

    def __init__(self, /, **options: object) -> None:
        owner, options = self.display_name or type(self).__name__, self.resolve_aliases(options)
        options = {
            name: value.item() if isinstance(value, np.number | np.bool) else value for name, value in options.items()
        }
        try:
            super().__init__(**options)
        except ValidationError as error:
            detail = error.errors()[0]
            name = str(detail["loc"][0]) if detail["loc"] else ""
            reason = detail["msg"].removeprefix("Value error, ").rstrip(".")
            if detail["type"] == "extra_forbidden":
                message = f"{owner} has no option {name!r}.{suggest_name(name, type(self).model_fields)}"
            elif name in options:
                message = f"{owner} cannot take {name}={options[name]!r}: {reason}."
            else:
                message = f"{owner} needs the option {name!r}." if name else f"{owner}: {reason}."
            raise SchemaError(message) from None

    @classmethod
    def get_option_names(cls) -> set[str]:
        return {*cls.model_fields, *cls.option_aliases}

    @classmethod
    def resolve_aliases(cls, options: Mapping[str, object]) -> dict[str, object]:
        for alias, name in cls.option_aliases.items():
            if alias in options and name in options:
                raise SchemaError(f"{cls.__name__} got both {name} and {alias}, which are one option. Remove one.")
        return {cls.option_aliases.get(name, name): value for name, value in options.items()}

    def get_explicit_options(self) -> dict[str, object]:
        """Return the options that were passed, as opposed to left at their defaults."""
        return {name: getattr(self, name) for name in type(self).model_fields if name in self.model_fields_set}

    def replace(self, **changes: object) -> Self:
        """Return a validated copy with some options changed."""
        return type(self)(**(self.get_explicit_options() | self.resolve_aliases(changes)))
