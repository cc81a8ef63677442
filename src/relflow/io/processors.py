"""Functions of a Polars frame that run before the model reads records, or on its predictions."""

import datetime
import enum
import hashlib
import inspect
import math
import os
import pkgutil
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import chain
from typing import ClassVar, Literal, Self, overload

import numpy as np
import pyarrow as pa
lazy import polars as pl

from relflow.errors import DataError, SchemaError
from relflow.io.arrow_types import convert_columns, to_polars_compatible
from relflow.io.projection import AllColumns, ColumnProjection, ParseTypes, is_roles_column
from relflow.io.sources import (
    Part,
    Source,
    concat_parts,
    group_records,
    is_dynamic_source,
    iter_parts,
    open_source,
    part_to_table,
    split_parts,
)
from relflow.io.streams import FileStream, Stream

# A stream of at most this many rows is preprocessed whole. A longer one is tested on them for being row-wise.
BUFFER_ROWS = 100_000
# A list or an array in a preprocessor's arguments is saved as a digest if it has more elements than this.
MAX_SAVED_ELEMENTS = 100

type Scope = Literal["partition", "dataset"] | None
type JsonValue = bool | int | float | str | list[JsonValue] | dict[str, JsonValue] | None


@dataclass(frozen=True)
class Processor:
    function: Callable[..., object]
    scope: Scope = None
    bound: Mapping[str, object] = field(default_factory=dict)

    # The parameters that the library fills in if the function declares them.
    injected: ClassVar[tuple[str, ...]] = ()

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        # Annotations may use names that only a type checker imports.
        signature = inspect.signature(self.function, annotation_format=Format.STRING)
        return dict(list(signature.parameters.items())[1:])

    def partial(self, **values: object) -> Self:
        """A copy with some keyword arguments bound."""
        for name in values:
            if name not in self.parameters or name in self.bound or name in self.injected:
                raise SchemaError(f"{self.name} has no free parameter {name!r}.")
        return replace(self, bound={**self.bound, **values})

    def to_dict(self) -> dict[str, JsonValue]:
        """The name and the arguments, defaults included, as JSON data that is equal in every process."""
        arguments: dict[str, JsonValue] = {
            name: describe_value(self.bound.get(name, parameter.default))
            for name, parameter in self.parameters.items()
            if name in self.bound or (parameter.default is not parameter.empty and name not in self.injected)
        }
        return {"name": self.name, "arguments": arguments}

    def __call__(self, frame: pl.DataFrame, **context: object) -> object:
        parameters = self.parameters if context else {}
        return self.function(frame, **self.bound, **{key: context[key] for key in context if key in parameters})

    def __reduce__(self) -> tuple[object, ...]:
        # The decorator replaced the function in its module, so pickle cannot find the function by name.
        return restore_processor, (self.function.__module__, self.function.__qualname__, self.scope, self.bound)

    def process_table(self, table: pa.Table, **context: object) -> Iterator[pa.Table]:
        """Yield the function's results for `table`, as tables."""
        frame = pl.DataFrame(convert_columns(table, to_polars_compatible))
        result = self(frame, **context)
        if result is None and isinstance(self, Preprocessor):
            return
        for output in result if isinstance(result, Iterator | list | tuple) else [result]:
            if not isinstance(output, pl.DataFrame | pl.LazyFrame):
                raise DataError(f"{self.name} must return a Polars frame, not a {type(output).__name__}.")
            # The default streaming engine would reorder the rows of a join.
            output_frame = output.lazy().collect(engine="in-memory")
            output_table = output_frame.to_arrow()
            # An unchanged column regains the Arrow type that Polars converted.
            for index, column in enumerate(output_frame):
                name = column.name
                is_retyped = name in frame.schema and output_table[name].type != table[name].type
                if is_retyped and column.equals(frame[name], check_dtypes=True):
                    output_table = output_table.set_column(index, table.field(name), table[name])
            if isinstance(self, Preprocessor):
                output_table = restore_roles(output_table, table)
            yield output_table.replace_schema_metadata(table.schema.metadata)


class Preprocessor(Processor):
    injected = ("strata", "schema", "encoding_context")


class Postprocessor(Processor):
    pass


def restore_processor(module: str, name: str, scope: Scope, bound: Mapping[str, object]) -> Processor:
    resolved = pkgutil.resolve_name(f"{module}:{name}")
    return replace(resolved, bound=bound) if isinstance(resolved, Processor) else Preprocessor(resolved, scope, bound)


def restore_roles(output: pa.Table, original: pa.Table) -> pa.Table:
    """Give `output` the constant roles column of `original`, if a preprocessor dropped it.

    It becomes the first column, since the columns before it are matched to the roles by position.
    """
    if len(original) and not any(map(is_roles_column, output.column_names)):
        for name in filter(is_roles_column, original.column_names):
            output = output.add_column(0, name, original[name].take(np.zeros(len(output), np.int64)))
    return output


def describe_value(value: object) -> JsonValue:
    """JSON data that identifies `value`: itself, a digest of its content, or for an opaque object its class."""
    if isinstance(value, enum.Enum):
        return describe_value(value.value)
    if isinstance(value, np.generic | np.ndarray):
        return describe_value(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | Decimal | os.PathLike):
        return str(value)
    if isinstance(value, Mapping | Set | list | tuple):
        described: list[JsonValue] | dict[str, JsonValue]
        if isinstance(value, Mapping):
            described = {str(key): describe_value(value[key]) for key in sorted(value, key=str)}
        else:
            described = list(map(describe_value, sorted(value, key=str) if isinstance(value, Set) else value))
        return described if len(value) <= MAX_SAVED_ELEMENTS else compute_digest(described)
    if isinstance(value, pl.DataFrame | pa.Table) or hasattr(value, "iloc"):
        table = concat_parts([open_source(value.to_frame() if hasattr(value, "to_frame") else value)])
        return compute_digest(table.to_pydict())
    if isinstance(value, pl.Expr):
        return str(value)
    return f"<{getattr(value, '__name__', type(value).__name__)}>"


def compute_digest(value: object) -> str:
    return f"sha256:{hashlib.sha256(ascii(value).encode()).hexdigest()[:16]}"


@overload
def preprocess(function: Callable[..., object], *, scope: Scope = None) -> Preprocessor: ...
@overload
def preprocess(*, scope: Scope = None) -> Callable[[Callable[..., object]], Preprocessor]: ...
def preprocess(
    function: Callable[..., object] | None = None, *, scope: Scope = None
) -> Preprocessor | Callable[[Callable[..., object]], Preprocessor]:
    """Decorate `f(frame, *, ...)`, which returns a Polars frame, several, or None to drop the records.

    The function gets all records at once. A stream of more than 100,000 records is passed one part at a time if that
    gives the same result for the first 100,000. `scope="dataset"` always passes a stream whole, and
    `scope="partition"` always in parts.
    """
    if scope not in (None, "partition", "dataset"):
        raise SchemaError(f'scope must be "partition" or "dataset", not {scope!r}.')
    return (lambda decorated: Preprocessor(decorated, scope)) if function is None else Preprocessor(function, scope)


def postprocess(function: Callable[..., object]) -> Postprocessor:
    """Decorate `f(frame, *, ...)`, which transforms the prediction table as a Polars frame."""
    return Postprocessor(function)


def validate_processors(processors: object, processor_type: type[Processor]) -> tuple[Processor, ...]:
    """One processor or a list of them as a tuple. Each must be a `processor_type` with all its arguments bound."""
    validated = []
    for processor in processors if isinstance(processors, list | tuple) else [processors]:
        if not isinstance(processor, processor_type):
            decorator = processor_type.__name__.lower().removesuffix("or")
            raise SchemaError(f"{getattr(processor, '__name__', processor)!r} must be decorated with @rf.{decorator}.")
        for name, parameter in processor.parameters.items():
            if parameter.default is parameter.empty and name not in (*processor.bound, *processor.injected):
                raise SchemaError(
                    f"{processor.name} needs a value for {name!r}: use {processor.name}.partial({name}=...)."
                )
        validated.append(processor)
    return tuple(validated)


def apply_processors(processors: Sequence[Processor], table: pa.Table, **context: object) -> list[pa.Table]:
    if not table.num_columns:
        return [table]
    tables = [table]
    for processor in processors:
        tables = [output for each in tables for output in processor.process_table(each, **context)]
    return tables


def have_equal_rows(first: list[pa.Table], second: list[pa.Table]) -> bool:
    """Whether two lists of tables hold the same rows in the same order."""
    first_frame, second_frame = (
        pl.DataFrame(convert_columns(concat_parts(filter(len, tables)), to_polars_compatible))
        for tables in (first, second)
    )
    return first_frame.equals(second_frame)


def is_row_wise(processors: Sequence[Processor], tables: list[pa.Table], context: Mapping[str, object]) -> bool:
    """Whether `processors` give the same rows for `tables` one at a time as for their concatenation."""
    # A repeated table exposes deduplication, and single rows expose statistics that all large tables share.
    first = next(filter(len, tables))
    samples = [*tables, first, first[:1], first[len(first) - 1 :]]
    separate = [output for table in samples for output in apply_processors(processors, table, **context)]
    return have_equal_rows(separate, apply_processors(processors, concat_parts(samples), **context))


def preprocess_in_order(
    processors: Sequence[Processor], part: Part, projection: ColumnProjection, context: Mapping[str, object]
) -> list[pa.Table]:
    """Preprocess the records of a request, so that each has its own position and the result that it has alone."""
    table = part_to_table(part, UnprojectedColumns(projection))
    outputs = apply_processors(processors, table, **context)
    if len(table) < 2 or sum(map(len, outputs)) != len(table):
        return outputs
    # For a row-wise function, moving the first row to the end and processing it apart changes nothing else.
    combined = concat_parts(outputs)
    rotated = [each for rows in (table[1:], table[:1]) for each in apply_processors(processors, rows, **context)]
    reversed_rows = np.arange(len(table))[::-1]
    if have_equal_rows(rotated, [combined[1:], combined[:1]]) and have_equal_rows(
        apply_processors(processors, table.take(reversed_rows), **context), [combined.take(reversed_rows)]
    ):
        return outputs
    return [each for row in range(len(table)) for each in apply_processors(processors, table[row : row + 1], **context)]


class UnprojectedColumns:
    """A container of every column name that `projection` does not read."""

    def __init__(self, projection: ColumnProjection) -> None:
        self.projected_names = projection.members

    def __contains__(self, name: object) -> bool:
        return name not in self.projected_names


def read_stream(stream: Stream, parse_types: ParseTypes, projection: ColumnProjection) -> Iterator[Part]:
    """Yield the bounded parts of `stream`, applying and recording the text formats of `projection`."""
    if not isinstance(stream, FileStream):
        return iter_parts(stream, parse_types)
    return split_parts(group_records(stream.read(parse_types, projection), None))


def iter_processed_parts(
    data: Source,
    projection: ColumnProjection,
    processors: Sequence[Processor],
    parse_types: ParseTypes,
    context: Mapping[str, object],
) -> Iterator[Part]:
    """Yield the records of `data` after preprocessing, in bounded parts. The caller reads `parse_types`' columns."""
    if processors:
        parse_types = AllColumns(parse_types or {})
    opened = open_source(data, parse_types)
    if not processors:
        yield from read_stream(opened, parse_types, projection) if isinstance(opened, Stream) else iter_parts(opened)
        return
    optional = UnprojectedColumns(projection)
    if isinstance(opened, Stream):
        # The projection's members are columns of the preprocessors' output, so no file needs to have them.
        parts = read_stream(opened, parse_types, replace(projection, members={}))
        tables = iter_processor_inputs(parts, processors, optional, context, is_finite=not is_dynamic_source(data))
    else:
        tables = iter([part_to_table(opened, optional)])
    for table in tables:
        yield from split_parts(apply_processors(processors, table, **context))


def iter_processor_inputs(
    parts: Iterator[Part],
    processors: Sequence[Processor],
    optional: UnprojectedColumns,
    context: Mapping[str, object],
    *,
    is_finite: bool,
) -> Iterator[pa.Table]:
    """Yield a stream's `parts` as one table, or as one table each if that cannot change the result."""
    scopes = {processor.scope for processor in processors}
    buffered: list[Part] = []
    needs_all_rows = "dataset" in scopes
    if None in scopes and not needs_all_rows:
        row_count = 0
        while row_count <= BUFFER_ROWS and (part := next(parts, None)) is not None:
            buffered.append(part)
            row_count += len(part)
        needs_all_rows = row_count <= BUFFER_ROWS
        if not needs_all_rows:
            samples = list(split_parts([concat_parts(buffered, optional)]))
            needs_all_rows = not is_row_wise(processors, samples, context)
            if needs_all_rows and not is_finite:
                names = ", ".join(processor.name for processor in processors)
                raise SchemaError(
                    f"The result of {names} for a record depends on the other records or on chance, and the source "
                    'is a function that may never end. Declare @rf.preprocess(scope="dataset") to read it whole, or '
                    'scope="partition" to process each part on its own.'
                )
    if needs_all_rows:
        yield concat_parts(chain(buffered, parts), optional)
    else:
        yield from (part_to_table(part, optional) for part in chain(buffered, parts))
