"""Collation: from encoded records to one masked batch. Whatever is derived from values uses only visible ones."""

import numpy as np

from relflow.batching.batch import Batch, JoinIndices
from relflow.batching.feature_layout import FeatureLayout
from relflow.batching.features import LevelFeatures
from relflow.batching.key_matching import KeyMatcher
from relflow.batching.sequences import SequenceBuilder
from relflow.batching.targets import build_target, select_positions
from relflow.batching.visibility import Visibility
from relflow.encoding.masking import ExtraMasks
from relflow.encoding.records import EncodedRecords
from relflow.schema.address import Address
from relflow.schema.masks import Stage


class Collator:
    """Builds one batch. `rng` draws the sampled masks and, in training, the augmentations and sampled classes."""

    def __init__(
        self,
        layout: FeatureLayout,
        records: EncodedRecords,
        stage: Stage,
        rng: np.random.Generator | None = None,
        extra: ExtraMasks | None = None,
    ) -> None:
        self.layout, self.records, self.stage, self.rng = layout, records, stage, rng
        self.visibility = Visibility(layout, records, stage, rng, extra)
        self.selections = self.visibility.selections

    def collate(self, with_targets: bool = True) -> Batch:
        layout, records, visibility = self.layout, self.records, self.visibility
        training_rng = self.rng if self.stage == Stage.train else None
        features = {address: LevelFeatures(level, visibility, training_rng) for address, level in layout.levels.items()}
        joins = self.match_keys(features) if layout.join_leaves else None
        sequences = SequenceBuilder(layout, visibility)
        for address, level in reversed(layout.levels.items()):
            sequences.add_level(level, records.levels[address].offsets, features[address])
        targets = {
            address: build_target(layout, records, visibility, address, training_rng)
            if with_targets
            else select_positions(layout, visibility, address)
            for address in layout.schema.objectives
            if self.selections[address].reconstructed is not False
        }
        return Batch(len(records), sequences.levels, joins, targets)

    def match_keys(self, features: dict[Address, LevelFeatures]) -> JoinIndices | None:
        """Write every join's features, and return the indices of the joins that exchange messages."""
        layout, visibility, keys = self.layout, self.visibility, {}
        for address, leaf in layout.join_leaves.items():
            level_features = features[layout.parents[address]]
            if address in visibility.values:
                hashes = leaf.compute_join_keys(visibility.values[address], layout.field_stats[address].state)
                is_visible = level_features.visible_masks.get(address)
                keys[address] = hashes if is_visible is None else hashes * is_visible
            else:
                keys[address] = np.zeros(level_features.item_count, np.int64)
        matcher = KeyMatcher(layout, keys, visibility.get_ancestor_index)
        for address, level in layout.levels.items():
            matrix = features[address].matrix
            for join in level.joins:
                matcher.write_match_features(join, matrix[level.spans[join.get_weight_key("match")]])
                if span := level.spans.get(join.get_weight_key("recency")):
                    sender_features = features[layout.parents[join.sender]]
                    if (time := sender_features.level.times[0]) in visibility.timestamps:
                        ages = layout.temporal_leaves[time].get_scaled_age(sender_features.get_content(time))
                        matcher.write_recency_features(join, visibility.timestamps[time], ages, matrix[span])
        return matcher.compute_join_indices() if layout.key_groups else None
