"""Masking policies, which select the hidden inputs and the targets."""

from collections.abc import Mapping
from enum import IntEnum, StrEnum

from pydantic import model_validator

from relflow.schema.options import Flag, Options, Probability, Query


class Stage(StrEnum):
    """The stage that data passes through."""

    train = "train"
    validate = "validate"
    test = "test"
    predict = "predict"


class ValueState(IntEnum):
    """The state of one value."""

    valued = 0
    null = 1
    padded = 2
    masked = 3
    other = 4


class Mask(Options):
    """Hide some occurrences of a node, and perhaps learn to predict them.

    Attributes:
        query: A Boolean selector beside the value. Without one, every occurrence is eligible.
        rate: The fraction of eligible occurrences to sample. Without one, all are selected.
        skip: Omit the selected values, instead of replacing them with a learned mask embedding.
        reconstruct: Predict the selected values.
        dropout: Apply in training only. The default is `not reconstruct`.
    """

    query: Query | None = None
    rate: Probability | None = None
    skip: Flag = False
    reconstruct: Flag = False
    dropout: Flag = True

    @model_validator(mode="before")
    @classmethod
    def apply_defaults(cls, options: dict[str, object]) -> dict[str, object]:
        if options.get("dropout") is None:
            options = options | {"dropout": not options.get("reconstruct")}
        if options["dropout"] and options.get("reconstruct"):
            raise ValueError("dropout=True and reconstruct=True cannot be combined")
        return options | {"rate": None} if options.get("rate") == 1 else options

    def applies_to(self, stage: Stage) -> bool:
        if self.dropout:
            return stage == Stage.train
        return self.rate is None or stage != Stage.predict

    @property
    def unconditional(self) -> bool:
        """Whether it selects every occurrence in every stage."""
        return self.query is None and self.rate is None and not self.dropout


def normalize_masks(mask: object) -> tuple[Mask, ...]:
    """Convert any form of the `mask` option to distinct policies."""
    if isinstance(mask, bool):
        return (Mask(skip=True, reconstruct=True),) if mask else ()
    if isinstance(mask, float):
        return normalize_masks(Mask(rate=mask))
    if isinstance(mask, Mapping):
        return normalize_masks(Mask(**mask))
    if isinstance(mask, Mask):
        return () if mask.rate == 0 else (mask,)
    if isinstance(mask, list | tuple):
        return tuple(dict.fromkeys(policy for member in mask for policy in normalize_masks(member)))
    raise ValueError("a mask is True, False, a rate such as 0.15, an rf.Mask, or a list of those")
