"""Communication between the processes of a distributed fit."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch.distributed as dist
from torch import Tensor

from relflow.encoding.records import EncodedRecords
from relflow.encoding.spill import RecordStore
from relflow.errors import DataError
from relflow.schema.masks import Stage


class RecordShard(NamedTuple):
    stage: Stage
    records: EncodedRecords


class DistributedContext(NamedTuple):
    """Every process must make the same calls, in the same order."""

    rank: int = 0
    world_size: int = 1

    def all_gather_object[Value](self, value: Value) -> list[Value]:
        """Return the value of each process, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def all_reduce_mean(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor.div_(self.world_size))

    def broadcast_tensor(self, tensor: Tensor) -> None:
        if self.world_size > 1:
            dist.broadcast(tensor, src=0)

    def scatter_object(self, values: Sequence[object] | None = None) -> object:
        """Return this process's entry of the `values` that rank 0 passes."""
        received: list[object] = [None]
        dist.scatter_object_list(received, None if values is None else list(values), src=0)
        return received[0]

    def send_object(self, value: object, destination: int) -> None:
        dist.send_object_list([value], dst=destination)

    def receive_object(self, source: int) -> object:
        received: list[object] = [None]
        dist.recv_object_list(received, src=source)
        return received[0]

    def to_picklable_error(self, error: Exception) -> Exception:
        if type(error).__module__.startswith("relflow."):
            return error
        if isinstance(error, DataError):  # A user's subclass, which every process must handle alike.
            return DataError(str(error), field=error.field, row=error.row)
        return RuntimeError(f"Rank {self.rank} failed: {error!r}")

    def run_on_all_ranks[Result](self, function: Callable[[], Result]) -> list[Result]:
        """Return the result of each process in rank order, or raise on every process the error of the lowest rank."""
        result: Result | Exception
        own_error = None
        try:
            result = function()
        except Exception as error:
            result, own_error = self.to_picklable_error(error), error
        results = self.all_gather_object(result)
        for rank, each in enumerate(results):
            if isinstance(each, Exception):
                raise own_error if own_error and rank == self.rank else each
        return cast("list[Result]", results)

    def run_on_rank_zero[Result](
        self, function: Callable[[], Result], stores: Mapping[Stage, RecordStore] | None = None
    ) -> Result:
        """Call `function` on rank 0 alone, and return its result or raise its error on every process.

        Meanwhile, the other processes add to `stores` the records that a `ShardingStore` sends them.
        """
        if self.world_size == 1:
            return function()
        if self.rank == 0:
            try:
                result = function()
            except Exception as error:
                self.scatter_object([self.to_picklable_error(error)] * self.world_size)
                raise
            self.scatter_object([result] * self.world_size)
            return result
        while isinstance(message := self.scatter_object(), RecordShard) and stores:
            stores[message.stage].add(message.records)
        if isinstance(message, Exception):
            raise message
        return cast("Result", message)


class ShardingStore(RecordStore):
    """The store of rank 0. Record `i` goes to rank `i % world_size`, so that shards are alike for any input order."""

    def __init__(self, context: DistributedContext, stage: Stage) -> None:
        super().__init__()
        self.context, self.stage, self.sent_count = context, stage, 0

    def add(self, records: EncodedRecords) -> None:
        size = self.context.world_size
        shards = [records.take(np.arange((rank - self.sent_count) % size, len(records), size)) for rank in range(size)]
        self.sent_count += len(records)
        self.context.scatter_object([None, *(RecordShard(self.stage, shard) for shard in shards[1:])])
        super().add(shards[0])
