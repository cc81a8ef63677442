"""What several processes need beyond Lightning's defaults: a local rendezvous, quiet logs and a coordinated Ctrl-C."""

import atexit
import logging
import os
import signal
import socket
import threading
import warnings
from collections.abc import Callable
from types import FrameType

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy

# Names the file through which the processes that a fit starts find each other.
RENDEZVOUS_VARIABLE = "RELFLOW_RENDEZVOUS"
INTERRUPT_POLL_BATCHES = 32
LOGGERS = [logging.getLogger(name) for name in ("lightning", "lightning.pytorch", "lightning.fabric")]


def suppress_lightning_logs() -> None:
    warnings.filterwarnings("ignore", module=r"lightning\.|torch\.distributed")
    for logger in LOGGERS:
        logger.setLevel(logging.ERROR)


def set_interrupt_handler(handler: Callable[[int, FrameType | None], object] | int | None) -> None:
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, handler)


class LocalDDPStrategy(DDPStrategy):
    """On one machine, meets through a file. A TCP rendezvous listens on every interface, and queries DNS."""

    def setup_distributed(self) -> None:
        if RENDEZVOUS_VARIABLE in os.environ and not dist.is_initialized():
            os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # The loopback interface.
            self.set_world_ranks()
            store = dist.FileStore(os.environ[RENDEZVOUS_VARIABLE], self.world_size)
            backend = dist.get_default_backend_for_device(self.root_device)
            dist.init_process_group(backend, store=store, rank=self.global_rank, world_size=self.world_size)
        super().setup_distributed()
        # Gloo's threads can abort a process that exits while they run.
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


class InterruptCallback(Callback):
    """Makes all processes stop at the same step after Ctrl-C."""

    is_requested = False

    def __reduce__(self) -> tuple[Callable[[], InterruptCallback], tuple[()]]:
        return initialize_spawned_process, ()

    def request_stop(self, signal_number: int, frame: FrameType | None) -> None:
        self.is_requested = True

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        set_interrupt_handler(self.request_stop)

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        if batch_idx % INTERRUPT_POLL_BATCHES == 0 and trainer.strategy.reduce_boolean_decision(
            self.is_requested, False
        ):
            module.run.is_interrupted = trainer.should_stop = True  # type: ignore[union-attr]


def initialize_spawned_process() -> InterruptCallback:
    """Runs on unpickling. PyTorch would report a spawned process's KeyboardInterrupt as success, and wait forever."""
    suppress_lightning_logs()
    set_interrupt_handler(signal.SIG_DFL)
    return InterruptCallback()
