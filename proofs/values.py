"""Scalar datatypes: Booleans, nulls, numeric scales, dates and elapsed times."""

from functools import partial

import numpy as np

import relflow as rf
from proofs.harness import (
    CONTROL_MIN_NRMSE,
    TEST_ROWS,
    Checks,
    Data,
    Trial,
    at_least,
    at_most,
    declare_mse_target,
    in_range,
    predict,
    register_proof,
    score_accuracy,
    score_auc,
    score_nrmse,
)

DAY = 86_400
SECOND = np.timedelta64(1, "s")
NEW_YEAR = np.datetime64("2025-01-01T00:00:00")


@register_proof("P017", "Copy a Boolean among noise fields", "AUC 1.0")
def copy_flag(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        flag = trial.sample_bernoulli(0.5, row_count)
        return {
            "flag": flag,
            "x": trial.sample_normal(row_count),
            "code": trial.rng.integers(8, size=row_count),
            "y": flag,
        }

    model = rf.Model.xs(flag=rf.Boolean, x=rf.Number, code=rf.Category, y=rf.Boolean(mask=True))
    model = trial.fit(model, sample_data, 1024)
    test = sample_data(TEST_ROWS)
    yield at_least("AUC", score_auc(model, test), 1.0)
    yield in_range("AUC with flags shuffled", score_auc(model, trial.shuffle_field(test, "flag")), 0.4, 0.6)


@register_proof("P038", "Distinguish null from 0", "accuracy 1.0")
def distinguish_null_from_zero(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        null = trial.sample_bernoulli(0.5, row_count)
        return {"x": np.ma.array(np.zeros(row_count), mask=null), "y": null}

    model = trial.fit(rf.Model.xs(x=rf.Number, y=rf.Boolean(mask=True)), sample_data, 1024)
    test = sample_data(TEST_ROWS)
    yield at_least("accuracy", score_accuracy(model, test), 1.0)
    yield in_range("nulls filled with 0", score_accuracy(model, test | {"x": test["x"].filled(0)}), 0.4, 0.6)


@register_proof("P068", "A line through Quantile input and output", "0.053")
def learn_through_quantiles(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        a = trial.rng.uniform(10, 30, row_count)
        return {"a": a, "y": 100 + 4 * a}

    model = trial.fit(rf.Model.xs(a=rf.Quantile, y=rf.Quantile(mask=True, objective="mse")), sample_data, 4096)
    test = sample_data(TEST_ROWS)
    yield at_most("nRMSE", score_nrmse(model, test), 0.053)
    yield at_least("input shuffled", score_nrmse(model, trial.shuffle_field(test, "a")), CONTROL_MIN_NRMSE)


@register_proof("P079", "Regression at four numeric scales", "1.17 to 1.33")
def learn_at_any_scale(trial: Trial) -> Checks:
    def sample_sums(offset: float, row_count: int) -> Data:
        a, b = offset + 50 * trial.sample_uniform(2, row_count)
        return {"a": a, "b": b, "median": a + b, "y": a + b + 2 * trial.sample_normal(row_count)}

    def sample_products(log_deviation: float, row_count: int) -> Data:
        a, b = np.exp(3 + 1.2 * trial.sample_normal(row_count)), np.exp(log_deviation * trial.sample_normal(row_count))
        return {"a": a, "b": b, "median": a * b**0.5, "y": a * b**0.5 * np.exp(0.3 * trial.sample_normal(row_count))}

    def score_relative_mae(model: rf.Model, data: Data) -> float:
        return np.abs(predict(model, data) - data["y"]).mean() / np.abs(data["median"] - data["y"]).mean()

    tasks = {
        "sums": (sample_sums, 0),
        "sums near 1,000": (sample_sums, 1000),
        "products": (sample_products, 1.5),
        "wide products": (sample_products, 2.5),
    }
    controls = []
    for name, (task, setting) in tasks.items():
        model = trial.fit(rf.Model.xs(a=rf.Number, b=rf.Number, y=rf.Number(mask=True)), partial(task, setting), 8192)
        test = task(setting, 4 * TEST_ROWS)
        controls.append(score_relative_mae(model, trial.shuffle_field(test, "b")))
        yield at_most(f"MAE / optimal MAE, {name}", score_relative_mae(model, test), 1.33)
    yield at_least("one input shuffled", min(controls), 2.0)


@register_proof("P042", "Business hours, from weekday and hour", "accuracy 1.0")
def learn_business_hours(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        days = np.datetime64("2025-01-01") + trial.rng.integers(364, size=row_count) * np.timedelta64(1, "D")
        hours = trial.rng.integers(24, size=row_count)
        return {"at": days + hours * np.timedelta64(3600, "s"), "y": np.is_busday(days) & (hours >= 9) & (hours < 17)}

    model = rf.Model.xs(at=rf.DateParts(dateparts=("day_of_week", "hour_of_day")), y=rf.Boolean(mask=True))
    model = trial.fit(model, sample_data, 2048)
    test = sample_data(TEST_ROWS)
    days = test["at"].astype("datetime64[D]")
    hours = test["at"] - days
    yield at_least("accuracy", score_accuracy(model, test), 1.0)
    yield at_most("days shuffled", score_accuracy(model, test | {"at": trial.shuffle_rows(days) + hours}), 0.9)
    yield at_most("hours shuffled", score_accuracy(model, test | {"at": days + trial.shuffle_rows(hours)}), 0.9)


@register_proof("P044", "Month from an unseen day of the year", "accuracy 0.944")
def learn_month_from_day(trial: Trial) -> Checks:
    days = np.arange("2021", "2024", dtype="datetime64[D]")
    odd = (days - days.astype("datetime64[M]")).astype(int) % 2 == 0

    def build_date_data(dates: np.ndarray) -> Data:
        return {"at": dates, "y": dates.astype("datetime64[M]").astype(int) % 12}

    model = rf.Model.xs(at=rf.DateParts(dateparts=("day_of_year",)), y=rf.Category(mask=True))
    model = trial.fit(model, lambda row_count: build_date_data(trial.shuffle_rows(days[odd])[:row_count]), odd.sum())
    test = build_date_data(days[~odd])
    yield at_least("accuracy", score_accuracy(model, test), 0.944)
    yield at_most("dates shuffled", score_accuracy(model, trial.shuffle_field(test, "at")), 0.2)


@register_proof("T001", "Count events in a 7-day window", "no such type", seed_count=3)
def count_recent_events(trial: Trial) -> Checks:
    def sample_data(row_count: int) -> Data:
        # Histories span 10 to 60 days, so list length is a weak predictor of the 7-day count.
        item_mask = trial.sample_item_mask(row_count, 0, 32)
        cutoff = NEW_YEAR + trial.rng.integers(365 * DAY, size=row_count) * SECOND
        ages = (trial.rng.random((row_count, 32)) * trial.rng.uniform(10, 60, (row_count, 1)) * DAY).astype(int)
        times = cutoff[:, None] - ages * SECOND
        order = times.argsort(1)
        events = {"events": np.take_along_axis(item_mask, order, 1), "events/at": np.take_along_axis(times, order, 1)}
        return events | {"now": cutoff, "y": (item_mask & (ages < 7 * DAY)).sum(1)}

    model = rf.Model.xs(now=rf.Time(cutoff=True), events=rf.Branch(at=rf.Time), y=declare_mse_target())
    model = trial.fit(model, sample_data, 4096)
    test = sample_data(TEST_ROWS)
    yield at_most("nRMSE", score_nrmse(model, test), 0.10)
    yield at_least(
        "cutoff a week later", score_nrmse(model, test | {"now": test["now"] + 7 * DAY * SECOND}), CONTROL_MIN_NRMSE
    )
