"""Size presets. A preset fills the options that were omitted, at every depth."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from relflow.errors import SchemaError
from relflow.schema.nodes import Attention, Branch, Mean, Node, parse_reduction
from relflow.schema.options import Count, Dropout, Heads, Multiple, Options


class LeafDefaults(Options):
    n_heads: Heads | None = None
    ffnx: Multiple = 1
    dropout: Dropout | None = None


class BranchDefaults(Options):
    n_layers: int = 1
    n_heads: Heads = 4
    ffnx: Multiple = 1
    attention: str | None = "mha"
    reduction: Annotated[Attention | Mean | None, BeforeValidator(parse_reduction)] = Field(default_factory=Attention)
    dropout: Dropout | None = None


class Preset(Options):
    """Defaults for the root, for every other branch and for every leaf."""

    name: str
    d_model: Count
    root: BranchDefaults
    branch: BranchDefaults
    leaf: LeafDefaults

    def get_defaults(self, node: Node, is_root: bool) -> dict[str, object]:
        return (self.root if is_root else self.branch if isinstance(node, Branch) else self.leaf).get_explicit_options()


# Width, heads, layers of the root and of a branch, outputs of the root and of a branch.
SIZES = {
    "xs": (64, 2, 1, 1, 1, 1),
    "sm": (128, 4, 2, 1, 2, 2),
    "md": (256, 8, 3, 2, 4, 4),
    "lg": (384, 8, 4, 2, 8, 4),
    "xl": (512, 8, 6, 3, 16, 8),
}


def get_preset(name: str) -> Preset:
    width, heads, root_layers, layers, root_outputs, outputs = SIZES[name]
    return Preset(
        name=name,
        d_model=width,
        root=BranchDefaults(n_layers=root_layers, n_heads=heads, ffnx=4, reduction=Attention(n_outputs=root_outputs)),
        branch=BranchDefaults(n_layers=layers, n_heads=heads, reduction=Attention(n_outputs=outputs)),
        leaf=LeafDefaults(n_heads=heads),
    )


def parse_preset(preset: object) -> Preset | None:
    """Convert a name or a mapping to a `Preset`."""
    if preset is None or isinstance(preset, Preset):
        return preset
    if isinstance(preset, Mapping):
        return Preset(**preset)
    if str(preset) not in SIZES:
        raise SchemaError(f"There is no preset {preset!r}. Choose from {', '.join(SIZES)}.")
    return get_preset(str(preset))


def factory(preset: Preset | str) -> Any:
    """Return a class method for a subclass of `Model` that builds models with this preset."""

    def build_model[ModelType](cls: Callable[..., ModelType], /, **keywords: object) -> ModelType:
        return cls(preset=preset, **keywords)

    build_model.__doc__ = f"A model with the `{preset if isinstance(preset, str) else preset.name}` preset's sizes."
    return classmethod(build_model)
