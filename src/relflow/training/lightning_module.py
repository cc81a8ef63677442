"""Lightning modules that forward their hooks to a run."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.plugins import Precision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch import Tensor

from relflow import errors
from relflow.batching.sampler import BatchTask, EpochLoader
from relflow.evaluation.accumulator import MetricAccumulator
from relflow.schema.masks import Stage
from relflow.serialization import container
from relflow.training.distributed import DistributedContext
from relflow.training.evaluation import EvaluationRun, pool_metrics, score_batches
from relflow.training.lightning_support import InterruptCallback
from relflow.training.loop import configure_device
from relflow.training.optimizer import AdamW
from relflow.training.run import TrainingRun


class RunModule[Run: (EvaluationRun, TrainingRun)](LightningModule):
    """A spawned process writes its result or its error to `result_path`, since its memory does not return."""

    def __init__(self, run: Run, result_path: Path) -> None:
        super().__init__()
        self.run: Run = run
        self.result_path, self.parent_id = result_path, os.getpid()
        self.strict_loading = self.has_started = False
        self.cleanup = ExitStack()

    @contextmanager
    def report_errors(self) -> Iterator[None]:
        try:
            yield
        except (errors.SchemaError, errors.DataError, errors.ModelFileError) as error:
            self.write_result({"error": type(error).__name__, "message": str(error), "details": vars(error)})
            raise

    def write_result(self, content: Mapping[str, object]) -> None:
        if os.getpid() != self.parent_id:
            container.write_container(self.result_path, "result", content)

    def setup(self, stage: str) -> None:
        self.has_started, device = True, self.trainer.strategy.root_device
        self.cleanup.enter_context(configure_device(device))
        with self.report_errors():
            self.run.setup(DistributedContext(self.trainer.global_rank, self.trainer.world_size), device)

    def transfer_batch_to_device(self, batch: BatchTask, device: torch.device, dataloader_idx: int) -> BatchTask:
        return batch

    def val_dataloader(self) -> EpochLoader | list[BatchTask]:
        return self.run.make_validation_loader() or []

    def on_validation_start(self) -> None:
        # In a tuple, so that the network is not registered as a submodule.
        self.scored_network = (self.run.start_validation(),)
        self.accumulators: list[MetricAccumulator] = []

    def validation_step(self, task: BatchTask, batch_index: int) -> None:
        self.accumulators.append(score_batches(self.scored_network[0], [task.batch]))

    def publish_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Give metrics to callbacks and loggers. `log_dict` would repeat them at later steps."""
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        for logger in self.trainer.loggers:
            rename = make_mlflow_name if isinstance(logger, MLFlowLogger) else str
            logger.log_metrics(
                {rename(name): value for name, value in metrics.items()} | {"epoch": self.current_epoch}, step
            )
            logger.save()


class EvaluationModule(RunModule[EvaluationRun]):
    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.network = self.run.network

    def on_validation_epoch_end(self) -> None:
        self.publish_metrics(self.run.finish_validation(self.accumulators), 0)

    def teardown(self, stage: str) -> None:
        if self.trainer.is_global_zero:
            self.write_result({"metrics": self.run.metrics})


class OptimizerAdapter(torch.optim.Optimizer):
    """The optimizer that Lightning and its callbacks see. `lr` shows the learning rate of the last step."""

    def __init__(self, module: TrainingModule) -> None:
        super().__init__(module.network.parameters(), {"lr": module.run.learning_rate})
        self.module = module
        self.bind_network()

    def bind_network(self) -> None:
        optimizer = self.module.run.step.optimizer
        if isinstance(optimizer, AdamW):
            self.param_groups[0]["params"] = list(self.module.network.parameters())
        else:
            self.param_groups = optimizer.param_groups

    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        if closure:
            closure()
        if not self.module.is_replaying:
            self.module.run.update_weights()
        if isinstance(optimizer := self.module.run.step.optimizer, AdamW):
            self.param_groups[0]["lr"] = optimizer.learning_rate

    def zero_grad(self, set_to_none: bool = True) -> None:
        """The run clears the gradients after each step."""


class TrainingModule(RunModule[TrainingRun]):
    # Whether the current batch precedes the checkpoint from which the run resumed, and so must have no effect.
    is_replaying = False

    def setup(self, stage: str) -> None:
        self.run.bar.is_enabled &= self.trainer.is_global_zero
        super().setup(stage)
        self.network = self.run.step.network
        # Lightning's counters decide when it validates, and callbacks read them.
        progress, loop = self.run.progress, self.trainer.fit_loop
        epochs = loop.epoch_progress.current
        epochs.processed = epochs.completed = progress.epoch  # type: ignore[attr-defined]
        loop.epoch_loop.batch_progress.total.ready = progress.earlier_batches
        loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = progress.earlier_steps

    def configure_optimizers(self) -> OptimizerAdapter:
        self.adapter = OptimizerAdapter(self)
        return self.adapter

    def on_fit_start(self) -> None:
        if isinstance(self.trainer.strategy, DDPStrategy):
            # The run averages gradients itself. The DDP wrapper supports neither vocabulary growth nor sparse NCCL.
            self.trainer.strategy.model = self
        self.run.step.parameters.zero_gradients()
        schema = self.run.model_state.schema
        parameters = self.run.settings.model_dump(exclude={"optimizer", "verbose"}, exclude_none=True)
        parameters |= {"batch_size": self.run.batch_size, "d_model": schema.d_model}
        parameters |= {} if self.run.settings.optimizer else {"learning_rate": self.run.learning_rate}
        parameters |= {name: limit for name, limit in vars(self.run.limits).items() if limit and limit < math.inf}
        for logger in self.trainer.loggers:
            logger.log_hyperparams(parameters)

    def train_dataloader(self) -> EpochLoader:
        with self.report_errors():
            loader = self.run.start_epoch()
        self.network = self.run.step.network
        self.adapter.bind_network()
        self.trainer.should_stop |= self.run.is_finished  # A resumed run may have nothing left to do.
        return loader

    def training_step(self, task: BatchTask, batch_index: int) -> Tensor:
        self.is_replaying = batch_index < self.run.progress.batch_index
        output = None if self.is_replaying else self.run.train_batch(task)
        if output is None or output.loss is None:
            return torch.zeros((), device=self.device)
        trainer: Any = self.trainer  # `log_every_n_steps` and `callbacks` are missing from its type.
        trainer.callback_metrics["loss/train"] = output.loss
        step = self.run.step.step_count
        has_observer = trainer.loggers or not all(
            isinstance(each, InterruptCallback | Timer) for each in trainer.callbacks
        )
        if has_observer and (step + 1) % (trainer.log_every_n_steps or math.inf) == 0:
            metrics = score_batches(self.network, [task.batch]).compute_metrics(self.network, Stage.train)
            metrics |= {name: float(value) for name, value in (output.metrics | {"loss/train": output.loss}).items()}
            self.publish_metrics(metrics, step)
        return output.loss

    def backward(self, loss: Tensor, *args: object, **kwargs: object) -> None:
        """`training_step` has already computed the gradients."""

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Keep the gradients, which are views of one flat tensor. The run clears them after each step."""

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.run.step.average_gradients(self.run.context)

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        # The mixed-precision plugin refuses to clip for a fused optimizer, although bf16 has no loss scale to undo.
        algorithm = GradClipAlgorithmType(gradient_clip_algorithm or "norm")
        Precision.clip_gradients(self.trainer.precision_plugin, optimizer, gradient_clip_val or 0, algorithm)

    def on_train_batch_end(self, outputs: object, batch: BatchTask, batch_idx: int) -> None:
        if not self.is_replaying:
            self.run.finish_batch(int(self.trainer.num_training_batches))
            self.trainer.should_stop |= self.run.should_stop

    def on_validation_epoch_end(self) -> None:
        if self.trainer.sanity_checking or self.is_replaying:
            metrics = pool_metrics(self.accumulators, self.scored_network[0], Stage.validate, self.run.context)
            self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
            return
        with self.report_errors():
            self.publish_metrics(self.run.finish_validation(self.accumulators), max(self.run.step.step_count - 1, 0))
        self.trainer.should_stop |= self.run.should_stop

    def on_train_epoch_end(self) -> None:
        self.run.finish_epoch()
        if history := self.run.progress.history:
            self.trainer.callback_metrics["loss/train_epoch"] = torch.tensor(history[-1]["loss/train"])
        self.trainer.should_stop |= self.run.is_finished

    def on_train_end(self) -> None:
        self.run.label_counter.flush_counts(self.run.context)

    def teardown(self, stage: str) -> None:
        self.run.close()
        if self.trainer.is_global_zero and os.getpid() != self.parent_id:
            result = self.run.get_result()
            self.write_result(result._asdict() | {"model_state": result.model_state.to_content()})


def make_mlflow_name(name: str) -> str:
    """Replace the characters that MLflow refuses. Others than `@` become their code point, so names stay distinct."""
    return re.sub(r"[^a-zA-Z0-9_/. -]", lambda match: f"_{ord(match[0]):x}_", name.replace("@", "_at_"))
