"""Detection of Booleans, numbers and delimited tags in a column of non-null strings."""

import polars as pl

BOOLEAN_PAIRS = (("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"), ("0", "1"))
TAG_SEPARATORS = "|;,"
PREFIX, SUFFIX = r"^[+-]?([$€£¥₹])", r"[0-9]\s?([$€£¥₹%])$"
# A comma that cannot be a thousands separator, or points that cannot be decimal points.
DECIMAL_COMMA = r",([0-9]{1,2}|[0-9]{4,})([^0-9]|$)|(^|[^0-9])(0|[0-9]{4,}),|\.[0-9]{3}[.,]"


def find_boolean_labels(strings: pl.Series) -> tuple[str, str] | None:
    """Return the spellings of false and true, if the strings are one such pair in any letter case."""
    spellings = {word.strip().lower(): word.strip() for word in strings.unique(maintain_order=True).head(20)}
    for false_label, true_label in BOOLEAN_PAIRS:
        if spellings.keys() == {false_label, true_label}:
            return spellings[false_label], spellings[true_label]
    return None


def find_number_pattern(strings: pl.Series) -> str:
    """Return the `Number.pattern` that the strings suggest, given that they are numerals."""
    trimmed = strings.unique(maintain_order=True).str.strip_chars()
    prefix, suffix = (next(iter(trimmed.str.extract(regex).drop_nulls()), "") for regex in (PREFIX, SUFFIX))
    # "1,234" and "1.234" fit both formats, and are read with a decimal point.
    has_decimal_comma = trimmed.str.contains(DECIMAL_COMMA).any()
    return f"{prefix}{'1.234,5' if has_decimal_comma else '1,234.5'}{suffix}"


def is_digit_code(strings: pl.Series) -> bool:
    """Whether strings of bare digits are codes, such as postal codes: all have one length, of at least 5."""
    lengths = strings.str.len_chars()
    return strings.str.contains("^[0-9]+$").all() and lengths.n_unique() == 1 and lengths[0] >= 5


def find_tag_separator(strings: pl.Series) -> str | None:
    """Return the separator, if the strings are varying combinations of short tags, such as "red|blue"."""
    distinct = strings.unique()
    for separator in TAG_SEPARATORS:
        if distinct.str.contains(separator, literal=True).sum() < max(2, len(distinct) / 4):
            continue
        tag_lists = distinct.str.split(separator)
        tags = (
            pl.DataFrame({"tag": tag_lists})
            .with_columns(position=pl.int_ranges(pl.col("tag").list.len()))
            .explode("tag", "position")
            .group_by(pl.col("tag").str.strip_chars())
            .agg(pl.len(), pl.col("position").n_unique())
        )
        are_short = (tags["tag"].str.count_matches(r"\S+") <= 4).sum() >= 0.9 * len(tags)
        are_reused = len(tags) <= len(distinct) and tags["len"].filter(tags["len"] > 1).sum() >= tags["len"].sum() / 2
        # In "Lyon, France" or "Doe, Jane", each part keeps its position.
        is_unordered = tag_lists.list.len().n_unique() > 1 or (tags["position"] > 1).sum() >= len(tags) / 4
        if are_short and are_reused and is_unordered:
            return separator
    return None
