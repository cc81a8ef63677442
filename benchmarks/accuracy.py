"""Fit each task with default settings, and print a Markdown table of its score against a LightGBM baseline.

    python benchmarks/accuracy.py TASK_DIRECTORY... [--split test] [--seed 0 --seed 1] [--infer]

A lead is the improvement on the baseline, in standard errors of the baseline's test score. The CPU ratio is the CPU
time of fitting and predicting over the baseline's stored time, so it is meaningful only on comparable hardware.

A task directory contains train.parquet, validate.parquet, test.parquet and task.json. task.json has `target`,
`metric` ("auc", "accuracy", "mae" or "map@K") and `baselines.test_standard_error`. There are two formats.

Nested task: each Parquet row is one nested record, fitted by `rf.fit`. task.json also has
    fields      {name: datatype name, or {"length": n, "fields": {...}} for a list}. Other columns are dropped.
                A `target` inside a list has a dotted name.
    baselines   lightgbm_aggregates (test score), lightgbm_aggregates_validate, lightgbm_aggregates_seconds

Database task, at DATABASE/tasks/NAME: each Parquet row has the entity's keys, `as_of` and the target, and is fitted by
`rf.Pipeline`. The table also gives the lead of each ensemble member alone. task.json also has
    entity_columns    {key column: table name}
    horizon_seconds   the length of the label window
    history_until     optional ISO timestamp; rows from that time on are removed from the database
    item_table, event_table, exclude_seen    for "map@K", whose target is a list of item keys
    baselines         lightgbm (test score), lightgbm_validate, cpu_seconds
DATABASE contains TABLE.parquet for each table, and database.json, whose `tables` maps each table name to
    primary_key, time_column    a column name, or null
    foreign_keys                {column: table name}
    categorical, text, future   lists of columns: integer codes; free text, which is dropped because the baseline
                                does not read it; and (optional) timestamps that are known in advance
"""

import os
import statistics
import sys
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from common import create_parser, declare_fields, print_table_header, print_table_row, read_json
from sklearn.metrics import accuracy_score, mean_absolute_error, roc_auc_score

import relflow as rf

ENSEMBLE_MEMBERS = ("network", "trees")
METRIC_FUNCTIONS = {"auc": roc_auc_score, "accuracy": accuracy_score, "mae": mean_absolute_error}


@dataclass
class FitResult:
    score: float
    cpu_seconds: float
    member_scores: dict[str, float] = field(default_factory=dict)


def read_cpu_seconds() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def parse_top_k(metric: str) -> int | None:
    """Return K for "map@K", and None for other metrics."""
    return int(metric.removeprefix("map@")) if metric.startswith("map@") else None


def compute_average_precision(relevant_items: list, ranked_items: list, top_k: int) -> float:
    """Return AP@K, normalized by min(K, number of relevant items). A repeated item counts once."""
    remaining, hit_count, precision_sum = set(relevant_items), 0, 0.0
    for rank, item in enumerate(ranked_items[:top_k], start=1):
        if item in remaining:
            remaining.remove(item)
            hit_count += 1
            precision_sum += hit_count / rank
    return precision_sum / min(top_k, len(relevant_items))


def score_predictions(metric: str, labels: pl.Series, predictions: pa.Table) -> float:
    """Score flat `predictions`, whose columns are named after `labels`."""
    predicted = predictions[f"{labels.name}_probability" if metric == "auc" else labels.name].to_pylist()
    if top_k := parse_top_k(metric):
        pairs = zip(labels.to_list(), predicted, strict=True)
        return statistics.fmean(compute_average_precision(relevant, ranked, top_k) for relevant, ranked in pairs)
    return float(METRIC_FUNCTIONS[metric](labels.to_list(), predicted))


def fit_nested_task(directory: Path, config: dict, split: str, seed: int, declare_schema: bool) -> FitResult:
    train, validate, records = (
        pq.read_table(directory / f"{name}.parquet", columns=list(config["fields"]))
        for name in ("train", "validate", split)
    )
    target_path = config["target"].split(".")
    start = read_cpu_seconds()
    if declare_schema:
        model = rf.Model.xs(fields=declare_fields(config["fields"], config["target"]))
        model.fit(train, validate=validate, seed=seed, verbose=False)
    else:
        model = rf.fit(train, target="/" + "/".join(target_path), validate=validate, seed=seed, verbose=False)
    predictions = model.predict(records, flat=True)
    cpu_seconds = read_cpu_seconds() - start
    labels = records[target_path[0]].combine_chunks()
    for name in target_path[1:]:
        labels = labels.flatten().field(name)
    return FitResult(score_predictions(config["metric"], pl.Series(target_path[-1], labels), predictions), cpu_seconds)


def read_database(directory: Path, history_until: str | None, infer_keys: bool) -> rf.Database:
    frames, tables = {}, {}
    for name, config in read_json(directory / "database.json")["tables"].items():
        frame, time_column = pl.scan_parquet(directory / f"{name}.parquet").drop(config["text"]), config["time_column"]
        if time_column and history_until:
            frame = frame.filter(pl.col(time_column) < datetime.fromisoformat(history_until))
        frames[name] = frame.collect()
        tables[name] = rf.Table(
            frames[name],
            primary_key=config["primary_key"],
            foreign_keys=config["foreign_keys"],
            time=False if time_column is None else time_column,
            future=tuple(config.get("future", ())),
            types=dict.fromkeys(config["categorical"], rf.Category),
        )
    return rf.Database.infer(frames) if infer_keys else rf.Database(tables)


def declare_task(config: dict) -> rf.Task:
    entity, target, horizon = config["entity_columns"], config["target"], f"{config['horizon_seconds']}s"
    if top_k := parse_top_k(config["metric"]):
        items, events, exclude_seen = config["item_table"], config["event_table"], config["exclude_seen"]
        return rf.Task(entity, target, horizon, items=items, events=events, top_k=top_k, exclude_seen=exclude_seen)
    return rf.Task(entity, target, horizon, metric=config["metric"])


def fit_database_task(directory: Path, config: dict, split: str, seed: int, infer_keys: bool) -> FitResult:
    train, validate = (pl.read_parquet(directory / f"{name}.parquet") for name in ("train", "validate"))
    rows = pl.read_parquet(directory / f"{split}.parquet")
    labels = rows.drop_in_place(config["target"])
    start = read_cpu_seconds()
    database = read_database(directory.parents[1], config.get("history_until"), infer_keys)
    # With refit=False the validation rows serve only for early stopping and model selection, as for the baseline.
    pipeline = rf.Pipeline(declare_task(config)).fit(database, train, validate, refit=False, seed=seed, verbose=False)
    predictions = pipeline.predict(database, rows)
    cpu_seconds = read_cpu_seconds() - start
    result = FitResult(score_predictions(config["metric"], labels, predictions), cpu_seconds)
    for member in ENSEMBLE_MEMBERS:
        try:
            predictions = pipeline.predict(database, rows, members=[member])
        except ValueError as error:
            print(f"{directory.name} has no score for members=[{member!r}]: {error}", file=sys.stderr)
        else:
            result.member_scores[member] = score_predictions(config["metric"], labels, predictions)
    return result


def is_database_task(config: dict) -> bool:
    return "entity_columns" in config


def summarize_results(config: dict, split: str, results: list[FitResult]) -> dict[str, float]:
    """Return a task's table cells, averaged over seeds. A member that any seed lacks has a lead of NaN."""
    baselines = config["baselines"]
    prefix = "lightgbm" if is_database_task(config) else "lightgbm_aggregates"
    baseline_score = baselines[prefix if split == "test" else f"{prefix}_validate"]
    baseline_seconds = baselines["cpu_seconds" if is_database_task(config) else f"{prefix}_seconds"]

    def compute_lead(scores: list[float]) -> float:
        direction = -1 if config["metric"] == "mae" else 1
        return direction * (np.mean(scores) - baseline_score) / baselines["test_standard_error"]

    scores = [result.score for result in results]
    return {
        "score": np.mean(scores),
        "baseline": baseline_score,
        "ensemble": compute_lead(scores),
        "cpu_ratio": np.mean([result.cpu_seconds for result in results]) / baseline_seconds,
    } | {name: compute_lead([run.member_scores.get(name, np.nan) for run in results]) for name in ENSEMBLE_MEMBERS}


def format_lead(lead: float) -> str:
    return "n/a" if np.isnan(lead) else f"{lead:+.2f}"


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directories", nargs="+", type=Path, metavar="TASK_DIRECTORY")
    parser.add_argument("--split", choices=("validate", "test"), default="validate", help="default: validate")
    parser.add_argument("--seed", type=int, action="append", help="repeat to average several fits (default: 0)")
    parser.add_argument("--infer", action="store_true", help="database tasks: infer keys and time columns")
    parser.add_argument("--declare", action="store_true", help="nested tasks: declare the schema from `fields`")
    arguments = parser.parse_args()
    configs = {directory.resolve(): read_json(directory / "task.json") for directory in arguments.directories}
    members = ENSEMBLE_MEMBERS if any(map(is_database_task, configs.values())) else ()
    lead_names, summaries = ("ensemble", *members), []

    member_titles = (f"Lead, {member} only" for member in members)
    print_table_header("Task", "Metric", f"Score ({arguments.split})", "LightGBM", "Lead", *member_titles, "CPU ratio")
    for directory, config in configs.items():
        fit_task, option = (
            (fit_database_task, arguments.infer) if is_database_task(config) else (fit_nested_task, arguments.declare)
        )
        results = [fit_task(directory, config, arguments.split, seed, option) for seed in arguments.seed or [0]]
        summaries.append(summary := summarize_results(config, arguments.split, results))
        scores = (f"{summary[name]:.4g}" for name in ("score", "baseline"))
        leads = (format_lead(summary[name]) for name in lead_names)
        print_table_row(directory.name, config["metric"], *scores, *leads, f"{summary['cpu_ratio']:.2f}")
    mean_leads = (format_lead(np.mean([summary[name] for summary in summaries])) for name in lead_names)
    mean_cpu_ratio = statistics.geometric_mean(summary["cpu_ratio"] for summary in summaries)
    print_table_row("Mean (geometric for CPU)", "", "", "", *mean_leads, f"{mean_cpu_ratio:.2f}")


if __name__ == "__main__":
    main()
