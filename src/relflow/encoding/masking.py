"""Resolving mask policies to the values that they select."""

import weakref
import zlib
from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np

from relflow.schema.address import Address
from relflow.schema.masks import Mask, Stage
from relflow.schema.nodes import Branch, Node
from relflow.schema.tree import Schema

# One flag for each item [N], or one for all.
type Flags = bool | np.ndarray


class MaskSelection(NamedTuple):
    masked: Flags = False
    skipped: Flags = False
    reconstructed: Flags = False

    @classmethod
    def from_mask(cls, mask: Mask, flags: Flags) -> MaskSelection:
        return cls(not mask.skip and flags, mask.skip and flags, mask.reconstruct and flags)

    def merge(self, other: MaskSelection) -> MaskSelection:
        if self is EMPTY_SELECTION:
            return other
        return MaskSelection(*(a is True or b is True or a | b for a, b in zip(self, other, strict=True)))


EMPTY_SELECTION = MaskSelection()
# Additional selections by node, as explanations make them.
type ExtraMasks = Mapping[Address, MaskSelection]
type Selections = dict[Address, MaskSelection]


class MaskedLevel(Protocol):
    """The items of one branch, flattened or encoded."""

    offsets: np.ndarray
    selectors: dict[str, np.ndarray]

    @property
    def parent(self) -> np.ndarray: ...


class MaskPlan(NamedTuple):
    """The policies that apply in one stage."""

    constant: Selections  # Of the policies that select every item.
    variable: list[tuple[Node, int, Mask]]  # The others, each with its owner and its index among the owner's.


# By stage and `id(schema)`, since a schema is not hashable. An entry is removed with its schema.
MASK_PLANS: dict[tuple[Stage, int], MaskPlan] = {}


def get_mask_plan(schema: Schema, stage: Stage) -> MaskPlan:
    key = stage, id(schema)
    if (plan := MASK_PLANS.get(key)) is None:
        plan = MaskPlan(dict.fromkeys(schema.nodes, EMPTY_SELECTION), [])
        for node in schema.nodes.values():
            for index, mask in enumerate(node.mask):
                if mask.applies_to(stage) and mask.query is None and mask.rate is None:
                    add_selection(plan.constant, node, MaskSelection.from_mask(mask, True), {})
                elif mask.applies_to(stage):
                    plan.variable.append((node, index, mask))
        MASK_PLANS[key] = plan
        weakref.finalize(schema, MASK_PLANS.pop, key, None)
    return plan


def resolve_masks(
    schema: Schema,
    stage: Stage,
    levels: Mapping[Address, MaskedLevel],
    rng: np.random.Generator | None = None,
    extra: ExtraMasks | None = None,
) -> Selections:
    """Return every node's selection, which includes those of its ancestors.

    At most one number is drawn from `rng`. Each sampled policy derives its own stream from that number and its
    owner's address, so its sample does not depend on the policies of other nodes.
    """
    plan = get_mask_plan(schema, stage)
    selections, seed = plan.constant.copy(), None
    for node, index, mask in plan.variable:
        level = levels[node.address if isinstance(node, Branch) else node.address.parent]
        if mask.query is not None and mask.query not in level.selectors:
            continue  # The stage reads nothing in this branch.
        flags: Flags = True if mask.query is None else level.selectors[mask.query]
        if mask.rate is not None:
            assert rng is not None
            seed = int(rng.integers(2**32)) if seed is None else seed
            stream = np.random.default_rng([seed, zlib.crc32(node.address.encode()), index])
            flags = flags & (stream.random(level.offsets[-1], np.float32) < mask.rate)
        add_selection(selections, node, MaskSelection.from_mask(mask, flags), levels)
    for address, selection in extra.items() if extra else ():
        add_selection(selections, schema.nodes[address], selection, levels)
    return selections


def add_selection(
    selections: Selections, node: Node, selection: MaskSelection, levels: Mapping[Address, MaskedLevel]
) -> None:
    """Merge `selection` into those of `node` and its descendants."""
    selections[node.address] = selections[node.address].merge(selection)
    for child in node.fields if isinstance(node, Branch) else ():
        inherited = selection
        if isinstance(child, Branch):
            inherited = MaskSelection(
                *(flags if isinstance(flags, bool) else flags[levels[child.address].parent] for flags in selection)
            )
        add_selection(selections, child, inherited, levels)
