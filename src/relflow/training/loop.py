"""The plain single-device loops, which import neither Lightning nor `torch._dynamo`."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from relflow.training.distributed import DistributedContext
from relflow.training.evaluation import EvaluationRun, score_batches
from relflow.training.run import TrainingRun


def run_training_loop(run: TrainingRun, device: torch.device) -> None:
    with configure_device(device):
        run.setup(DistributedContext(), device)
        deadline = time.monotonic() + run.limits.max_seconds
        try:
            while not run.is_finished:
                loader = run.start_epoch()
                if run.is_finished:  # The default `max_epochs` is known only now, and a resumed run may be past it.
                    break
                for index, task in enumerate(loader):
                    if index < loader.first_index:
                        continue
                    run.train_batch(task)
                    run.update_weights()
                    run.finish_batch(len(loader))
                    run.deadline = deadline  # Set after the first step, so that any `max_time` trains one.
                    if run.should_stop:
                        break
                if run.data.validation is not None:
                    run_validation_pass(run)
                run.finish_epoch()
        except KeyboardInterrupt:
            if not run.step.step_count:
                raise
            run.is_interrupted = True


def run_evaluation_loop(run: EvaluationRun, device: torch.device) -> None:
    with configure_device(device):
        run.setup(DistributedContext(), device)
        run_validation_pass(run)


def run_validation_pass(run: TrainingRun | EvaluationRun) -> None:
    loader, network = run.make_validation_loader(), run.start_validation()
    if isinstance(run, TrainingRun) and run.step.shard_count > 1:
        run.finish_validation(run.step.score_in_workers(loader.tasks))
    else:
        run.finish_validation([score_batches(network, (task.batch for task in loader))])


@contextmanager
def configure_device(device: torch.device) -> Iterator[None]:
    """Select `device` and its kernels, and afterwards restore its random state and those settings."""
    matmul, cuda = torch.backends.cuda.matmul, torch.backends.cuda
    precision, uses_cudnn_attention = matmul.fp32_precision, cuda.cudnn_sdp_enabled()
    devices, device_type = ([], "cuda") if device.type == "cpu" else ([device], device.type)
    with (
        torch.random.fork_rng(devices, device_type=device_type),
        torch.cuda.device(device if device.type == "cuda" else -1),
    ):
        try:
            if device.type == "cuda":
                matmul.fp32_precision = "tf32"
            # In bf16, cuDNN attention builds a plan for each new shape, and nearly every batch has new shapes.
            cuda.enable_cudnn_sdp(False)
            yield
        finally:
            if device.type == "cuda":
                matmul.fp32_precision = precision
            cuda.enable_cudnn_sdp(uses_cudnn_attention)


@contextmanager
def restore_global_state() -> Iterator[None]:
    """Enable autograd, and afterwards restore the process-wide settings that a run or Lightning's Trainer changes."""
    thread_count, is_benchmarking = torch.get_num_threads(), torch.backends.cudnn.benchmark
    debug_mode, workspace = torch.get_deterministic_debug_mode(), os.environ.get("CUBLAS_WORKSPACE_CONFIG")
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        if torch.get_num_threads() != thread_count:
            torch.set_num_threads(thread_count)
        torch.backends.cudnn.benchmark = is_benchmarking
        if torch.get_deterministic_debug_mode() != debug_mode:
            torch.use_deterministic_algorithms(debug_mode > 0, warn_only=debug_mode == 1)
        os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
        os.environ.update({} if workspace is None else {"CUBLAS_WORKSPACE_CONFIG": workspace})
