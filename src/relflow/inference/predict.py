"""From a source to prediction tables, one bounded chunk at a time."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import tee
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from relflow.datatypes.base import make_struct_array
from relflow.datatypes.capabilities import ClassifierType
from relflow.encoding.distributions import RangeCheck
from relflow.encoding.encode import encode_batch
from relflow.encoding.flatten import FlattenedBatch
from relflow.encoding.records import EncodedRecords
from relflow.errors import SchemaError
from relflow.inference.embeddings import ItemVectors, Representations
from relflow.inference.flat_output import build_flat_table, build_item_table
from relflow.inference.forward import run_network
from relflow.inference.nested_output import build_predictions
from relflow.inference.preprocessing import resolve_preprocessors
from relflow.inference.results import collect_results
from relflow.io.datamodules import ArrowDataModule
from relflow.io.projection import AllColumns, is_roles_column
from relflow.io.sources import Part, get_column_names, list_source_files, read_columns, to_batch
from relflow.io.writer import Writer
from relflow.schema.address import Address
from relflow.schema.masks import Stage, ValueState
from relflow.serialization.model_state import ModelState

# The names of the top-level columns to copy into the output, or "*" for all.
type Retain = str | Iterable[str] | None

VERSION_KEY = "relflow.model_version"
# The least number of values for which mostly unseen labels are reported.
MIN_VALUES_TO_WARN = 4


class Chunk(NamedTuple):
    """Encoded records, with their source structure and their retained columns."""

    flattened: FlattenedBatch
    records: EncodedRecords
    retained: dict[str, pa.Array]


def require_fitted(model_state: ModelState) -> None:
    if not model_state.weights:
        raise RuntimeError("This model has not been fitted. Call fit first, or load a saved model.")


def iter_chunks(
    model_state: ModelState, data: object, stage: Stage, preprocess: object = None, retain: Retain = ()
) -> Iterator[Chunk]:
    """Read and encode a source for a stage. There is always at least one chunk, which may be empty."""
    module = data if isinstance(data, ArrowDataModule) else None
    if module:
        data, retain = module.get_split(stage), retain or module.loader_options[stage].retain
    processors = resolve_preprocessors(model_state, preprocess, stage, module)
    names: Sequence[str] = [retain] if isinstance(retain, str) else list(retain or ())
    if len(set(names)) < len(names):
        raise SchemaError(f"retain names a column twice: {names}.")
    read_plan, start, retains_all = model_state.network.layout.get_read_plan(stage), 0, names == ["*"]
    parse_types = read_plan.parse_types
    if names:
        parse_types = AllColumns(parse_types) if retains_all else dict.fromkeys(names, "label") | parse_types
    parts = read_plan.iter_parts(data, processors, parse_types)
    part: Part = next(parts, [])
    while part is not None:
        flattened = FlattenedBatch(to_batch(part, read_plan.projection, start), read_plan, start)
        if retains_all:
            names = [name for name in get_column_names(part) if not is_roles_column(name)]
        yield Chunk(flattened, encode_batch(flattened), read_columns(part, names, start) if names else {})
        start, part = start + len(part), next(parts, None)
    if stage != Stage.predict:
        read_plan.projection.check_found()


def iter_predictions(
    model_state: ModelState,
    data: object,
    preprocess: object,
    retain: Retain,
    batch_size: int | None,
    flat: bool | str,
    threshold: float | None,
) -> Iterator[pa.Table]:
    """Validate the options at once, and return a lazy iterator of prediction tables."""
    if threshold is not None and not 0 <= threshold <= 1:
        raise SchemaError(f"threshold must lie between 0 and 1, not {threshold!r}.")
    if threshold is not None and not flat:
        raise SchemaError("threshold applies to flat output only. Pass flat=True, or remove threshold.")
    if untrained := ", ".join(model_state.untrained_targets):
        warnings.warn(f"{untrained} has not been trained as a target, so its predictions are null.", stacklevel=3)
    chunks = warn_about_inputs(model_state, iter_chunks(model_state, data, Stage.predict, preprocess, retain))
    return (predict_chunk(model_state, chunk, batch_size, flat, threshold) for chunk in chunks)


def predict_chunk(
    model_state: ModelState,
    chunk: Chunk,
    batch_size: int | None,
    flat: bool | str = False,
    threshold: float | None = None,
) -> pa.Table:
    network, (flattened, records, retained) = model_state.network, chunk
    vectors = Representations(network) if model_state.schema.embed and not flat else None
    buffers = run_network(network, records, batch_size, vectors)
    results = collect_results(flattened, buffers, model_state.untrained_targets)
    metadata = {VERSION_KEY: model_state.version}
    if flat:
        level = find_branch(model_state, flat) if isinstance(flat, str) else None
        return build_flat_table(flattened, results, retained, level, threshold).replace_schema_metadata(metadata)
    if not results and vectors is None:
        raise SchemaError(
            "This model has nothing to predict: no field with a public result has mask=True or another "
            "reconstructing mask without a rate. Add one with update, or use embed for vectors."
        )
    columns = {"inputs": make_struct_array(retained)} if retained else {}
    if results:
        columns["predictions"] = build_predictions(flattened, records, results)
    if vectors is not None:
        columns["representations"] = vectors.to_column(flattened)
    return pa.Table.from_arrays(list(columns.values()), list(columns), metadata=metadata)


def embed_chunk(model_state: ModelState, chunk: Chunk, at: str, batch_size: int | None) -> pa.Table:
    vectors = ItemVectors(find_branch(model_state, at))
    run_network(model_state.network, chunk.records, batch_size, vectors)
    return build_item_table(chunk.flattened, vectors.level, chunk.retained, [("embedding", vectors.to_column())])


def find_branch(model_state: ModelState, at: str) -> Address:
    address = model_state.schema.find(at).address
    if address not in model_state.schema.branches:
        raise SchemaError(f"{address} is a field. Name its branch, {address.parent}.")
    return address


def count_unseen(chunk: Chunk) -> dict[Address, tuple[int, int]]:
    """For each field with a vocabulary, return its number of unseen labels and its number of values."""
    counts = {}
    for address, leaf in chunk.flattened.read_plan.leaves.items():
        column = chunk.records.levels[address.parent].columns[address]
        if column.raw is not None and isinstance(leaf, ClassifierType):
            ids = column.raw if column.states is None else column.raw[column.states == ValueState.valued]
            counts[address] = int(np.count_nonzero(ids < 0)), len(ids)
    return counts


def warn_about_inputs(model_state: ModelState, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Yield `chunks`, and then warn about fields whose labels or numbers were mostly unlike those of training."""
    counts: dict[Address, Counter[str]] = {}
    range_check = RangeCheck(model_state.field_stats)
    for chunk in chunks:
        if len(chunk.records) > 1:  # An unusual value in a single record is normal.
            range_check.add(chunk.records)
            for address, (unseen, total) in count_unseen(chunk).items():
                counts.setdefault(address, Counter()).update(unseen=unseen, total=total)
        yield chunk
    fractions = [
        f"{count['unseen'] / count['total']:.0%} of {address}"
        for address, count in counts.items()
        if 2 * count["unseen"] > count["total"] >= MIN_VALUES_TO_WARN
    ]
    if fractions:
        message = f"Training never saw most of these labels: {', '.join(fractions)}. They are scored as unknown."
        warnings.warn(message, stacklevel=4)
    if message := range_check.format_warning():
        warnings.warn(message, stacklevel=4)


def write_predictions(
    tables: Iterator[pa.Table], callbacks: Writer | Iterable[Writer], data: object, return_predictions: bool
) -> Iterator[pa.Table]:
    """Pass `tables` to each writer. Return them again if `return_predictions`, which keeps them in memory."""
    writers = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    if not all(isinstance(writer, Writer) for writer in writers) or not (writers or return_predictions):
        raise SchemaError("callbacks takes rf.Writer objects, and return_predictions=False needs one.")
    copies = list(tee(tables, len(writers) + return_predictions))
    for writer in writers:
        writer.write(copies.pop(), list_source_files(data))
    return copies.pop() if copies else iter(())


def concat_tables(tables: list[pa.Table]) -> pa.Table:
    return tables[0] if len(tables) == 1 else pa.concat_tables(tables, promote_options="permissive")
