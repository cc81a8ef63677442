"""Reloading a pipeline's database on request, on a schedule, and in every worker process."""

import math
import time
from pathlib import Path

from relflow.serving.pipeline_scorer import PipelineScorer


class Reloader:
    """Workers that share `worker_directory` count reload requests in the size of one file, which each of them polls."""

    def __init__(self, scorer: PipelineScorer, worker_directory: Path | None) -> None:
        self.scorer, self.counter_path = scorer, worker_directory and worker_directory / "reload_requests"
        self.interval = scorer.settings.reload_interval or math.inf
        self.handled_count, self.last_reload_time = self.count_requests(), time.monotonic()

    def count_requests(self) -> int:
        return self.counter_path.stat().st_size if self.counter_path and self.counter_path.exists() else 0

    def request_reload(self) -> bool:
        """Notify the other workers, reload this one, and return whether that succeeded."""
        if self.counter_path:
            with self.counter_path.open("ab") as file:
                file.write(b".")
        return self.reload_database()

    def reload_if_due(self) -> None:
        if self.count_requests() > self.handled_count or time.monotonic() - self.last_reload_time >= self.interval:
            self.reload_database()

    def reload_database(self) -> bool:
        self.handled_count = self.count_requests()
        is_reloaded, self.last_reload_time = self.scorer.reload_database(), time.monotonic()
        return is_reloaded
