"""What a fit prints: the data summary, the progress bar and the metrics."""

import time
from collections.abc import Mapping, Sequence

lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from relflow.datatypes.base import Datatype
from relflow.encoding.statistics import StatisticsPass
from relflow.schema.address import ROOT
from relflow.schema.masks import Stage, ValueState
from relflow.serialization.model_state import ModelState

MAX_ENTRIES = 6
MAIN_METRICS = ("auc.content", "accuracy.content", "mae.content")
REDRAW_SECONDS = 0.2


def join_entries(entries: list[str]) -> str:
    omitted_count = len(entries) - MAX_ENTRIES
    return ", ".join(entries[:MAX_ENTRIES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def format_record_counts(train_count: int, validation_count: int, split_method: str, zero_weight_count: int) -> str:
    text = f"Records: {train_count:,} to train, {f'{validation_count:,}' if validation_count else 'none'} to validate"
    text += f" (held out {split_method})" if split_method else ""
    return text + (f", {zero_weight_count:,} left out for a weight of 0" if zero_weight_count else "")


def format_field_summary(scan: StatisticsPass) -> str:
    """Return indented lines, each preceded by a line break."""
    read_plan, counts = scan.read_plan, scan.counts
    lines = []
    for address in read_plan.schema.branches:
        if address != ROOT and address in read_plan.branches:
            branch_counts = counts[address]
            cut = f", {branch_counts['cut']:,} items cut" if branch_counts["cut"] else ""
            mean_length = branch_counts["items"] / max(branch_counts["lists"], 1)
            lines.append(f"{address}: {mean_length:.1f} items a list, at most {branch_counts['longest']:,}{cut}")
    targets = read_plan.schema.objectives[:MAX_ENTRIES]
    for address in targets:
        value_count, null_count = counts[address][ValueState.valued], counts[address][ValueState.null]
        state = read_plan.field_stats[address].state
        notes = [
            f"{value_count:,} values",
            read_plan.leaves[address].describe_target(state) if value_count else "",
            f"{null_count:,} null" if null_count else "",
        ]
        lines.append(f"Target {address}: {', '.join(filter(None, notes))}")
    null_fractions = {
        address: counts[address][ValueState.null] / counts[address.parent]["items"]
        for address in read_plan.leaves
        if address not in targets and counts[address][ValueState.null]
    }
    if null_fractions:
        ranked = sorted(null_fractions.items(), key=lambda pair: -pair[1])
        lines.append("Nulls: " + join_entries([f"{address} {fraction:.1%}" for address, fraction in ranked]))
    unusable_counts = {name: counts[name]["infinite"] + counts[name][ValueState.other] for name in read_plan.leaves}
    if entries := [f"{count:,} in {address}" for address, count in unusable_counts.items() if count]:
        lines.append(f"Infinite or unusable values: {join_entries(entries)}")
    hidden_counts = {address: counts[address]["hidden_times"] for address in read_plan.leaves}
    if entries := [f"{count:,} in {address}" for address, count in hidden_counts.items() if count]:
        lines.append(f"Times hidden for being after the cutoff (Time(future=True) keeps them): {join_entries(entries)}")
    return "".join(f"\n  {line}" for line in lines)


def format_metrics(metrics: Mapping[str, float], model_state: ModelState, stage: Stage) -> str:
    """Return the loss, and the main metric of each target."""
    entries = [f"loss {value:.4f}" for key, value in metrics.items() if key == f"loss/{stage}"]
    for address in model_state.schema.objectives:
        leaf, prefix = model_state.schema.active_leaves[address], f".{address.dotted}/{stage}."
        values = {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}
        state = model_state.field_stats[address].state
        own_name = leaf.get_headline_metric(state) if isinstance(leaf, Datatype) else None
        candidates = own_name, *(name for name in values if name.startswith("ndcg@")), *MAIN_METRICS
        if name := next((name for name in candidates if name in values), None):
            entries.append(f"{address.dotted} {name.removesuffix('.content')} {values[name]:.4g}")
    return join_entries(entries)


class ProgressBar:
    """One line for the whole fit. It appears at the first update, if `is_enabled`."""

    def __init__(self) -> None:
        self.is_enabled = False
        self.progress: Progress | None = None
        self.redraw_time = 0.0

    def update(self, epoch: int, completed: int, total: int, history: Sequence[Mapping[str, float]]) -> None:
        if not self.is_enabled or (time.monotonic() < self.redraw_time and completed < total):
            return
        if self.progress is None:
            columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
            self.progress = Progress(*columns, auto_refresh=False)
            self.progress.add_task("", total=None)
            self.progress.start()
        self.redraw_time = time.monotonic() + REDRAW_SECONDS
        loss = history[-1].get("loss/validate") if history else None
        text = f"Epoch {epoch + 1}" + ("" if loss is None else f", validation loss {loss:.4f}")
        self.progress.update(
            self.progress.task_ids[0], description=text, completed=completed, total=total, refresh=True
        )

    def close(self) -> None:
        if self.progress is not None:
            self.progress.stop()
