"""Metrics of a validation or test pass, pooled over batches and processes."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from relflow.batching.batch import Batch
from relflow.batching.feature_layout import FeatureLayout
from relflow.batching.sampler import BatchSampler, EpochLoader, Seed
from relflow.encoding.dataset import EncodedDataset
from relflow.evaluation.accumulator import MetricAccumulator
from relflow.inference.forward import BATCH_SIZE, get_max_batch_items
from relflow.nn.network import Network
from relflow.parallel import count_cores
from relflow.schema.masks import Stage
from relflow.training.data import DataReader
from relflow.training.distributed import DistributedContext

MAX_COLLATION_THREADS = 4


def make_sampler(
    reader: DataReader, dataset: EncodedDataset, network: Network, batch_size: int | None, device: torch.device
) -> BatchSampler:
    options, max_items = reader.module.loader_options[dataset.stage], get_max_batch_items(network)
    return BatchSampler(dataset, network.layout, options, batch_size or BATCH_SIZE, max_items, device, *reader.context)


def make_loader(sampler: BatchSampler, seed: Seed, context: DistributedContext, prefetches: bool = True) -> EpochLoader:
    """Return one pass, with the same number of batches on every process."""
    tasks = sampler.plan_epoch(seed)
    tasks = sampler.pad_epoch(tasks, max(1, *context.all_gather_object(len(tasks))))
    default_threads = 0 if sampler.device.type == "cpu" else min(MAX_COLLATION_THREADS, count_cores())
    thread_count = (sampler.options.num_workers or default_threads) if prefetches else 0
    return EpochLoader(tasks, thread_count, sampler.options.prefetch_factor)


@torch.no_grad()
def score_batches(network: Network, batches: Iterable[Batch]) -> MetricAccumulator:
    accumulator = MetricAccumulator()
    for batch in batches:
        accumulator.add(network, network(batch), batch)
    return accumulator


def pool_metrics(
    accumulators: list[MetricAccumulator], network: Network, stage: Stage, context: DistributedContext
) -> dict[str, float]:
    pooled = MetricAccumulator()
    for gathered in context.all_gather_object(accumulators):
        for accumulator in gathered:
            for address, scores in accumulator.parts.items():
                pooled.parts[address] += scores
    return pooled.compute_metrics(network, stage)


@dataclass
class EvaluationRun:
    """Scores one split of a data module with a fitted model."""

    reader: DataReader
    stage: Stage

    def setup(self, context: DistributedContext, device: torch.device) -> None:
        self.context = self.reader.context = context
        model_state = self.reader.model_state
        layout = FeatureLayout(model_state.schema, model_state.field_stats)
        self.network = Network.from_weights(layout, model_state.weights)
        self.network.set_device(str(device), False)
        dataset = self.reader.read_evaluation_data(self.stage)[0]
        self.sampler = make_sampler(self.reader, dataset, self.network, self.reader.settings.batch_size, device)
        self.metrics: dict[str, float] = {}

    def make_validation_loader(self) -> EpochLoader:
        return make_loader(self.sampler, (self.reader.seed,), self.context)

    def start_validation(self) -> Network:
        return self.network

    def finish_validation(self, accumulators: list[MetricAccumulator]) -> dict[str, float]:
        self.metrics = pool_metrics(accumulators, self.network, self.stage, self.context)
        return self.metrics
