"""Executing a run on Lightning's Trainer, for callbacks, loggers, several devices and its other options."""

import inspect
import os
import signal
import tempfile
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.utilities.exceptions import SIGTERMException

from relflow import errors
from relflow.serialization import container
from relflow.serialization.model_state import ModelState
from relflow.training import lightning_support as support
from relflow.training.devices import PLAIN_VALUES, find_plain_device, get_default_options
from relflow.training.evaluation import EvaluationRun
from relflow.training.lightning_module import EvaluationModule, TrainingModule
from relflow.training.run import RunResult, TrainingRun

START_METHODS: dict[object, Literal["popen", "spawn"]] = {"auto": "popen", "ddp": "popen", "ddp_spawn": "spawn"}
# The names that other libraries give to some options.
FOREIGN_NAMES = {"epochs": "max_epochs", "lr": "learning_rate", "device": "accelerator"}


def check_option_names(options: Mapping[str, object], own_names: Collection[str]) -> None:
    trainer_names = inspect.signature(Trainer).parameters
    for name in sorted(options.keys() - trainer_names.keys()):
        hint = errors.suggest_name(FOREIGN_NAMES.get(name, name), [*own_names, *trainer_names])
        raise errors.SchemaError(f"There is no option {name!r}.{hint}")


def get_callbacks(options: Mapping[str, object]) -> list[object]:
    given = options.get("callbacks") or []
    return list(given) if isinstance(given, list | tuple) else [given]


def make_trainer(options: Mapping[str, object]) -> Trainer:
    if options.get("precision", 32) not in (*PLAIN_VALUES["precision"], "bf16-mixed"):
        raise errors.SchemaError(f'precision must be "32-true" or "bf16-mixed", not {options["precision"]!r}.')
    callbacks = get_callbacks(options)
    arguments: dict[str, Any] = {
        **get_default_options(),
        "logger": False,
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        **options,
        "callbacks": callbacks,
        "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in callbacks),
        "reload_dataloaders_every_n_epochs": 1,
        "use_distributed_sampler": False,
    }
    devices, strategy = arguments["devices"], arguments.get("strategy", "auto")
    is_single_device = arguments["num_nodes"] == 1 and (
        devices == 1
        or (isinstance(devices, list) and len(devices) == 1)
        or find_plain_device({name: arguments[name] for name in ("accelerator", "devices", "num_nodes")}) is not None
    )
    if strategy in START_METHODS and not (strategy == "auto" and is_single_device):
        arguments["strategy"] = support.LocalDDPStrategy(start_method=START_METHODS[strategy])
    return Trainer(**arguments)


@contextmanager
def isolate_lightning() -> Iterator[Path]:
    """Suppress Lightning's logs, restore the Ctrl-C handler afterwards, and yield a temporary directory."""
    levels, handler = [logger.level for logger in support.LOGGERS], signal.getsignal(signal.SIGINT)
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as directory:
        support.suppress_lightning_logs()
        try:
            yield Path(directory)
        finally:
            for logger, level in zip(support.LOGGERS, levels, strict=True):
                logger.setLevel(level)
            support.set_interrupt_handler(handler)


def execute_module(module: TrainingModule | EvaluationModule, options: Mapping[str, object]) -> dict[str, Any] | None:
    """Return the content that a spawned process wrote, or None if the module ran in this process."""
    trainer = make_trainer(options)

    def forward_interrupt(signal_number: int, frame: FrameType | None) -> None:
        if module.has_started or trainer.strategy.launcher is None:
            raise KeyboardInterrupt
        trainer.strategy.launcher.kill(signal_number)

    with ExitStack() as cleanup:
        cleanup.callback(module.cleanup.close)
        if trainer.world_size > 1:
            trainer.callbacks.append(support.InterruptCallback())  # type: ignore[attr-defined]
            environment = trainer.strategy.cluster_environment  # type: ignore[attr-defined]
            if not environment.creates_processes_externally:
                support.set_interrupt_handler(forward_interrupt)
                if trainer.num_nodes == 1:
                    os.environ[support.RENDEZVOUS_VARIABLE] = str(module.result_path.with_name("rendezvous"))
                    cleanup.callback(os.environ.pop, support.RENDEZVOUS_VARIABLE)
        try:
            if isinstance(module, TrainingModule):
                trainer.fit(module)
            else:
                trainer.validate(module, verbose=False)
        except SIGTERMException:
            raise SystemExit(128 + signal.SIGTERM) from None  # Lightning's exit status, 0, would mean success.
        except SystemExit as exit_request:
            # Lightning turns Ctrl-C into an exit. A fit that has taken a step returns its best weights instead.
            if not isinstance(exit_request.__context__, KeyboardInterrupt):
                raise
            if not (isinstance(module, TrainingModule) and trainer.global_step):
                raise KeyboardInterrupt from None
            module.run.is_interrupted = True
        except torch.multiprocessing.ProcessRaisedException as failure:
            content = read_result(module.result_path) or {}
            if "error" not in content:
                raise RuntimeError(str(failure)) from failure
            raise getattr(errors, content["error"])(content["message"], **content["details"]) from failure
        except torch.multiprocessing.ProcessExitedException as failure:
            if failure.signal_name == "SIGINT":
                raise KeyboardInterrupt from None
            raise
    return read_result(module.result_path)


def read_result(path: Path) -> dict[str, Any] | None:
    return container.read_container(path, "result") if path.exists() else None


def run_training(run: TrainingRun, options: Mapping[str, object]) -> RunResult:
    run.bar.is_enabled &= not any(isinstance(callback, ProgressBar) for callback in get_callbacks(options))
    # A worker forked under autocast would keep its cached bf16 copies of the weights.
    run.allows_workers &= options.get("precision") != "bf16-mixed"
    with isolate_lightning() as directory:
        module = TrainingModule(run, directory / "result.rf")
        content = execute_module(module, {**options, "max_epochs": -1, "max_steps": -1})
    if content is None:
        return run.get_result()
    content["model_state"] = ModelState.from_content(content["model_state"])
    return RunResult(*(content[name] for name in RunResult._fields))


def run_evaluation(run: EvaluationRun, options: Mapping[str, object]) -> dict[str, float]:
    with isolate_lightning() as directory:
        content = execute_module(EvaluationModule(run, directory / "result.rf"), options)
    return run.metrics if content is None else dict(content["metrics"])
