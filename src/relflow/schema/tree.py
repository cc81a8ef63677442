"""A bound and validated tree of nodes, and its derived properties."""

import json
from collections.abc import Iterator
from functools import cached_property

from relflow.errors import SchemaError, suggest_name
from relflow.schema.address import ROOT, Address
from relflow.schema.dump import OptionsDump, dump_options, load_node
from relflow.schema.leakage import check_leakage
from relflow.schema.masks import Mask, Stage
from relflow.schema.nodes import Branch, Leaf, Node, is_node
from relflow.schema.presets import Preset, parse_preset
from relflow.schema.query import Each, Path
from relflow.schema.validation import check_options

MAX_DEPTH = 16
MAX_FIELDS = 10_000
MAX_WIDTH = 8192


class Schema:
    """The declared shape of a record. It is immutable: an edit builds a new one."""

    def __init__(self, root: Branch, d_model: int, preset: Preset | None = None) -> None:
        if type(d_model) is not int or not 0 < d_model <= MAX_WIDTH:
            raise SchemaError(f"d_model must be a whole number from 1 to {MAX_WIDTH}, not {d_model!r}.")
        self.d_model = d_model
        self.preset = preset
        self.nodes: dict[Address, Node] = {}
        self.fields: Branch = self.bind_node(root, ROOT)
        self.branches = {address: node for address, node in self.nodes.items() if isinstance(node, Branch)}
        self.requests = {address: node for address, node in self.nodes.items() if isinstance(node, Leaf)}
        self.active_leaves = {address: leaf for address, leaf in self.requests.items() if leaf.active}
        check_options(self.nodes, d_model)
        check_leakage(self)

    @classmethod
    def from_tree(cls, /, **keywords: object) -> Schema:
        """Build a schema from the keywords of `Model`."""
        model_keys = [key for key in ("d_model", "name", "preset") if key in keywords and not is_node(keywords[key])]
        options = {key: keywords.pop(key) for key in model_keys}
        preset, name = parse_preset(options.get("preset")), options.get("name")
        if name is not None and not isinstance(name, str):
            raise SchemaError(f"A model's name must be a string, not {name!r}.")
        root = Branch(**keywords).model_copy(update={"name": name})
        given = options | root.get_explicit_options()
        required = ("d_model", "n_layers", "n_heads") if root.attention else ("d_model", "n_heads")
        if preset is None and (missing := [key for key in required if key not in given]):
            raise SchemaError(f"Model needs {', '.join(missing)}, or use a preset such as rf.Model.xs(...).")
        return cls(root, options.get("d_model", preset.d_model if preset else 0), preset)  # type: ignore[arg-type]

    def bind_node[NodeType: Node](self, node: NodeType, address: Address) -> NodeType:
        """Register copies of `node` and its descendants that have their addresses and the preset's defaults."""
        if len(address.names) > MAX_DEPTH + 1:
            raise SchemaError(f"{address} is nested more than {MAX_DEPTH} branches deep.")
        if len(self.nodes) > MAX_FIELDS:
            raise SchemaError(f"A schema may have at most {MAX_FIELDS:,} fields.")
        self.nodes[address] = node  # Reserves the key, so that a parent precedes its children.
        if self.preset:
            preset_options = self.preset.get_defaults(node, is_root=address == ROOT).items()
            if defaults := {key: value for key, value in preset_options if key not in node.model_fields_set}:
                node = node.replace(**defaults)
        update: dict[str, object] = {"address": address}
        if isinstance(node, Branch):
            update["fields"] = tuple(self.bind_node(child, address.get_child(str(child.name))) for child in node.fields)
        self.nodes[address] = bound = node.model_copy(update=update)
        return bound

    def find(self, address: str) -> Node:
        """Return the node at an address, which may also be written with dots or as a plain name."""
        if Address(address) in self.nodes:
            return self.nodes[Address(address)]
        for candidate, node in self.nodes.items():
            if address in (candidate.dotted, "/".join(candidate.names), "/" + "/".join(candidate.names)):
                return node
        raise SchemaError(f"The schema has no field {address!r}.{suggest_name(Address(address), self.nodes)}")

    def get_masks(self, address: Address) -> Iterator[tuple[Address, Mask]]:
        """Yield the masks that apply to a node, each with the node that declares it."""
        return ((owner, mask) for owner in (*address.ancestors, address) for mask in self.nodes[owner].mask)

    def is_hidden(self, address: Address, stage: Stage = Stage.predict) -> bool:
        """Return whether a leaf is never an input in `stage`."""
        complete_masks = (mask for _, mask in self.get_masks(address) if mask.query is None and mask.rate is None)
        return not self.requests[address].active or any(mask.applies_to(stage) for mask in complete_masks)

    def get_targets(self, stage: Stage) -> list[Address]:
        return [
            address
            for address in self.active_leaves
            if any(mask.reconstruct and mask.applies_to(stage) for _, mask in self.get_masks(address))
        ]

    @cached_property
    def objectives(self) -> list[Address]:
        """The leaves that training learns to predict."""
        return self.get_targets(Stage.train)

    @cached_property
    def decodes(self) -> list[Address]:
        """The leaves that `predict` outputs."""
        return self.get_targets(Stage.predict)

    @cached_property
    def embed(self) -> list[Address]:
        return [address for address, node in self.nodes.items() if node.embed and getattr(node, "active", True)]

    @cached_property
    def cutoff(self) -> Address | None:
        return next((address for address, leaf in self.requests.items() if leaf.is_cutoff), None)

    @cached_property
    def branch_outputs(self) -> dict[Address, int | None]:
        """How many vectors each branch sends to its parent, or None where that depends on the data."""
        outputs: dict[Address, int | None] = {}
        for address, branch in reversed(self.branches.items()):
            slots = [
                int(child.active) if isinstance(child, Leaf) else outputs[child.address] for child in branch.fields
            ]
            length = 1 if address == ROOT else branch.length
            if all(count == 0 for count in slots):
                outputs[address] = 0
            elif branch.reduction is not None:
                outputs[address] = getattr(branch.reduction, "n_outputs", 1)
            else:
                outputs[address] = None if length is None or None in slots else length * sum(filter(None, slots))
        return {address: outputs[address] for address in self.branches}

    def get_full_path(self, branch: Address, last: Path) -> Path:
        """Return the steps from the row to `last`, read inside each item of a branch."""
        node = self.branches[branch]
        if branch == ROOT:
            return (*node.source, *last)
        # In a list of plain values, the name given by `values` stands for the element itself.
        return self.get_full_path(branch.parent, (*node.source, Each(), *(last[1:] if node.values else last)))

    def model_dump(self, *, exclude_unset: bool = False) -> OptionsDump:
        """Return the schema as plain data. Each node has a `type`, and each child a `name`."""
        preset = self.preset and dump_options(self.preset, exclude_unset=True)
        return {"d_model": self.d_model, "preset": preset, "fields": dump_options(self.fields, exclude_unset)}

    def model_dump_json(self) -> str:
        return json.dumps(self.model_dump())

    @classmethod
    def model_validate(cls, dump: OptionsDump) -> Schema:
        preset = Preset(**dump["preset"]) if dump["preset"] else None
        return cls(load_node(dump["fields"]), dump["d_model"], preset)  # type: ignore[arg-type]

    @classmethod
    def model_validate_json(cls, text: str) -> Schema:
        return cls.model_validate(json.loads(text))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self.model_dump() == other.model_dump()
