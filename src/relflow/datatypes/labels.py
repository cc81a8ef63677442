"""Label equality, which vocabularies, hashes and joins share."""

import datetime
import unicodedata
from decimal import Decimal

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from relflow.datatypes.base import is_number, is_text

type Label = str | int | float | Decimal | bool | bytes | datetime.date

BINARY_TESTS = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary)
# A field's labels all belong to one family.
LABEL_FAMILIES = {
    "strings": is_text,
    "numbers": is_number,
    "Booleans": pa.types.is_boolean,
    "bytes": lambda dtype: any(test(dtype) for test in BINARY_TESTS),
    "dates": pa.types.is_date,
}
NO_BREAK_SPACES = str.maketrans("\u00a0\u202f", "  ")


def get_label_family(dtype: pa.DataType) -> str:
    return next((name for name, test in LABEL_FAMILIES.items() if test(dtype)), str(dtype))


def normalize_unicode(text: str) -> str:
    """Return `text` in Unicode form NFC, with ordinary spaces for no-break spaces."""
    return text if text.isascii() else unicodedata.normalize("NFC", text).translate(NO_BREAK_SPACES)


def normalize_decimal(value: Decimal) -> int | float | Decimal:
    """Return the integer or float with the same digits, or else `value` without trailing zeros."""
    if value == int(value):
        return int(value)
    return float(value) if Decimal(repr(float(value))) == value else Decimal(format(value, "f").rstrip("0"))


def to_python_labels(values: pa.Array) -> list[Label]:
    """Convert values with no nulls to Python objects that are equal if the labels are."""
    if pa.types.is_decimal(values.type):
        return [normalize_decimal(value) for value in values.to_pylist()]
    if pa.types.is_date64(values.type):
        values = values.cast(pa.date32(), safe=False)
    labels: list[Label] = values.to_numpy(zero_copy_only=False).tolist()
    return labels


def factorize_labels(values: pa.Array) -> tuple[np.ndarray, list[Label]]:
    """Return the index [N] of each value among the distinct labels, and those labels."""
    if values.type in (pa.float16(), pa.float32()):
        values = values.cast(pa.float32()).cast(pa.string()).cast(pa.float64())  # 0.1 is one label in every width.
    encoded = values.dictionary_encode()
    return encoded.indices.to_numpy(), to_python_labels(encoded.dictionary)


def hash_label(label: Label) -> int:
    """Return a 64-bit hash below -1 that is the same in every process, library version and numeric type."""
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    data = label if isinstance(label, bytes) else str(label).encode()
    return -2 - (xxh3_64_intdigest(data) >> 2)


def append_labels(labels: pa.Array | None, new_labels: list[Label], dtype: pa.DataType) -> pa.Array:
    """Return `labels` followed by `new_labels`, which were read from `dtype`. Numbers are widened only to fit."""
    if labels is None:
        if pa.types.is_decimal(dtype):
            return pa.array([Decimal(str(label)) for label in new_labels], dtype)
        return pa.array(new_labels, dtype if is_text(dtype) or pa.types.is_integer(dtype) else None)
    if not is_number(labels.type):
        return pa.concat_arrays([labels, pa.array(new_labels, labels.type)])
    numerals = pa.array([str(label).removesuffix(".0") for label in new_labels], pa.string())
    try:
        appended = numerals.cast(labels.type)
        if to_python_labels(appended) == new_labels:
            return pa.concat_arrays([labels, appended])
    except pa.ArrowInvalid:
        pass
    combined = to_python_labels(labels) + new_labels
    if all(isinstance(label, int) and abs(label) < 2**63 for label in combined):
        return pa.array(combined, pa.int64())
    if all(isinstance(label, float) or (isinstance(label, int) and abs(label) < 2**53) for label in combined):
        return pa.array(combined, pa.float64())
    return pa.array([Decimal(str(label)) for label in combined])
