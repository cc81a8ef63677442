"""Tests of whether a parent's column is a function of the complete history of its child rows."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from relflow.pipeline.databases.history_sample import (
    MAX_CLASSES,
    History,
    compute_ranks,
    convert_to_numbers,
    encode_values,
)
from relflow.pipeline.databases.names import Words, make_vocabulary, split_words
from relflow.pipeline.databases.time_inference import DAY_SECONDS

MIN_ROWS = 10
LIFETIME_WORDS = make_vocabulary("lifetime ltv clv cltv cumulative alltime ytd reputation karma")
TOTAL_WORDS = make_vocabulary("total count num n number sum")


def iter_classes(values: pl.Series) -> Iterator[np.ndarray]:
    """Yield masks of a column's nulls, and of each value if there are few, or else of its most frequent value."""
    codes = encode_values(values)
    distinct, counts = np.unique(codes, return_counts=True)
    if len(distinct) > MAX_CLASSES:
        yield values.is_null().to_numpy()
        distinct = distinct[[counts.argmax()]]
    yield from (codes == code for code in distinct)


def iter_flags(values: pl.Series, is_status: bool, is_measure: bool) -> Iterator[np.ndarray]:
    """Yield the masks that may record an event. A label such as a plan may instead decide whether it can occur."""
    if is_status or is_measure or values.dtype == pl.Boolean:
        yield from iter_classes(values)
    else:
        yield values.is_null().to_numpy()


def is_threshold(scores: np.ndarray, is_member: np.ndarray, resolution: float) -> bool:
    """Return whether a cut through a dense part of `scores` separates a class exactly.

    A class that causes the scores either overlaps the others or leaves a gap.
    """
    lower, upper = sorted((np.sort(scores[is_member]), np.sort(scores[~is_member])), key=np.mean)
    spacing = min(np.diff(lower[-MIN_ROWS:]).mean(), np.diff(upper[:MIN_ROWS]).mean())
    return bool(0 < upper[0] - lower[-1] <= max(8 * spacing, resolution))


def compute_auc(scores: np.ndarray, is_positive: np.ndarray, *, two_sided: bool = False) -> float:
    positive_count, negative_count = int(is_positive.sum()), int((~is_positive).sum())
    if not positive_count or not negative_count:
        return 0.5
    auc = float(compute_ranks(scores)[is_positive].mean() - (positive_count + 1) / 2) / negative_count
    return max(auc, 1 - auc) if two_sided else auc


def compute_correlation(left: np.ndarray, right: np.ndarray) -> float:
    if len(left) < MIN_ROWS or np.ptp(left) == 0 or np.ptp(right) == 0:
        return 0.0
    return float(np.corrcoef(left, right)[0, 1])


def compute_rank_correlation(left: np.ndarray, right: np.ndarray) -> float:
    return compute_correlation(compute_ranks(left), compute_ranks(right))


def is_usually_true(matches: np.ndarray, share: float) -> bool:
    return len(matches) >= MIN_ROWS and bool(matches.mean() >= share)


def match_newest_value(values: pl.Series, history: History) -> str | None:
    """Compare a column with the child's values, on the parents whose newest value differs from their oldest."""
    codes, is_present = encode_values(values), values.is_not_null().to_numpy() & history.has_rows
    for name, child_codes in history.codes.items():
        newest = child_codes[history.last_rows]
        has_changed = is_present & (newest != child_codes[history.first_rows])
        # A column that holds each parent's usual value equals the newest one too, but also the one before it.
        has_just_changed = has_changed & (newest != child_codes[history.last_rows - 1])
        if all(is_usually_true((codes == newest)[rows], 0.8) for rows in (has_changed, has_just_changed)):
            return f"equals {name} of the newest row of {history.label}"
    if (key := history.table.primary_key) in history.codes:
        match_counts = history.sum_by_parent(history.codes[key] == codes[history.parent_index])
        if is_usually_true(match_counts[is_present] > 0, 0.9):
            return f"refers to one of its own later rows of {history.label}"
    return None


def fit_residuals(design: np.ndarray, target: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the slopes and the absolute residuals of a weighted linear regression with an intercept."""
    design = np.column_stack([design, np.ones(len(design))])
    weighted = design * weights[:, None]
    coefficients = np.linalg.lstsq(weighted.T @ design, weighted.T @ target, rcond=1e-13)[0]
    return coefficients[:-1], np.abs(target - design @ coefficients)


def is_set_without_rows(values: pl.Series, history: History) -> bool:
    """Return whether a column varies among parents that have no rows, as an amount that is paid later does."""
    childless = values.filter(~history.has_rows)
    codes = encode_values(childless.fill_null(0) if values.dtype.is_numeric() else childless)
    return len(codes) >= MIN_ROWS / 2 and bool(np.unique(codes, return_counts=True)[1].max() < 0.7 * len(codes))


def match_total(numbers: np.ndarray, history: History) -> str | None:
    """Match a column with a count or a sum more closely than any cause of the rows could.

    An attribute that drives the rate of events, such as a store's size, predicts their count only up to Poisson
    noise. A residual far below that noise means that the column was computed from the rows.
    """
    is_used = history.has_rows & ~np.isnan(numbers)
    target, counts = numbers[is_used], history.counts[is_used]
    is_informative = counts > 1
    if is_informative.sum() < MIN_ROWS:
        return None
    spread = np.abs(target - np.median(target[is_informative]))[is_informative].mean()
    # The parents with the newest rows have incomplete histories, which a planned total would not match.
    first_times = history.first_times[is_used]
    is_recent = first_times >= np.quantile(first_times, 0.9)
    for aggregates in history.aggregates:
        sums, variances = aggregates.sums[is_used], aggregates.variances[is_used]
        if sums.shape[1] * 4 > is_informative.sum():
            continue
        slopes, residuals = fit_residuals(sums, target, 1 / counts)
        error = residuals[is_informative].mean()
        if not error < 0.25 * spread:
            continue
        noise = np.sqrt(variances @ slopes**2)
        if error > 0.25 * noise[is_informative].mean() or residuals[is_recent].mean() > 0.25 * noise.mean():
            continue
        # An attribute that fixes the rows, such as a price or a delivery frequency, also fits part of the history.
        first_values = None if aggregates.first_values is None else aggregates.first_values[:, None]
        partial_errors = [
            fit_residuals(design[is_used], target, 1 / counts)[1][is_informative].mean()
            for design in (first_values, aggregates.early_sums)
            if design is not None
        ]
        if all(partial_error > 2 * error + 1e-6 * spread for partial_error in partial_errors):
            return f"tracks {aggregates.description}"
    return None


def match_monotonic(values: pl.Series, is_measure: bool, history: History) -> str | None:
    """Match a column with a monotonic function of a count or a sum, such as its logarithm or a loyalty tier.

    Split each history in two halves. A cause of the rows explains at most the correlation between the halves,
    whereas a function of their sum leaves only half as much unexplained.
    """
    classes = [mask for mask in iter_classes(values) if min(mask.sum(), (~mask).sum()) >= 3 * MIN_ROWS]
    numbers = convert_to_numbers(values) if is_measure else np.full(len(values), np.nan)
    is_used = history.has_rows & ~np.isnan(numbers)
    ranks = compute_ranks(numbers[is_used]) if is_used.sum() >= 5 * MIN_ROWS else None
    for aggregates in history.aggregates:
        totals, half = aggregates.sums[:, 0], aggregates.half_sums
        if half is None or aggregates.early_sums is None:
            continue
        for is_member in classes:
            # A threshold at zero is a test of existence.
            if (
                max(totals[is_member].min(), totals[~is_member].min()) > 1
                and is_threshold(totals, is_member, 1)
                and all(
                    compute_auc(part, is_member, two_sided=True) < 0.98 for part in (half, aggregates.early_sums[:, 0])
                )
            ):
                return f"is determined by a threshold on {aggregates.description}"
        if ranks is not None and abs(total := compute_correlation(ranks, aggregates.ranks[is_used])) >= 0.97:
            first, second = (compute_ranks(part[is_used]) for part in (half, totals - half))
            explained = compute_correlation(ranks, first) * compute_correlation(ranks, second)
            early = compute_rank_correlation(ranks, aggregates.early_sums[is_used, 0])
            if (
                1 - explained < 0.7 * (1 - compute_correlation(first, second))
                and 1 - abs(early) > 3 * (1 - abs(total)) + 0.01
            ):
                return f"tracks {aggregates.description}"
    return None


def match_statistic(numbers: np.ndarray, history: History) -> str | None:
    """Match a column with the mean, maximum or minimum of a child's column, or with the share of one of its values."""
    is_used = ~np.isnan(numbers) & (history.counts > 1)
    decimals = next((count for count in range(6) if np.allclose(numbers[is_used], numbers[is_used].round(count))), 6)
    tolerance = 0.51 * 10.0**-decimals + 1e-6 * np.abs(numbers)
    for name in history.classes:
        counts = np.maximum(history.counts, 1)[:, None]
        for shares in (history.class_counts[name] / counts).T:
            is_informative = is_used & (np.sqrt(shares * (1 - shares) / counts[:, 0]) > tolerance)
            if is_usually_true((np.abs(numbers - shares) <= tolerance)[is_informative], 0.9):
                return f"equals the share of rows of {history.label} with a certain {name}"
    for name, values in history.numbers.items():
        is_known = ~np.isnan(values)
        counts = np.maximum(history.sum_by_parent(is_known), 1)
        means = history.sum_by_parent(np.nan_to_num(values)) / counts
        variances = history.sum_by_parent(np.nan_to_num(values - means[history.parent_index]) ** 2) / counts
        # The expected value of the rows differs from their mean by about one standard error.
        is_informative = is_used & (np.sqrt(variances / counts) > tolerance)
        if is_usually_true((np.abs(numbers - means) <= tolerance)[is_informative], 0.9):
            return f"equals the mean of {name} in {history.label}"
        for statistic, function in (("maximum", np.fmax), ("minimum", np.fmin)):
            extremes = np.full(history.parent_count, np.nan)
            extremes[history.has_rows] = function.reduceat(values, history.first_rows[history.has_rows])
            is_informative = is_used & (np.abs(extremes - values[history.first_rows]) > 2 * tolerance)
            if is_usually_true((np.abs(numbers - extremes) <= tolerance)[is_informative], 0.9):
                # A limit, such as a list price, is reached by many rows.
                reach_counts = history.sum_by_parent(values == extremes[history.parent_index])
                if np.median(reach_counts[is_informative]) == 1 or len(np.unique(values)) <= MAX_CLASSES:
                    return f"equals the {statistic} of {name} in {history.label}"
    return None


def match_named_total(numbers: np.ndarray, words: Words, history: History) -> str | None:
    """Match a column that is named like a lifetime total, whose source rows may be partly missing from the data."""
    child_words = set(split_words(history.label)[:1]) | set(split_words(history.table.name))
    if LIFETIME_WORDS.intersection(words) or (TOTAL_WORDS.intersection(words) and child_words.intersection(words)):
        numbers = np.nan_to_num(numbers)
        for aggregates in history.aggregates:
            if aggregates.sums.shape[1] == 1 and compute_rank_correlation(numbers, aggregates.sums[:, 0]) >= 0.6:
                return f"is named like a total, and correlates with {aggregates.description}"
    return None


def match_recency(values: pl.Series, is_status: bool, is_measure: bool, history: History) -> str | None:
    """Match a column with the time of the newest child row, where the time of the oldest does not explain it."""
    values, last_times = values.filter(history.has_rows), history.last_times[history.has_rows]
    first_times = history.first_times[history.has_rows]
    if is_measure:
        is_known = ~np.isnan(numbers := convert_to_numbers(values))
        last, first = (abs(compute_rank_correlation(numbers[is_known], t[is_known])) for t in (last_times, first_times))
        if last >= 0.98 and 1 - first > 5 * (1 - last) + 0.01:
            return f"tracks the time since the newest row of {history.label}"
    for is_member in iter_classes(values):
        if min(is_member.sum(), (~is_member).sum()) >= MIN_ROWS:
            last = compute_auc(last_times, is_member, two_sided=True)
            is_match = last >= 0.85 and (is_status or is_threshold(last_times, is_member, DAY_SECONDS))
            if is_match and compute_auc(first_times, is_member, two_sided=True) < last - 0.05:
                return f"is determined by the time of the newest row of {history.label}"
    return None


def match_existence(flags: Iterator[np.ndarray], history: History) -> str | None:
    """Match a flag, or a column's nulls, with whether a parent has any child row, or any of one class."""
    conditions = {"": history.has_rows[:, None]}
    for name, classes in history.classes.items():
        exists = history.class_counts[name] > 0
        # A class that the first row always has is a copy of the parent's attribute.
        first_counts = np.bincount(classes[history.first_rows[history.has_rows]], minlength=exists.shape[1])
        conditions[f" with a certain {name}"] = exists[:, first_counts < 0.9 * exists.sum(0)]
    for is_member in flags:
        if min(is_member.sum(), (~is_member).sum()) >= MIN_ROWS:
            for suffix, exists in conditions.items():
                if (np.abs(exists[is_member].mean(0) - exists[~is_member].mean(0)) >= 0.995).any():
                    return f"is determined by whether {history.label} has a later row{suffix}"
    return None


def explain_by_history(
    values: pl.Series, words: Words, is_status: bool, is_measure: bool, history: History
) -> str | None:
    """Return how a parent's column depends on its complete history in one table, or None."""
    values = values.head(history.parent_count)
    is_measure = is_measure and values.dtype.is_numeric()
    is_total = not is_set_without_rows(values, history)
    reason = None
    if is_measure:
        numbers = convert_to_numbers(values)
        reason = (
            (match_total(numbers, history) if is_total else None)
            or match_statistic(numbers, history)
            or match_named_total(numbers, words, history)
        )
    return (
        reason
        or match_newest_value(values, history)
        or match_recency(values, is_status, is_measure, history)
        or match_existence(iter_flags(values, is_status, is_measure), history)
        or (match_monotonic(values, is_measure, history) if is_total else None)
    )
