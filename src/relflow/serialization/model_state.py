"""A schema with its statistics and weights."""

from dataclasses import dataclass, field, fields
from functools import cached_property

from torch import Tensor

from relflow.batching.feature_layout import FeatureLayout, WeightKey
from relflow.datatypes.stats import (
    FieldStats,
    StatsByAddress,
    copy_field_stats,
    dump_field_stats,
    get_state_type,
    load_field_stats,
)
from relflow.nn.network import Network
from relflow.nn.weight_blocks import DECODER_STATE_BIAS, HEAD_PREFIX, Weights
from relflow.schema.address import Address
from relflow.schema.tree import Schema
from relflow.serialization.migrations import Content
from relflow.version import VERSION


@dataclass
class ModelState:
    """Everything that a model has learned. A fit or an edit creates a new one, so that a failure changes nothing.

    `weights` holds every block that was ever trained, including those that the current schema does not use.
    """

    schema: Schema
    field_stats: StatsByAddress = field(default_factory=dict)
    weights: Weights = field(default_factory=dict)
    # The names of the preprocessors that training used.
    preprocessors: list[str] = field(default_factory=list)
    # One entry for each validation of the last fit.
    history: list[dict[str, float]] = field(default_factory=list)
    # The arguments of each preprocessor, as JSON data. Format 1 files have none.
    preprocessor_arguments: list[object] | None = None
    # The version of the library that saved the file, or else that of this library.
    version: str = VERSION

    def __post_init__(self) -> None:
        self.field_stats = {
            address: self.field_stats.get(address) or FieldStats(get_state_type(node)())
            for address, node in self.schema.nodes.items()
        }

    @cached_property
    def network(self) -> Network:
        network = Network.from_weights(FeatureLayout(self.schema, self.field_stats), self.weights)
        # Replace the loaded blocks by views of the network's parameters, so that memory holds one copy.
        self.weights = self.weights | {
            key: block for key, block in network.export_weights().items() if self.has_weights(key, block)
        }
        return network

    def has_weights(self, key: WeightKey, block: Tensor) -> bool:
        return key in self.weights and self.weights[key].shape == block.shape

    def has_trained_decoder(self, address: Address) -> bool:
        return (DECODER_STATE_BIAS, address) in self.weights

    @cached_property
    def untrained_targets(self) -> list[Address]:
        """The predicted leaves whose decoder, or its last layer, was added or reset after the last fit."""
        missing_heads = {
            key[1]
            for key in self.network.export_weights()
            if key[0].startswith(HEAD_PREFIX) and key not in self.weights
        }
        return [
            address
            for address in self.schema.decodes
            if address in missing_heads or not self.has_trained_decoder(address)
        ]

    def find_untrained_blocks(self) -> list[WeightKey]:
        """Return the network's blocks that `weights` lacks, or holds in another shape. An unfitted model has none."""
        blocks = self.network.export_weights() if self.weights else {}
        return [key for key, block in blocks.items() if not self.has_weights(key, block)]

    def __getstate__(self) -> dict[str, object]:
        members = {member.name: getattr(self, member.name) for member in fields(self)}
        return members | {"field_stats": copy_field_stats(self.field_stats)}

    def to_content(self) -> Content:
        """Return the data that `write_container` saves."""
        return {
            "schema": self.schema.model_dump(),
            "field_stats": dump_field_stats(self.field_stats),
            "weights": self.weights,
            "preprocessors": self.preprocessors,
            "preprocessor_arguments": self.preprocessor_arguments,
            "history": self.history,
        }

    @classmethod
    def from_content(cls, content: Content) -> ModelState:
        schema = Schema.model_validate(content["schema"])
        field_stats = load_field_stats(schema, content["field_stats"])
        arguments = content.get("preprocessor_arguments")
        return cls(schema, field_stats, content["weights"], content["preprocessors"], content["history"], arguments)
