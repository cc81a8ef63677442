"""Time each public call on unusual schemas, at one record count and at ten times that count.

    python benchmarks/calls.py [SCHEMA ...] [--records 1000]

Each cell gives the seconds at the larger count, and their ratio to those at the smaller. A ratio well above 10
indicates superlinear running time.
"""

import warnings

import numpy as np
import pyarrow as pa
from common import create_parser, declare_fields, generate_records, measure_seconds

import relflow as rf

ITEM_FIELDS = {"at": "DateParts", "amount": "Number", "location": "Category"}


def build_nested_fields(depth: int, length: int) -> dict:
    if depth == 0:
        return ITEM_FIELDS
    return ITEM_FIELDS | {"inner": {"length": length, "fields": build_nested_fields(depth - 1, length)}}


def nullify_lists(table: pa.Table) -> pa.Table:
    """Replace 90% of the lists in column `inner` with null."""
    indices = np.arange(len(table))
    return table.set_column(3, "inner", table["inner"].take(pa.array(indices, mask=indices % 10 > 0)))


def add_masks(model: rf.Model) -> None:
    masks = (rf.Mask(rate=0.3, reconstruct=True), rf.Mask(rate=0.2, skip=True))
    model.update(rf.where("name").is_in(ITEM_FIELDS), mask=masks)


# name: (fields, preset, function that edits the model, function that transforms the table)
SCHEMAS = {
    "usual": (build_nested_fields(1, 64), "xs", None, None),
    "deep": (build_nested_fields(5, 8), "xs", None, None),
    "wide": ({f"x{i}": "Number" if i % 2 else "Category" for i in range(200)}, "xs", None, None),
    "empty": (build_nested_fields(1, 64), "xs", None, nullify_lists),
    "masked": (build_nested_fields(1, 64), "xs", add_masks, None),
    "unreduced": (build_nested_fields(1, 32), "xs", lambda model: model.update("/inner", reduction=None), None),
    "causal": (build_nested_fields(1, 64), "xs", lambda model: model.update("/inner", causal=True), None),
    "md": (build_nested_fields(1, 16), "md", None, None),
}


def measure_calls(schema_name: str, record_count: int) -> dict[str, float]:
    fields, preset, edit_model, transform_table = SCHEMAS[schema_name]
    fields = fields | {"y": "Boolean"}
    table = pa.Table.from_struct_array(generate_records(fields, record_count, np.random.default_rng(0)))
    table = transform_table(table) if transform_table else table
    model = getattr(rf.Model, preset)(fields=declare_fields(fields, "y"))
    if edit_model:
        edit_model(model)
    dicts, frame = table.to_pylist(), table.to_pandas()
    calls = {
        "fit": lambda: model.fit(table, max_epochs=1, batch_size=128, verbose=False),
        "predict": lambda: model.predict(table),
        "flat": lambda: model.predict(table, flat=True),
        "dicts": lambda: model.predict(dicts),
        "pandas": lambda: model.predict(frame),
        "embed": lambda: model.embed(table),
        "validate": lambda: model.validate(table, verbose=False),
        "evaluate": lambda: model.evaluate(table),
        "importance": lambda: model.importance(table),
        "surprise": lambda: model.surprise(table),
        "infer": lambda: rf.infer(table, target="y"),
    }
    return {name: measure_seconds(function) for name, function in calls.items()}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("schemas", nargs="*", choices=SCHEMAS, help="default: all")
    parser.add_argument("--records", type=int, default=1000, help="the smaller record count (default: 1000)")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    measure_calls("usual", 100)  # Excludes import time from the measurements.
    for name in arguments.schemas or SCHEMAS:
        small, large = measure_calls(name, arguments.records), measure_calls(name, 10 * arguments.records)
        cells = (f"{call} {large[call]:.2f} ({large[call] / small[call]:.0f}x)" for call in large)
        print(name.ljust(10), *cells, sep="  ", flush=True)


if __name__ == "__main__":
    main()
