"""The queue of prediction requests, which are scored one batch at a time."""

import asyncio
import time
from collections import deque

from relflow.serving.responses import Response
from relflow.serving.scorer import Job, Scorer

# The limit on the total body size of a batch. A larger request is scored alone.
MAX_BATCH_BYTES = 128 << 10
# Batches are scored on the event loop only while they take less than this many seconds.
MAX_INLINE_SECONDS = 0.05


class Batcher:
    def __init__(self, scorer: Scorer) -> None:
        self.scorer, self.settings = scorer, scorer.settings
        self.queue: deque[tuple[Job, asyncio.Future[Response]]] = deque()
        self.drain_task: asyncio.Task[None] | None = None
        self.last_batch_seconds = MAX_INLINE_SECONDS

    def submit_job(self, job: Job) -> asyncio.Future[Response]:
        future = asyncio.get_running_loop().create_future()
        self.queue.append((job, future))
        if self.drain_task is None or self.drain_task.done():
            self.drain_task = asyncio.create_task(self.drain_queue())
        return future

    async def drain_queue(self) -> None:
        settings, queue = self.settings, self.queue
        while queue:
            # Even a sleep of 0 lets requests that have already arrived join the queue.
            await asyncio.sleep(settings.batch_timeout if len(queue) < settings.max_batch_size else 0)
            batch = [queue.popleft()]
            byte_count = len(batch[0][0].body)
            while queue and len(batch) < settings.max_batch_size:
                if byte_count + len(queue[0][0].body) > MAX_BATCH_BYTES:
                    break
                byte_count += len(queue[0][0].body)
                batch.append(queue.popleft())
            jobs, start_time = [job for job, _ in batch], time.perf_counter()
            # A thread keeps health checks responsive, but contends with the event loop for the GIL.
            is_short = self.last_batch_seconds < MAX_INLINE_SECONDS and byte_count <= MAX_BATCH_BYTES
            if is_short and self.scorer.is_cost_bounded(jobs):
                self.scorer.score_jobs(jobs)
            else:
                await asyncio.to_thread(self.scorer.score_jobs, jobs)
            self.last_batch_seconds = time.perf_counter() - start_time
            for job, future in batch:
                if not future.cancelled():
                    future.set_result(job.response)
