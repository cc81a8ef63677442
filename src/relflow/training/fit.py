"""The entry points of training: encode data, fit a model, and score a split."""

import math
import os
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from relflow.datatypes.stats import copy_field_stats
from relflow.errors import SchemaError
from relflow.io.datamodules import ArrowDataModule
from relflow.schema.masks import Stage
from relflow.serialization.model_state import ModelState
from relflow.training import console
from relflow.training.config import Limits, Settings
from relflow.training.data import DataReader, TrainingData
from relflow.training.devices import PLAIN_OPTIONS, PLAIN_VALUES, find_plain_device
from relflow.training.evaluation import EvaluationRun
from relflow.training.loop import restore_global_state, run_evaluation_loop, run_training_loop
from relflow.training.run import RunResult, TrainingRun
lazy from relflow.training import lightning_trainer

EVALUATION_OPTIONS = ("seed", "batch_size", "weight", "verbose")


@dataclass(frozen=True)
class TrainerState:
    """Where a fit ended, under the attribute names of Lightning's `Trainer`.

    Attributes:
        global_step: The number of optimizer steps.
        current_epoch: The number of completed epochs.
        callback_metrics: The last entry of the history.
    """

    global_step: int
    current_epoch: int
    callback_metrics: dict[str, float]


class FitResult(NamedTuple):
    model_state: ModelState
    trainer: TrainerState


def split_options(options: Mapping[str, object], own_names: Collection[str]) -> tuple[Settings, dict[str, object]]:
    """Return the settings among `options`, and the Trainer options."""
    trainer_options = {name: value for name, value in options.items() if name not in own_names}
    if trainer_options.keys() - PLAIN_OPTIONS - PLAIN_VALUES.keys():
        lightning_trainer.check_option_names(trainer_options, own_names)
    own_options: dict[str, Any] = {name: value for name, value in options.items() if name in own_names}
    return Settings(**own_options), trainer_options


def make_reader(model_state: ModelState, module: ArrowDataModule, settings: Settings) -> DataReader:
    """Return a reader that updates a copy of the statistics, so that a failed fit changes nothing."""
    if not model_state.schema.objectives:
        raise SchemaError("This model has no target to learn. Give a field mask=True, or a mask with reconstruct=True.")
    if settings.group and Stage.validate in module.splits:
        raise SchemaError("group= guides the split that fit makes, so it cannot be combined with validation data.")
    copied = replace(model_state, field_stats=copy_field_stats(model_state.field_stats))
    return DataReader(copied, module, settings)


def encode_data(model_state: ModelState, module: ArrowDataModule, options: Mapping[str, object]) -> TrainingData:
    """Read, split and encode `module` once, for several single-process calls of `run_fit` on `model_state`."""
    settings, _ = split_options(options, Settings.model_fields)
    return make_reader(model_state, module, settings).read_training_data()


def execute_run(
    reader: DataReader, options: Mapping[str, object], is_compiled: bool, data: TrainingData | None = None
) -> RunResult:
    limits = Limits.from_options(options.get("max_epochs"), options.get("max_steps"), options.get("max_time"))
    run = TrainingRun(reader, limits, is_compiled, data)
    if isinstance(accumulation_steps := options.get("accumulate_grad_batches"), int):
        run.accumulation_steps = accumulation_steps
    if limits.max_steps < math.inf:
        reader.max_records = 2 * int(limits.max_steps) * (reader.settings.batch_size or 128) * run.accumulation_steps
    reader.max_seconds = limits.max_seconds / 4
    run.bar.is_enabled = bool(options.get("enable_progress_bar", reader.settings.verbose))
    try:
        with restore_global_state():
            if (device := find_plain_device(options)) is None:
                return lightning_trainer.run_training(run, options)
            run_training_loop(run, device)
            return run.get_result()
    finally:
        run.close()


def run_fit(
    model_state: ModelState,
    module: ArrowDataModule,
    options: Mapping[str, object],
    is_compiled: bool,
    data: TrainingData | None = None,
) -> FitResult:
    """Train from `model_state`, which is not modified. `data` may be the result of `encode_data`."""
    start_time = time.monotonic()
    settings, options = split_options(options, Settings.model_fields)
    result = execute_run(make_reader(model_state, module, settings), options, is_compiled, data)
    fitted, entry = result.model_state, result.kept_entry
    is_validated, outcome = "loss/validate" in entry, "Interrupted" if result.is_interrupted else "Trained"
    if settings.refit and is_validated and not result.is_interrupted:
        reader = replace(make_reader(model_state, module, settings), trains_on_all=True)
        refit = execute_run(reader, options | {"max_epochs": int(entry["epoch"]), "max_steps": None}, is_compiled)
        if not refit.is_interrupted:
            for address, stats in fitted.field_stats.items():
                refit.model_state.field_stats[address].typical_loss = stats.typical_loss
            fitted = replace(refit.model_state, history=fitted.history)
            outcome = "Trained, then refitted on all records,"
    if settings.verbose and is_rank_zero():
        scores = console.format_metrics(entry, fitted, Stage.validate)
        kept = f" Kept epoch {entry['epoch']}, with validation {scores}." if is_validated else ""
        print(f"{outcome} in {time.monotonic() - start_time:.1f} s.{kept}")
    last_entry = dict(fitted.history[-1]) if fitted.history else {}
    return FitResult(fitted, TrainerState(result.step_count, result.epoch_count, last_entry))


def validate_model(
    model_state: ModelState, module: ArrowDataModule, stage: Stage, options: Mapping[str, object]
) -> dict[str, float]:
    settings, options = split_options(options, EVALUATION_OPTIONS)
    if unused := options.keys() & {"max_epochs", "max_steps", "max_time"}:
        raise SchemaError(f"{min(unused)} limits a fit, and has no effect on {stage}. Leave it out.")
    run = EvaluationRun(DataReader(model_state, module, settings), stage)
    with restore_global_state():
        if (device := find_plain_device(options)) is None:
            metrics = lightning_trainer.run_evaluation(run, options)
        else:
            run_evaluation_loop(run, device)
            metrics = run.metrics
    if settings.verbose and is_rank_zero():
        print(f"{stage.capitalize()}: {console.format_metrics(metrics, model_state, stage)}")
    return metrics


def is_rank_zero() -> bool:
    return int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0))) == 0
