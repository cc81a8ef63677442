"""One training run: its components, and what happens at each batch, validation and epoch.

The plain loop and the Lightning module both drive this class, and hold no training logic of their own.
"""

import math
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from relflow.batching.feature_layout import FeatureLayout
from relflow.batching.sampler import BatchTask, EpochLoader
from relflow.datatypes.stats import copy_field_stats, dump_field_stats, load_field_stats
from relflow.evaluation.accumulator import MetricAccumulator
from relflow.nn.network import Network
from relflow.nn.weight_blocks import Weights
from relflow.schema.masks import Stage
from relflow.serialization.model_state import ModelState
from relflow.training import config
from relflow.training.checkpoint import CheckpointFile, RunState
from relflow.training.console import ProgressBar
from relflow.training.data import DataReader, TrainingData
from relflow.training.distributed import DistributedContext
from relflow.training.early_stopping import EarlyStopping, check_monitor
from relflow.training.evaluation import make_loader, make_sampler, pool_metrics
from relflow.training.label_counts import LabelCounter
from relflow.training.step import StepOutput, StepState, TrainStep, choose_shard_count
from relflow.training.workers import can_fork, is_built_in


@dataclass
class Progress:
    """The position of a run, as a checkpoint saves it."""

    epoch: int = 0  # Completed epochs.
    batch_index: int = 0  # Completed batches of the current epoch.
    # The numbers of batches and of optimizer steps before the current epoch.
    earlier_batches: int = 0
    earlier_steps: int = 0
    overfitting_risk: float = 0.0
    trained_heads: list[str] = field(default_factory=list)  # Custom heads that had target values in this epoch.
    # The training losses since the last history entry. The sum stays on the device.
    loss_sum: Tensor | float = 0.0
    loss_count: int = 0
    history: list[dict[str, float]] = field(default_factory=list)


class RunResult(NamedTuple):
    model_state: ModelState
    kept_entry: dict[str, float]  # The history entry of the weights in `model_state`.
    step_count: int
    epoch_count: int
    is_interrupted: bool


class TrainingRun:
    """It is picklable until `setup`, which runs in each process once its rank and device are known."""

    def __init__(
        self, reader: DataReader, limits: config.Limits, is_compiled: bool, shared_data: TrainingData | None = None
    ) -> None:
        self.reader, self.settings, self.model_state = reader, reader.settings, reader.model_state
        self.limits, self.is_compiled, self.shared_data = limits, is_compiled, shared_data
        self.progress, self.early_stopping = Progress(), EarlyStopping()
        self.bar = ProgressBar()
        self.checkpoint: CheckpointFile | None = None
        self.is_set_up = self.is_interrupted = self.is_data_consumed = self.is_epoch_complete = False
        self.allows_workers = not is_compiled
        self.accumulation_steps = 1
        self.deadline = math.inf

    def setup(self, context: DistributedContext, device: torch.device) -> None:
        reader, settings, model_state = self.reader, self.settings, self.model_state
        self.context, self.device = context, device
        reader.context = context
        if settings.checkpoint_dir is not None:
            self.checkpoint = CheckpointFile(Path(settings.checkpoint_dir), reader, self.accumulation_steps)
        saved = self.checkpoint.load_state() if self.checkpoint else None
        if saved and reader.is_dynamic(Stage.train):
            # The labels that the source yields now must get the ids that they had.
            model_state.field_stats = load_field_stats(model_state.schema, saved["field_stats"])
            reader.keeps_scales = True
        self.data = self.shared_data or reader.read_training_data()
        if self.shared_data:
            model_state.field_stats = copy_field_stats(self.shared_data.field_stats)
        if self.checkpoint:
            self.checkpoint.register_data(self.data, is_resuming=saved is not None)
        if settings.verbose and context.rank == 0:
            print(self.data.summary)
        if saved:
            self.progress, self.early_stopping = Progress(**saved["progress"]), EarlyStopping(**saved["early_stopping"])
            if not reader.is_dynamic(Stage.train):
                model_state.field_stats = load_field_stats(model_state.schema, saved["field_stats"])
        record_count = self.data.train.record_count // context.world_size
        self.batch_size = settings.batch_size or config.choose_batch_size(record_count, device.type)
        batch_multiple = 1 if settings.batch_size else self.batch_size / config.choose_batch_size(record_count, "cpu")
        self.learning_rate = settings.learning_rate or config.choose_learning_rate(
            model_state.schema.d_model, batch_multiple
        )
        self.allows_workers &= device.type == "cpu" and context.world_size == 1 and can_fork()
        # A user's datatype may call a library, such as Polars, whose thread pool deadlocks in a forked process.
        self.allows_workers &= all(is_built_in(type(leaf)) for leaf in model_state.schema.active_leaves.values())
        if self.allows_workers:
            # Intra-op threads gain nothing on these shapes, and OpenMP does not survive a fork.
            torch.set_num_threads(1)
        self.build_step(saved["step"] if saved else None)
        self.checkpoint_step = self.step.step_count
        self.is_set_up = True

    def build_step(self, state: StepState | None) -> None:
        """Build the network and its optimizer for the current vocabularies."""
        model_state, settings, data = self.model_state, self.settings, self.data
        layout = FeatureLayout(model_state.schema, model_state.field_stats)
        network = Network.from_weights(
            layout, state["weights"] if state else model_state.weights, settings.seed
        ).train()
        network.set_device(str(self.device), self.is_compiled)
        sampler = make_sampler(self.reader, data.train, network, self.batch_size, self.device)
        validation_sampler = None
        if data.validation:
            validation_sampler = make_sampler(self.reader, data.validation, network, settings.batch_size, self.device)
        shard_count = choose_shard_count(sampler, network) if self.allows_workers else 1
        frozen = model_state.weights if settings.freeze else {}
        self.step = TrainStep(network, sampler, validation_sampler, settings, frozen, shard_count)
        if state:
            self.step.restore_state(state)
        self.label_counter = LabelCounter(data.train.store, model_state)

    @property
    def is_finished(self) -> bool:
        return self.should_stop or self.progress.epoch >= (self.limits.max_epochs or math.inf)

    @property
    def should_stop(self) -> bool:
        """Whether the run should end without completing its epoch."""
        is_out_of_budget = self.step.step_count >= self.limits.max_steps or time.monotonic() > self.deadline
        return is_out_of_budget or self.early_stopping.should_stop or self.is_interrupted

    def start_epoch(self) -> EpochLoader:
        """Return all the epoch's batches. After resuming, the first `progress.batch_index` must not be trained on."""
        if self.is_data_consumed and self.reader.is_dynamic(Stage.train):
            self.reread_source()
        self.is_data_consumed = True
        seed = self.reader.seed, self.progress.epoch
        loader = make_loader(self.step.sampler, seed, self.context, prefetches=self.step.shard_count == 1)
        loader.first_index = self.progress.batch_index
        self.epoch_batch_count = len(loader)
        self.limits = replace(self.limits, max_epochs=self.limits.max_epochs or config.choose_max_epochs(len(loader)))
        self.apply_regularization()
        return loader

    def reread_source(self) -> None:
        self.label_counter.flush_counts(self.context)
        self.step.pool.close()
        self.data = self.reader.read_training_data(self.data)
        if self.checkpoint:
            self.checkpoint.register_data(self.data, is_resuming=False)
        self.build_step(self.step.export_state())

    def train_batch(self, task: BatchTask) -> StepOutput:
        """Accumulate the gradients of one batch."""
        progress, interval = self.progress, self.settings.checkpoint_every_n_steps
        # Saving before a batch, not after one, includes any validation that followed the previous batch.
        if interval and self.step.step_count % interval == 0 and self.step.step_count > self.checkpoint_step:
            self.save_checkpoint()
        if progress.batch_index == 0:
            progress.overfitting_risk = self.estimate_overfitting_risk(task)
            self.apply_regularization()
        output = self.step.accumulate_gradients(task, 1 / self.accumulation_steps)
        self.label_counter.add_visits(task.record_indices)
        if output.loss is not None:
            progress.loss_sum = progress.loss_sum + output.loss
            progress.loss_count += 1
        if output.trained_heads:
            progress.trained_heads = sorted({*progress.trained_heads, *output.trained_heads})
        return output

    def update_weights(self) -> None:
        self.step.update_weights(self.learning_rate)

    def finish_batch(self, batch_count: int) -> None:
        """`batch_count` is the number of batches that this epoch will run."""
        progress = self.progress
        progress.batch_index += 1
        self.is_epoch_complete = progress.batch_index >= batch_count
        self.bar.update(progress.epoch, progress.batch_index, batch_count, progress.history)
        if self.is_epoch_complete and self.step.custom_heads:
            trained = set().union(*self.context.all_gather_object(progress.trained_heads))
            trained -= {key[1] for key in self.model_state.weights if self.settings.freeze}
            self.step.update_heads([name for name in self.step.custom_heads if name in trained], progress.epoch)

    @torch.no_grad()
    def estimate_overfitting_risk(self, task: BatchTask) -> float:
        """Compare the loss on one batch with that of heads whose inputs are zero."""
        network, batch = self.step.average.get_network(), task.batch
        hidden = network(batch)
        zeros = {address: torch.zeros_like(vectors) for address, vectors in hidden.items()}
        losses = [float(network.compute_loss(inputs, batch) or 0) for inputs in (hidden, zeros)]
        loss, baseline_loss = np.sum(self.context.all_gather_object(losses), 0)
        unexplained_fraction = float(loss / baseline_loss) if 0 <= loss < baseline_loss else 1.0
        return config.estimate_overfitting_risk(unexplained_fraction, self.epoch_batch_count)

    def apply_regularization(self) -> None:
        risk, weight_decay = self.progress.overfitting_risk, self.settings.weight_decay
        weight_decay = risk * config.MAX_WEIGHT_DECAY if weight_decay is None else weight_decay
        self.step.set_regularization(risk * config.MAX_SUMMARY_DROPOUT, weight_decay)

    def make_validation_loader(self) -> EpochLoader:
        if self.step.validation_sampler is None:
            return EpochLoader([])
        return make_loader(self.step.validation_sampler, (self.reader.seed,), self.context)

    def start_validation(self) -> Network:
        self.broadcast_buffers()
        return self.step.average.get_network()

    def broadcast_buffers(self) -> None:
        """A step updates running statistics, such as a Cluster's usage, from the batch of its own process."""
        for buffer in self.step.network.buffers():
            self.context.broadcast_tensor(buffer)

    def finish_validation(self, accumulators: list[MetricAccumulator]) -> dict[str, float]:
        metrics = pool_metrics(accumulators, self.step.average.network, Stage.validate, self.context)
        check_monitor(self.settings.monitor, metrics)
        self.early_stopping.update(self.settings, self.append_history(metrics), self.copy_weights)
        return metrics

    def append_history(self, metrics: dict[str, float]) -> dict[str, float]:
        progress = self.progress
        loss_sum, loss_count = np.sum(
            self.context.all_gather_object((float(progress.loss_sum), progress.loss_count)), 0
        )
        progress.loss_sum, progress.loss_count = 0.0, 0
        mean_loss = float(loss_sum / loss_count) if loss_count else math.nan
        entry = {"epoch": progress.epoch + 1, "step": self.step.step_count, "loss/train": mean_loss, **metrics}
        progress.history.append(entry)
        return entry

    def finish_epoch(self) -> None:
        """An epoch that a limit cut short is not saved, so that a resumed fit runs it whole."""
        progress = self.progress
        if self.data.validation is None:
            self.append_history({})
        self.broadcast_buffers()
        self.step.refresh_workers()
        if self.is_epoch_complete or self.early_stopping.should_stop:
            progress.earlier_batches += progress.batch_index
            progress.earlier_steps, progress.batch_index, progress.trained_heads = self.step.step_count, 0, []
            progress.epoch += 1
            self.save_checkpoint()

    def save_checkpoint(self) -> None:
        if self.checkpoint is None:
            return
        self.label_counter.flush_counts(self.context)
        self.broadcast_buffers()
        self.step.refresh_workers()
        self.checkpoint_step = self.step.step_count
        state: RunState = {
            "progress": vars(self.progress),
            "early_stopping": vars(self.early_stopping),
            "step": self.step.export_state(),
            "field_stats": dump_field_stats(self.model_state.field_stats),
        }
        self.checkpoint.save_state(state)

    def copy_weights(self) -> Weights:
        weights = self.step.average.get_network().export_weights()
        return {key: block.to("cpu", copy=True) for key, block in weights.items()}

    def close(self) -> None:
        self.bar.close()
        if self.is_set_up:
            self.step.pool.close()

    def get_result(self) -> RunResult:
        # After an uncoordinated Ctrl-C, the other processes may not reach a collective call.
        self.label_counter.flush_counts(DistributedContext())
        model_state, history, stopping = self.model_state, self.progress.history, self.early_stopping
        if stopping.best_entry and self.settings.rollback:
            entry, weights = stopping.best_entry, stopping.best_weights
        else:
            entry, weights = history[-1] if history else {}, self.copy_weights()
        for address in model_state.schema.objectives:
            if not math.isnan(loss := entry.get(f".{address.dotted}/validate.loss.content", math.nan)):
                model_state.field_stats[address].typical_loss = loss
        fitted = replace(model_state, weights=model_state.weights | weights, history=history)
        return RunResult(fitted, entry, self.step.step_count, self.progress.epoch, self.is_interrupted)
