"""The nodes of a schema: branches, the options that all leaves share, and reductions."""

import builtins
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, ClassVar, Literal, Self, TypeIs

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from relflow.errors import SchemaError, suggest_name
from relflow.schema.address import ROOT, Address
from relflow.schema.masks import Mask, normalize_masks
from relflow.schema.options import Count, Dropout, Flag, Heads, Multiple, Options, Query
from relflow.schema.query import Path, parse_query

# Every node class by its lowercase name, which is how files refer to it.
TYPES: dict[str, type[Node]] = {}
# Loaders of the built-in datatypes by name. The `datatypes` package registers them.
BUILT_IN_TYPES: dict[str, Callable[[], type[Node]]] = {}
DECODER_OPTIONS = ("weight", "pooling", "n_heads", "ffnx", "dropout")


class Attention(Options):
    """Reduce a list to learned summaries, which also carry its count, totals and time windows.

    Attributes:
        n_outputs: How many summaries the parent receives.
        n_layers: Pooling layers. Each further layer reads the items together with the previous summary.
        n_heads: Attention heads for each summary. The default is the branch's.
        dropout: Dropout on the summaries. The default is the branch's.
        position: Whether the weights may depend on an item's position in the list.
    """

    type: Literal["attention"] = "attention"
    n_outputs: Annotated[Count, Field(le=256)] = 1
    n_layers: Multiple = 1
    n_heads: Heads | None = None
    dropout: Dropout | None = None
    position: Flag = True


class Mean(Options):
    """Reduce a list to the plain mean of its items, with no count and no weights."""

    type: Literal["mean"] = "mean"


def parse_reduction(value: object) -> object:
    if isinstance(value, Mapping):
        return (Mean if value.get("type") == "mean" else Attention)(**value)
    return value() if isinstance(value, type) and value in (Attention, Mean) else value


class Node(Options):
    """The options of branches and leaves. A schema binds a copy of each node, which gets its name and address."""

    type: ClassVar[str]

    name: str | None = Field(default=None, exclude=True, repr=False)
    address: Address = Field(default=ROOT, exclude=True, repr=False)
    query: Query | None = None
    mask: Annotated[tuple[Mask, ...], BeforeValidator(normalize_masks)] = ()
    embed: Flag = False
    description: Annotated[str, AfterValidator(lambda text: text.strip() or None)] | None = None

    def __init_subclass__(cls, abstract: bool = False) -> None:
        super().__init_subclass__()
        if not abstract:
            cls.type = cls.__dict__.get("type", cls.__name__.lower())
            if cls.type in (*BUILT_IN_TYPES, "branch") and not cls.__module__.startswith("relflow."):
                raise SchemaError(f"The type name {cls.type!r} is taken. Rename the class, or set its `type`.")
            TYPES[cls.type] = cls

    @field_validator("name", "address", mode="before")
    @classmethod
    def reject_bound_attribute(cls, value: object) -> None:
        raise ValueError("a field is named by its keyword in the parent")

    def get_explicit_options(self) -> dict[str, object]:
        return {key: value for key, value in super().get_explicit_options().items() if key not in ("name", "address")}

    def replace(self, **changes: object) -> Self:
        name = changes.pop("name", self.name)
        return super().replace(**changes).model_copy(update={"name": name, "address": self.address})

    @property
    def source(self) -> Path:
        """The steps from the parent's record to this node's data."""
        return parse_query(self.query) if self.query else () if self.address == ROOT else (str(self.name),)

    def walk(self) -> Iterator[Node]:
        """Yield this node and its descendants, parents first."""
        yield self


class Leaf(Node, abstract=True):
    """The options of every datatype.

    Attributes:
        query: A path to the value. The default is the key with the field's name.
        mask: `True` for a target, a dropout rate, or one or more `Mask` policies.
        nullable: `False` makes a null an error.
        active: `False` keeps the field and its weights, but neither reads nor predicts it.
        embed: Export the field's contextual vector.
        weight: This target's weight in the total loss.
        pooling: How the decoder gathers context: by a learned `"query"` or a plain `"mean"`.
        n_heads: The decoder's heads. The default is the root's.
        ffnx: The decoder's feed-forward width, as a multiple of `d_model`.
        dropout: Dropout in the decoder.
    """

    # The class of the datatype's own state: a dict, or a dataclass whose members all have defaults.
    state_type: ClassVar[builtins.type] = dict
    # Options that apply only while the leaf is a target, and only while it is an input.
    target_options: ClassVar[tuple[str, ...]] = ()
    input_options: ClassVar[tuple[str, ...]] = ()

    nullable: Flag = True
    active: Flag = True
    weight: Annotated[float, Field(gt=0)] = 1.0
    pooling: Literal["query", "mean"] = "query"
    n_heads: Heads | None = None
    ffnx: Multiple = 1
    dropout: Dropout | None = None

    def find_unused_options(self, is_input: bool, is_target: bool) -> dict[str, str]:
        """Map each option that cannot affect this leaf to the reason."""
        target_options = () if is_target else (*DECODER_OPTIONS, *self.target_options)
        unused = dict.fromkeys(target_options, "it is not a target (add mask=True)")
        return unused | dict.fromkeys(() if is_input else self.input_options, "it is never an input")

    @property
    def is_cutoff(self) -> bool:
        """Whether the leaf holds its record's reference time."""
        return False

    @property
    def is_listwise(self) -> bool:
        """Whether the target is scored within its list. If so, the core appends the list's index to the outputs."""
        return False


class Branch(Node):
    """A list of objects. Keywords that hold a field or a branch name its children.

    Attributes:
        fields: Children as a mapping, for generated schemas and names that are not identifiers.
        query: A path to the list. The default is the key with the branch's name.
        values: For a list of plain values rather than objects: the name of the field that reads them.
        length: The maximum number of items to keep for each parent. The default keeps all.
        overflow: With a `length`: keep the `"head"` (the default), keep the `"tail"`, raise an `"error"`, or keep a
            `"random"` window in training and the tail otherwise.
        attention: `"mha"`, `"gqa"`, `"mqa"`, or `None` for no exchange between fields or items.
        n_layers: Layers of attention over the items. With 0, fields are still mixed within each item.
        n_heads: Attention heads.
        ffnx: The feed-forward width, as a multiple of `d_model`.
        reduction: What the parent receives: `Attention()`, `Mean()`, or `None` for every slot.
        causal: Predict each item from itself and earlier items only.
        dropout: Dropout in the encoder, and the default for the reduction.
        mask: A policy that selects whole items, with everything inside them.
        embed: Export the branch's summaries.
    """

    fields: tuple[Node, ...] = ()
    values: str | None = None
    length: Count | None = None
    overflow: Literal["head", "tail", "error", "random"] | None = None
    attention: Literal["mha", "gqa", "mqa"] | None = "mha"
    n_layers: Annotated[int, Field(strict=True, ge=0, le=64)] = 1
    n_heads: Heads = 4
    ffnx: Multiple = 1
    reduction: Annotated[Attention | Mean | None, BeforeValidator(parse_reduction)] = Field(default_factory=Attention)
    causal: Flag = False
    dropout: Dropout | None = None

    def __init__(self, /, **keywords: object) -> None:
        children = {name: child for name, child in keywords.items() if is_node(child)}
        options = {name: value for name, value in keywords.items() if name not in children}
        for name in options.keys() - type(self).model_fields.keys():
            hint = (
                suggest_name(name, type(self).model_fields)
                or " A field takes a type such as rf.Number, or an rf.Branch."
            )
            raise SchemaError(f"A model or branch has no option {name!r}.{hint}")
        options["fields"] = name_children(options.get("fields"), children)
        Options.__init__(self, **options)

    @model_validator(mode="after")
    def check_overflow(self) -> Self:
        if self.length is None and self.overflow is not None:
            raise ValueError("overflow needs a length")
        if self.length is not None and self.overflow is None:
            object.__setattr__(self, "overflow", "head")
            self.model_fields_set.discard("overflow")
        return self

    @property
    def has_explicit_overflow(self) -> bool:
        """Whether `overflow` was chosen, as opposed to being the default of a `length`."""
        return self.overflow is not None and "overflow" in self.model_fields_set

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.fields:
            yield from child.walk()


def is_node(value: object) -> TypeIs[Node | type[Node]]:
    return isinstance(value, Node) or (isinstance(value, type) and issubclass(value, Node))


def name_children(fields: object, children: Mapping[str, object]) -> tuple[Node, ...]:
    """Return named copies of `fields` and `children`. If `fields` is a tuple, its nodes have names already."""
    if isinstance(fields, tuple) and all(isinstance(child, Node) for child in fields):
        pairs = [(child.name, child) for child in fields]
    elif fields is None or isinstance(fields, Mapping):
        pairs = list((fields or {}).items())
    else:
        raise SchemaError(f"`fields` must map names to fields, not be a {type(fields).__name__}.")
    nodes: dict[str, Node] = {}
    for name, child in [*pairs, *children.items()]:
        if not isinstance(name, str) or not name:
            raise SchemaError(f"A field's name must be a non-empty string, not {name!r}.")
        if name in nodes:
            raise SchemaError(f"The field {name!r} is declared twice.")
        if not is_node(child):
            raise SchemaError(f"{name!r} must be a field such as rf.Number, or an rf.Branch, not {child!r}.")
        nodes[name] = (child() if isinstance(child, type) else child).model_copy(update={"name": name})
    if not nodes:
        raise SchemaError("A model or branch needs at least one field.")
    return tuple(nodes.values())


def get_node_type(name: object) -> type[Node]:
    if isinstance(name, str) and name in BUILT_IN_TYPES:
        return BUILT_IN_TYPES[name]()
    if not isinstance(name, str) or name not in TYPES:
        hint = suggest_name(str(name), [*BUILT_IN_TYPES, *TYPES]) or " If it is your own type, import its module first."
        raise SchemaError(f"There is no field type {name!r}.{hint}")
    return TYPES[name]
