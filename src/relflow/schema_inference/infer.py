"""`infer` and `fit`: a schema proposed from the data, and training without a declared schema."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from relflow.errors import DataError, SchemaError
from relflow.io.datamodules import as_datamodule
from relflow.io.processors import Preprocessor, apply_processors, validate_processors
from relflow.io.sources import Part, as_table
from relflow.model import Model
from relflow.schema.masks import Stage
from relflow.schema_inference.columns import ELEMENT_NAME, Column, ColumnIndex, iter_columns, make_nested_column_error
from relflow.schema_inference.inferred_schema import Inference
from relflow.schema_inference.leakage import exclude_target_copies, find_group_column
from relflow.schema_inference.overrides import (
    DatatypeSpec,
    apply_objective,
    get_parse_type,
    override_type,
    resolve_datatype,
)
from relflow.schema_inference.profiling import profile_sample
from relflow.schema_inference.proposals import (
    enable_case_folding,
    is_pandas_index,
    propose_list_type,
    propose_numeric_dates,
    propose_numeric_times,
    propose_scalar_type,
)
from relflow.schema_inference.sampling import SAMPLE_SIZE, sample_records
from relflow.schema_inference.table_roles import apply_list_roles, exclude_entity_and_labels, find_time_columns
from relflow.schema_inference.time_options import (
    find_latest_root_time,
    find_named_cutoff,
    holds_steps,
    mark_causal_lists,
    mark_cutoff,
    mark_trends,
)
from relflow.tables.roles import ColumnRoles

# Attention between items costs the square of a list's length.
MAX_ATTENTION_LENGTH = 512

type Names = str | Sequence[str] | None
type Preprocessors = Preprocessor | Sequence[Preprocessor] | None


def infer(
    data: object,
    *,
    target: Names = None,
    cutoff: str | None = None,
    ignore: Names = (),
    types: Mapping[str, DatatypeSpec] | None = None,
    objective: str | None = None,
    preprocess: Preprocessors = None,
) -> Inference:
    """Propose a schema from a sample of about 50,000 records, with a reason for every column.

    Args:
        data: Anything that `Model.fit` takes.
        target: One or more columns to predict. One inside a list is named like `"orders.refunded"`.
        cutoff: The column that says when each record was taken. The default is the one in the table's roles.
        ignore: One or more columns to leave out.
        types: Datatypes that replace proposals, such as `{"rating": rf.Category}`.
        objective: The objective of `Number` targets. The default, `"mse"`, predicts the mean.
        preprocess: One or more `@rf.preprocess` functions, run on the sample.
    """
    overrides = {name: resolve_datatype(name, spec) for name, spec in (types or {}).items()}
    parse_types = dict.fromkeys(to_list(target) + to_list(cutoff), "auto")
    parse_types |= {name: get_parse_type(type_name) for name, (type_name, _) in overrides.items()}
    sample = read_sample(data, parse_types, to_list(ignore), preprocess)
    roots = profile_sample(sample)
    roles = ColumnRoles.read(sample, follow_renames=True)

    index = ColumnIndex(roots)
    targets = list(dict.fromkeys(index.find_column(name, "target") for name in to_list(target)))
    for column in targets:
        column.is_target = True
    cutoff_column = index.find_column(cutoff, "cutoff") if cutoff else index.columns.get(roles.cutoff or "")
    for name, (type_name, options) in overrides.items():
        override_type(index.find_column(name, "types"), type_name, options)
    exclude_ignored_columns([column for name in to_list(ignore) for column in index.find_columns(name, "ignore")])
    exclude_entity_and_labels(roots, roles)
    exclude_pandas_index(roots, get_pandas_index_names(data, sample))

    role_times = find_time_columns(roots, roles)
    if not any(map(holds_steps, role_times)):  # Dates cannot be compared with steps.
        propose_numeric_dates(iter_columns(roots))
    propose_numeric_times(role_times + ([cutoff_column] if cutoff_column else []))
    messages = propose_types(roots, is_complete=len(sample) < SAMPLE_SIZE)
    mark_targets(targets)
    apply_objective(targets, objective)
    if not cutoff and cutoff_column and not cutoff_column.is_input:
        cutoff_column = None
    cutoff_column = choose_time_options(roots, cutoff_column)
    messages += exclude_target_copies([column for column in iter_columns(roots) if column.is_input], targets)
    apply_list_roles(roots, roles)
    finalize_branches(roots)
    for message in messages:
        warnings.warn(message, skip_file_prefixes=(os.path.dirname(__file__),))

    # A fit splits by the cutoff when it varies.
    has_time_split = cutoff_column is not None and cutoff_column.series.n_unique() > 1
    inference = Inference(roots, len(sample), None if has_time_split else find_group_column(roots))
    if not any(column.is_input for column in iter_columns(roots)):
        raise DataError(f"No column is left to use as an input. Name one in types=, or declare a schema.\n{inference}")
    return inference


def fit(
    data: object,
    *,
    target: Names,
    cutoff: str | None = None,
    ignore: Names = (),
    types: Mapping[str, DatatypeSpec] | None = None,
    objective: str | None = None,
    **options: Any,
) -> Model:
    """Infer a schema, train a model on it and return the model.

    It takes the options of `infer` and of `Model.fit`. The `weight` and `group` columns are not inputs.
    """
    data = list(data) if isinstance(data, Iterator) else data
    fit_columns = [*to_list(options.get("weight")), *to_list(options.get("group"))]
    field_names = {cutoff, *to_list(target), *(types or ())}
    inference = infer(
        data,
        target=target,
        cutoff=cutoff,
        ignore=to_list(ignore) + [name for name in fit_columns if name not in field_names],
        types=types,
        objective=objective,
        preprocess=options.get("preprocess"),
    )
    has_validation_data = options.get("validate") is not None or Stage.validate in getattr(data, "splits", ())
    if has_validation_data or options.get("group") is not None:
        inference.group = None
    elif inference.group:
        options["group"] = inference.group
    if options.get("verbose", True):
        print(inference)
    return inference.model().fit(data, **options)


def to_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def read_sample(data: object, parse_types: dict[str, str], ignored: list[str], preprocess: Preprocessors) -> Part:
    """Return a non-empty sample of the training split, after preprocessing."""
    module = as_datamodule(data, Stage.train)
    functions = module.processors[Stage.train] if preprocess is None else preprocess
    processors = validate_processors(functions or (), Preprocessor)
    # An ignored column of a text file stays unparsed, so that its cells cannot fail, unless a preprocessor may read it.
    parse_types = dict.fromkeys(ignored, "auto" if processors else "text") | parse_types
    sample = sample_records(module.get_split(Stage.train), parse_types)
    if processors and len(sample):
        tables = apply_processors(processors, as_table(sample), strata=Stage.train, schema=None, encoding_context={})
        sample = as_table(lambda: tables)
    if not len(sample):
        raise DataError("The data has no records to infer a schema from.")
    return sample


def get_pandas_index_names(data: object, sample: Part) -> set[str]:
    """Return the names of a pandas frame's index levels, or of those that pandas saved in Arrow metadata."""
    metadata = sample.schema.pandas_metadata if isinstance(sample, pa.Table) else None
    names = metadata["index_columns"] if metadata else getattr(getattr(data, "index", None), "names", ())
    return {name for name in names if isinstance(name, str)}


def exclude_ignored_columns(ignored: list[Column]) -> None:
    for column in iter_columns(ignored):
        if column.is_target or column.is_final:
            role = "a target" if column.is_target else "in types="
            raise SchemaError(f"{column.dotted_path!r} is both {role} and ignored. Choose one.")
    for column in ignored:
        column.exclude_from_schema("ignored")
        column.is_final = True


def exclude_pandas_index(roots: list[Column], index_names: set[str]) -> None:
    for column in roots:
        if not (column.is_final or column.is_target) and is_pandas_index(column, index_names):
            column.exclude_from_schema("a pandas index")
            column.is_final = True


def propose_types(roots: list[Column], is_complete: bool) -> list[str]:
    """Propose a type for each column that has none, and return a warning for each that cannot be read.

    `is_complete` says that the sample is the whole source, so that its row numbers are the source's.
    """
    for column in iter_columns(roots):
        if (element := column.element) and not (column.is_final or element.is_final or element.is_target):
            propose_list_type(column, element)
    columns_by_name: dict[str, list[Column]] = defaultdict(list)
    for column in iter_columns(roots):
        if column.type_name != "branch" and (column.type_name or not column.is_final):
            columns_by_name[column.name].append(column)
    messages = []
    for name, columns in columns_by_name.items():
        for column in columns:
            try:
                if not column.type_name:
                    propose_scalar_type(column, has_join=len(columns) > 1 and name != ELEMENT_NAME)
            except DataError as error:
                if column.is_target:
                    raise
                is_sample_row = error.row is not None and not is_complete
                column.exclude_from_schema(f"{error}{' Rows are counted within the sample.' * is_sample_row}")
                messages.append(f"Left out {column.dotted_path!r}. {column.reason}")
        if fields := [column for column in columns if column.type_name]:
            enable_case_folding(fields)
    return messages


def mark_targets(targets: list[Column]) -> None:
    for column in targets:
        if column.type_name == "branch":
            raise make_nested_column_error(column.dotted_path, "target", column)
        if not column.type_name:
            raise DataError(f"{column.dotted_path!r} cannot be a target: {column.reason}.", field=column.dotted_path)
        column.options["mask"], column.reason = True, f"the target: {column.reason}"


def choose_time_options(roots: list[Column], cutoff: Column | None) -> Column | None:
    """Mark the cutoff, trends and causal lists. Return the cutoff, which is inferred if `cutoff` is None."""
    cutoff = cutoff or next((column for column in roots if column.options.get("cutoff")), None)
    if cutoff:
        mark_cutoff(roots, cutoff, "the cutoff")
    elif cutoff := find_named_cutoff(roots):
        mark_cutoff(roots, cutoff, "the cutoff, by its name")
    else:
        # A time that merely follows every item, such as an export date, does not say when an item was predicted.
        mark_causal_lists(roots)
        if cutoff := find_latest_root_time(roots):
            mark_cutoff(roots, cutoff, "the cutoff, since no item is dated after it")
    mark_trends(roots, has_cutoff=cutoff is not None)
    return cutoff


def finalize_branches(roots: list[Column]) -> None:
    """Give every list a field or leave it out, and disable sequence attention wherever no target needs it."""
    for branch in reversed([column for column in iter_columns(roots) if column.type_name == "branch"]):
        if not any(child.type_name for child in branch.children):
            identifier = next((child for child in branch.children if child.is_identifier), None)
            if identifier is None:
                branch.exclude_from_schema("lists with no readable values")
                continue
            identifier.propose_type("hash", "ids that rarely repeat, kept so that the list's length is an input")
        holds_target = any(child.is_target for child in branch.children)
        needs_attention = holds_target or ("causal" in branch.options and branch.contains_target)
        is_long = branch.list_lengths is not None and branch.list_lengths.max(initial=0) > MAX_ATTENTION_LENGTH
        if is_long or not needs_attention:
            branch.options["n_layers"] = 0
