"""The training step: gradients of one batch, computed in shards on all cores, and the update of the weights."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from relflow.batching.batch import Batch
from relflow.batching.sampler import BatchSampler, BatchTask, Seed
from relflow.datatypes.capabilities import ClassifierType, CustomHeadType
from relflow.encoding.spill import BatchIndices
from relflow.evaluation.accumulator import MetricAccumulator
from relflow.nn.network import Network
from relflow.nn.weight_blocks import Weights, copy_overlapping_rows
from relflow.parallel import count_cores
from relflow.schema.address import ROOT, Address
from relflow.training.config import Settings
from relflow.training.distributed import DistributedContext
from relflow.training.ema import WeightAverage
from relflow.training.evaluation import score_batches
from relflow.training.optimizer import (
    WARMUP_STEPS,
    AdamW,
    OptimizerBlocks,
    export_optimizer_state,
    restore_optimizer_state,
)
from relflow.training.parameters import FlatParameters, SparseGradients, freeze_weights
from relflow.training.workers import WorkerPool

# Work is counted in items at d_model=64. Below these amounts, a shard's messages and a fork cost more than they save.
MIN_SHARD_WORK = 400
MIN_DATASET_WORK = 10_000
# The work of one field's value, and of one output of a target.
FIELD_WORK, OUTPUT_WORK = 1 / 64, 1 / 400


class StepOutput(NamedTuple):
    loss: Tensor | None  # None if the batch selects no target.
    # Scalars that custom heads report, and the addresses of those heads that had target values.
    metrics: dict[str, Tensor]
    trained_heads: set[Address]


class ShardRequest(NamedTuple):
    indices: BatchIndices
    seed: Seed
    loss_scale: float
    dropout: float


class ShardResponse(NamedTuple):
    """Dense gradients are not sent: a worker writes them to shared memory."""

    loss: float | None
    metrics: dict[str, Tensor]
    trained_heads: set[Address]
    sparse_gradients: SparseGradients


class StepState(TypedDict):
    weights: Weights
    averaged_weights: Weights
    optimizer: OptimizerBlocks
    step_count: int


def estimate_record_work(network: Network) -> float:
    """Return the work of a record's own fields and outputs, which dominates in a wide table."""
    layout, work = network.layout, 0.0
    for address, leaf in layout.leaves.items():
        state = layout.field_stats[address].state
        is_sampled = isinstance(leaf, ClassifierType) and leaf.uses_sampled_softmax(state)
        if address.parent == ROOT:
            output_count = leaf.n_outputs(state) if address in network.decoders and not is_sampled else 0
            work += FIELD_WORK + output_count * OUTPUT_WORK
    return work


def choose_shard_count(sampler: BatchSampler, network: Network) -> int:
    """The result depends on the data and the core count but not on timing, so that a fit is reproducible."""
    item_counts, batch_size = sampler.dataset.store.item_counts, sampler.batch_size
    mean_item_count = float(item_counts.mean())
    record_work = mean_item_count * math.pow(network.layout.schema.d_model / 64, 1.5) + estimate_record_work(network)
    if len(item_counts) * record_work < MIN_DATASET_WORK:
        return 1
    batch_work = min(batch_size, sampler.max_items / mean_item_count) * record_work
    return max(1, min(count_cores(), batch_size, int(batch_work / MIN_SHARD_WORK)))


class TrainStep:
    """Owns the live network, its optimizer, its EMA and the worker processes."""

    def __init__(
        self,
        network: Network,
        sampler: BatchSampler,
        validation_sampler: BatchSampler | None,
        settings: Settings,
        frozen: Weights,
        shard_count: int,
    ) -> None:
        self.network, self.sampler, self.validation_sampler = network, sampler, validation_sampler
        self.device, self.shard_count = sampler.device, shard_count
        self.frozen_rows = freeze_weights(network, frozen)
        self.parameters = FlatParameters(network, self.device, is_shared=shard_count > 1)
        self.optimizer = settings.optimizer(network) if settings.optimizer else AdamW(self.parameters)
        self.average = WeightAverage(network, self.parameters)
        self.step_count = 0
        self.dropout = 0.0
        leaves = {address: decoder.leaf for address, decoder in network.decoders.items()}
        self.custom_heads = {address: leaf for address, leaf in leaves.items() if isinstance(leaf, CustomHeadType)}
        # Workers keep private copies of buffers and of datatype state, so they are forked again when those change.
        self.has_private_state = bool(self.custom_heads) or not all(
            isinstance(block.tensor, torch.nn.Parameter) for block in network.iter_weight_blocks()
        )
        self.worker_gradients = [self.parameters.allocate_flat(is_shared=True) for _ in range(shard_count - 1)]
        self.pool = WorkerPool(self.handle_request)
        self.shared_blocks: tuple[int, ...] = ()  # The shuffle buffer that the workers were forked with.

    def set_regularization(self, dropout: float, weight_decay: float) -> None:
        self.set_dropout(dropout)
        if isinstance(self.optimizer, AdamW):
            self.optimizer.weight_decay = weight_decay

    def set_dropout(self, dropout: float) -> None:
        if dropout != self.dropout:
            self.dropout = dropout
            self.network.set_default_dropout(dropout)

    def accumulate_gradients(self, task: BatchTask, loss_scale: float = 1.0) -> StepOutput:
        """Add the gradient of `loss_scale` times the batch's loss to the parameters' gradients."""
        record_count = len(task.record_indices)
        if self.shard_count == 1 or record_count < 2:
            return self.run_backward(task.batch, task.seed, loss_scale)
        if task.indices.blocks != self.shared_blocks:
            # Workers that are forked after the load share the buffer. Otherwise each would load its own copy.
            self.pool.close()
            self.sampler.dataset.store.load_buffer(task.indices.blocks)
            self.shared_blocks = task.indices.blocks
        shards = task.split_shards(self.shard_count)
        fractions = [len(shard.rows) / record_count for shard in shards]
        requests = [
            ShardRequest(shard, (*task.seed, index + 1), loss_scale * fractions[index], self.dropout)
            for index, shard in enumerate(shards)
        ]
        responses = [response for response in self.pool.run_requests(requests) if isinstance(response, ShardResponse)]
        # A fixed order of summation keeps the result reproducible.
        for response, gradient in zip(responses[1:], self.worker_gradients, strict=False):
            self.parameters.gradient.add_(gradient)
            self.parameters.add_sparse_gradients(response.sparse_gradients)
        losses = [each.loss * share for each, share in zip(responses, fractions, strict=True) if each.loss is not None]
        trained_heads = set().union(*(response.trained_heads for response in responses))
        return StepOutput(torch.tensor(sum(losses)) if losses else None, responses[0].metrics, trained_heads)

    def run_backward(self, batch: Batch, seed: Seed, loss_scale: float) -> StepOutput:
        # Seeding every batch lets a resumed fit repeat an uninterrupted one. `torch.manual_seed` would seed every GPU.
        torch.default_generator.manual_seed(hash(seed))
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(hash(seed) % 2**63)
        loss = self.network.compute_loss(self.network(batch), batch)
        if loss is None:
            return StepOutput(None, {}, set())
        metrics, trained_heads = {}, set()
        for address, leaf in self.custom_heads.items():
            target, decoder = batch.targets.get(address), self.network.decoders[address]
            if target is None or target.encoded_values is None:
                continue
            trained_heads.add(address)
            values, classes = target.encoded_values, target.sampled_classes
            labels = values if classes is None else classes[0][values]
            for name, value in leaf.compute_auxiliary_metrics(decoder.head, labels).items():
                metrics[f".{address.dotted}/train.{name}"] = value.detach()
                loss = loss + leaf.weight * value if name.startswith("loss") else loss
        if loss.requires_grad:  # With freeze=True, a batch may reach no trainable parameter.
            with torch.autocast(self.device.type, enabled=False):
                (loss if loss_scale == 1 else loss * loss_scale).backward()
        return StepOutput(loss.detach(), metrics, trained_heads)

    def handle_request(
        self, index: int, request: ShardRequest | list[tuple[BatchIndices, Seed]]
    ) -> ShardResponse | MetricAccumulator:
        """In process `index` of the pool, run one shard of a training batch, or score some validation batches."""
        if not isinstance(request, ShardRequest):
            sampler = self.validation_sampler
            assert sampler is not None
            batches = (sampler.collate_records(sampler.take_records(indices), seed) for indices, seed in request)
            return score_batches(self.average.network, batches)
        if index:
            self.set_dropout(request.dropout)
            if self.parameters.gradient is self.worker_gradients[index - 1]:
                self.parameters.zero_gradients()
            else:
                self.parameters.bind_gradient(self.worker_gradients[index - 1])
        batch = self.sampler.collate_records(self.sampler.take_records(request.indices), request.seed)
        loss, metrics, trained_heads = self.run_backward(batch, request.seed, request.loss_scale)
        sparse_gradients = self.parameters.pop_sparse_gradients() if index else {}
        return ShardResponse(
            None if loss is None else float(loss), {} if index else metrics, trained_heads, sparse_gradients
        )

    def score_in_workers(self, tasks: Sequence[BatchTask]) -> list[MetricAccumulator]:
        """Score validation batches with the EMA network."""
        batches = [(task.indices, task.seed) for task in tasks]
        count = 1 if self.has_private_state else min(self.shard_count, len(batches))
        responses = self.pool.run_requests([batches[index::count] for index in range(count)])
        return [response for response in responses if isinstance(response, MetricAccumulator)]

    def average_gradients(self, context: DistributedContext) -> None:
        """Average the gradients across the processes of a distributed fit."""
        if context.world_size > 1:
            context.all_reduce_mean(self.parameters.gradient)
            if self.parameters.sparse:
                # NCCL cannot reduce sparse tensors, but it can gather their rows.
                for gradients in context.all_gather_object(self.parameters.pop_sparse_gradients()):
                    self.parameters.add_sparse_gradients(gradients, 1 / context.world_size)

    def update_weights(self, learning_rate: float) -> None:
        """Apply and clear the gradients. A custom optimizer keeps its own learning rate."""
        self.step_count += 1
        if isinstance(self.optimizer, AdamW):
            self.optimizer.learning_rate = learning_rate * min(1.0, self.step_count / WARMUP_STEPS)
        self.optimizer.step()
        self.parameters.zero_gradients()
        for parameter, rows, values in self.frozen_rows:
            parameter.data[rows] = values
        self.average.update(self.step_count)

    def update_heads(self, addresses: Sequence[Address], epoch: int) -> None:
        for address in addresses:
            averaged, live = self.average.get_network().decoders[address], self.network.decoders[address]
            self.custom_heads[address].update_heads(
                [averaged.head, live.head], epoch, self.step_count, live.field_state
            )

    def refresh_workers(self) -> None:
        if self.has_private_state:
            self.pool.close()

    def export_state(self) -> StepState:
        return {
            "weights": self.network.export_weights(),
            "averaged_weights": self.average.network.export_weights(),
            "optimizer": export_optimizer_state(self.optimizer, self.network),
            "step_count": self.step_count,
        }

    def restore_state(self, state: StepState) -> None:
        """Load the state of a network whose vocabularies may have been smaller."""
        self.step_count = state["step_count"]
        load_weights(self.network, state["weights"])
        load_weights(self.average.network, state["averaged_weights"])
        restore_optimizer_state(self.optimizer, self.network, state["optimizer"])


def load_weights(network: Network, weights: Mapping[tuple[str, ...], Tensor]) -> None:
    for key, parameter, span in network.iter_weight_blocks():
        if key in weights:
            copy_overlapping_rows(parameter.data[span], weights[key])
