"""`Model.evaluate`: scoring a model and a constant baseline on labeled records."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from relflow.datatypes.base import Datatype
from relflow.datatypes.capabilities import BinaryType, ClassifierType, ScalarType
from relflow.datatypes.metrics import compute_top_k_hits, compute_weighted_mean
from relflow.datatypes.stats import DatatypeState
from relflow.encoding.record_sample import RecordSample
from relflow.encoding.records import get_record_indices
from relflow.errors import DataError
from relflow.evaluation import html_report
from relflow.evaluation.drift import DriftAccumulator
from relflow.evaluation.estimates import Slices, TargetScores, check_slice_name, iter_slices, read_slice_values
from relflow.evaluation.importance import rank_fields
from relflow.evaluation.inputs import iter_labeled_chunks
from relflow.evaluation.metrics import DEFAULT_TOP_K_SIZES, BinaryMetrics, ClassMetrics, Metrics
from relflow.evaluation.model_summary import format_model_tree
from relflow.evaluation.report import Report
from relflow.evaluation.scoring import (
    PartialScores,
    Scores,
    compute_content_scores,
    merge_targets,
    score_each_value,
    select_scores,
)
from relflow.schema.address import Address
from relflow.schema.masks import Stage
from relflow.serialization.model_state import ModelState

BASELINE_PREFIX = "baseline/"
# Datatypes log these beside their metrics, but they describe the data and not the predictions.
DATA_STATISTIC_PREFIXES = ("vocabulary.", "targets.", "sets.")


class DatatypeMetrics(Metrics):
    """The loss, and the metrics that a datatype defines."""

    def __init__(self, scores: Scores, leaf: Datatype, state: DatatypeState) -> None:
        super().__init__(scores)
        self.leaf, self.state = leaf, state

    def compute_metrics(self, weights: np.ndarray) -> dict[str, float]:
        scores = PartialScores(len(weights), self.scores)
        metrics = self.leaf.compute_metrics(scores, weights, self.state)
        metrics["loss.content"] = compute_weighted_mean(scores["loss.content"], weights)
        return {
            name.removesuffix(".content").replace(".", "_"): value
            for name, value in metrics.items()
            if not name.startswith(DATA_STATISTIC_PREFIXES)
        }


def compute_report_scores(leaf: Datatype, output: Tensor, expected: Tensor, state: DatatypeState) -> dict[str, Tensor]:
    """Return the scores that the class from `choose_metrics` reads."""
    if isinstance(leaf, BinaryType) and not leaf.is_listwise:
        return leaf.compute_scores(output, expected, state) | {
            "log_loss": leaf.compute_surprise(output, expected, state)
        }
    if isinstance(leaf, ClassifierType):
        logits = output[:, : leaf.n_labels(state)]
        sizes = [k for k in leaf.get_top_k_sizes() or DEFAULT_TOP_K_SIZES if k < logits.shape[1]]
        hits = {f"top_{k}": compute_top_k_hits(logits, expected, k) for k in sizes}
        log_loss = F.cross_entropy(logits, expected, reduction="none")
        return {"truth": expected, "predicted": logits.argmax(1), "log_loss": log_loss, **hits}
    interval_scores = leaf.compute_interval_scores(output, expected, state) if isinstance(leaf, ScalarType) else {}
    return compute_content_scores(leaf, output, expected, state) | interval_scores


def choose_metrics(leaf: Datatype, state: DatatypeState) -> Callable[[Scores], Metrics]:
    if isinstance(leaf, BinaryType) and not leaf.is_listwise:
        return partial(BinaryMetrics, thresholds=leaf.get_thresholds())
    if isinstance(leaf, ClassifierType):
        return partial(ClassMetrics, get_label_names=partial(leaf.get_label_names, state=state))
    return partial(DatatypeMetrics, leaf=leaf, state=state)


def score_with_baseline(leaf: Datatype, output: Tensor, expected: Tensor, state: DatatypeState) -> dict[str, Tensor]:
    """Return the scores of `output`, and those of the constant output that the training values alone imply."""
    bias, constant = torch.as_tensor(leaf.get_initial_bias(state)), output.clone()
    # Later columns hold a reference time or a list index, so a Time's baseline is a constant age.
    constant[:, : len(bias) if bias.dim() else leaf.n_outputs(state)] = bias
    baseline = compute_report_scores(leaf, constant, expected, state)
    if isinstance(leaf, ScalarType):
        baseline |= leaf.compute_baseline_scores(expected, state)
    scores = compute_report_scores(leaf, output, expected, state)
    return scores | {BASELINE_PREFIX + name: values for name, values in baseline.items()}


def split_baseline(model_state: ModelState, address: Address, scores: Scores) -> TargetScores:
    leaf, state = model_state.network.layout.leaves[address], model_state.field_stats[address].state
    names = [name.removeprefix(BASELINE_PREFIX) for name in scores if name.startswith(BASELINE_PREFIX)]
    model_scores, baseline_scores = (
        PartialScores(len(scores["record"]), {name: scores[prefix + name] for name in names})
        for prefix in ("", BASELINE_PREFIX)
    )
    # Whole records are resampled, because the items of one are not independent.
    record_index, baselines = scores["record"], {"baseline": baseline_scores}
    return TargetScores(model_scores, baselines, choose_metrics(leaf, state), record_index, record_index)


class ModelReport(Report):
    def __init__(
        self,
        model_state: ModelState,
        sample: RecordSample,
        drift: DriftAccumulator,
        targets: Mapping[str, TargetScores],
        slices: Slices | None,
    ) -> None:
        title = model_state.schema.fields.name or "Model report"
        summary = f"Evaluation on {drift.record_count:,} records. The baseline is a constant from the training data."
        super().__init__(title, summary, targets, slices, drift.to_table())
        self.model_state, self.sample = model_state, sample

    def _compute_importance(self) -> pa.Table:
        return rank_fields(self.model_state, self.sample.get_records())

    def _normalize_target(self, target: str) -> str:
        return self.model_state.schema.find(target).address.dotted

    def _render_model_cards(self) -> list[str]:
        return [
            html_report.render_bars(
                "The rise in loss when a field or list is shuffled.",
                [(row["field"], row["importance"]) for row in self.importance.to_pylist()],
            ),
            *html_report.render_learning_curves(self.model_state.history),
            html_report.render_preformatted("Schema", format_model_tree(self.model_state)),
        ]


def evaluate_model(model_state: ModelState, data: object, by: str | None, preprocess: object) -> Report:
    check_slice_name(by)
    parts, slice_parts, sample, drift = [], [], RecordSample(), DriftAccumulator(model_state)
    include_sampled = not model_state.schema.decodes
    for _, records, retained in iter_labeled_chunks(model_state, data, preprocess, () if by is None else [by]):
        if by is not None:
            slice_parts.append(pa.table({by: read_slice_values(retained[by], by)}))
        chunk_scores = score_each_value(model_state.network, records, score_with_baseline, include_sampled)
        for address, scores in chunk_scores.items():
            scores["record"] = get_record_indices(records, address.parent)[scores["item"]] + drift.record_count
        parts.append({address: select_scores(each, each["is_valued"]) for address, each in chunk_scores.items()})
        sample.add(records)
        drift.add(records)
    targets = {
        address.dotted: split_baseline(model_state, address, scores)
        for address, scores in merge_targets(model_state.schema, parts).items()
        if len(scores["record"])
    }
    if not targets:
        names = ", ".join(model_state.schema.get_targets(Stage.test))
        raise DataError(f"None of the {drift.record_count:,} records holds a value of {names}. Pass labeled records.")
    column = pa.concat_tables(slice_parts, promote_options="permissive")[0].combine_chunks() if slice_parts else None
    return ModelReport(
        model_state, sample, drift, targets, None if by is None else Slices(by, dict(iter_slices(column)))
    )
