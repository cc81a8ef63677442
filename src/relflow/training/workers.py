"""Forked worker processes. Unlike threads they do not share the GIL, and unlike spawned ones they import nothing."""

import gc
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn

import torch


def can_fork() -> bool:
    """Whether a forked child can run autograd. It cannot once the parent's autograd has started accelerator threads."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    return sys.platform == "linux" and is_main_thread and not torch.accelerator.is_available()


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("relflow.")


class WorkerPool[Request, Response]:
    """Calls `function(index, request)` in one process for each request, of which index 0 is the calling process.

    Workers are forked on first use, and again after `close`. Apart from shared memory, they see the state at the fork.
    """

    def __init__(self, function: Callable[[int, Request], Response]) -> None:
        self.function = function
        self.workers: list[tuple[int, Connection[Request, Response | Exception]]] = []

    def run_requests(self, requests: Sequence[Request]) -> list[Response]:
        """Return the responses in request order. After an exception, `close` must be called."""
        while len(self.workers) < len(requests) - 1:
            self.start_worker()
        connections = [connection for _, connection in self.workers[: len(requests) - 1]]
        try:
            for connection, request in zip(connections, requests[1:], strict=True):
                connection.send(request)
            responses = [self.function(0, requests[0])]
            for connection in connections:
                response = connection.recv()
                if isinstance(response, Exception):
                    raise response
                responses.append(response)
        except EOFError, ConnectionError:
            raise RuntimeError(
                "A training worker process was killed, perhaps for lack of memory. Set OMP_NUM_THREADS to use fewer."
            ) from None
        return responses

    def start_worker(self) -> None:
        parent_end, child_end = Pipe()
        # A KeyboardInterrupt just after the fork would make the child run the rest of the parent's program.
        signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            with warnings.catch_warnings():
                # The other threads are idle pools of Arrow, Polars or Jupyter, which a worker does not use.
                warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
                process_id = os.fork()
            self.workers.append((process_id, parent_end))
            if process_id == 0:
                self.serve_requests(len(self.workers), child_end)
        finally:
            child_end.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)

    def serve_requests(self, index: int, connection: Connection[Response | Exception, Request]) -> NoReturn:
        """Run until the parent's end of the pipe closes, as it also does when the parent is killed.

        SIGINT stays blocked.
        """
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            torch.set_num_threads(1)  # A callback may have raised the count, and OpenMP would then deadlock.
            gc.freeze()  # A collection would copy the parent's pages, and could run its finalizers.
            for _, parent_end in self.workers:
                parent_end.close()
            while True:
                request = connection.recv()
                try:
                    connection.send(self.function(index, request))
                except Exception:
                    connection.send(RuntimeError(f"A training worker process failed:\n{traceback.format_exc()}"))
        finally:
            os._exit(0)

    def close(self) -> None:
        workers, self.workers = self.workers, []
        for process_id, connection in workers:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(process_id, signal.SIGKILL)
                os.waitpid(process_id, 0)
            connection.close()
