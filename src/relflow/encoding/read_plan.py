"""What a model reads from a source in one stage, computed once from its schema and statistics."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from relflow.datatypes.base import Datatype
from relflow.datatypes.capabilities import TemporalType
from relflow.datatypes.stats import StatsByAddress
from relflow.encoding.list_rules import ListRules
from relflow.errors import DataError
from relflow.io.processors import Processor, iter_processed_parts
from relflow.io.projection import ColumnProjection, ParseTypes
from relflow.io.sources import Part
from relflow.schema.address import ROOT, Address
from relflow.schema.masks import Stage
from relflow.schema.nodes import Branch, Node
from relflow.schema.query import Path, parse_query
from relflow.schema.tree import Schema
lazy from relflow.tables.roles import ColumnRoles, ListRoles

# A record may hold this many items, divided by the larger of `d_model` and 4 times the number of fields read.
MAX_RECORD_CELLS = 1 << 25


@dataclass
class BranchPlan:
    """What to read in the items of one branch."""

    branch: Branch
    source: Path
    is_read: bool
    rules: ListRules
    leaves: list[tuple[Datatype, Path]] = field(default_factory=list)
    children: list[BranchPlan] = field(default_factory=list)
    # The temporal leaves, by name, that are inputs at prediction for at least some items.
    time_leaves: dict[str, TemporalType] = field(default_factory=dict)

    @cached_property
    def reads_entries(self) -> bool:
        """Whether an object or a map is read as a list of its entries."""
        return not self.branch.values and all(child.source[0] in ("key", "value") for child in self.branch.fields)

    @cached_property
    def has_plain_source(self) -> bool:
        """Whether the branch reads a whole list, as opposed to a slice of one."""
        return all(isinstance(step, str) for step in self.source)


class ReadPlan:
    """The leaves, branches and selectors to read in a stage."""

    def __init__(self, schema: Schema, field_stats: StatsByAddress, stage: Stage) -> None:
        self.schema, self.field_stats, self.stage = schema, field_stats, stage
        targets = set(schema.get_targets(stage))
        self.leaves: dict[Address, Datatype] = {
            address: leaf
            for address, leaf in schema.active_leaves.items()
            if isinstance(leaf, Datatype) and self.is_leaf_read(address, address in targets)
        }
        required = {*self.leaves, *targets, *(schema.embed if stage == Stage.predict else ())}
        self.branches = {branch for address in required for branch in (*address.ancestors, address)} | {ROOT}
        self.selectors: dict[Address, dict[str, Address]] = {address: {} for address in schema.branches}
        self.projection = self.build_projection()
        self.levels: dict[Address, BranchPlan] = {}
        self.add_branch_plan(schema.fields)
        self.temporal_leaves = [leaf for leaf in self.leaves.values() if isinstance(leaf, TemporalType)]
        self.cutoff = next((leaf for leaf in self.levels[ROOT].time_leaves.values() if leaf.is_cutoff), None)
        self.max_record_items = MAX_RECORD_CELLS // max(schema.d_model, 4 * len(self.leaves))

    def is_leaf_read(self, address: Address, is_target: bool) -> bool:
        is_hidden = self.schema.is_hidden
        if self.stage == Stage.train:
            return is_target or not is_hidden(address) or not is_hidden(address, self.stage)
        if is_target and (self.stage != Stage.predict or self.schema.nodes[address].query):
            return True
        # A field becomes an input only in a fit, so that adding one changes no prediction.
        return self.field_stats[address].is_input and not is_hidden(address, self.stage)

    def build_projection(self) -> ColumnProjection:
        schema, root_stats = self.schema, self.field_stats[ROOT]
        projection = ColumnProjection(records_text_formats=self.stage == Stage.train)
        projection.text_formats = root_stats.state.setdefault("text_formats", {})
        for address, node in schema.nodes.items():
            level = address if isinstance(node, Branch) else address.parent
            if address in self.branches:
                self.selectors[level] |= {
                    mask.query: address for mask in node.mask if mask.query and mask.applies_to(self.stage)
                }
            if address == ROOT:
                projection.get_or_add_node(node.source)
            elif address in self.leaves or (address in self.branches and isinstance(node, Branch)):
                self.project_node(projection, node)
            elif address.parent in self.branches and not schema.branches[address.parent].values:
                parent = projection.get_or_add_node(schema.get_full_path(address.parent, ()))
                parent.unread_keys.add(str(node.source[0]))
        for level, queries in self.selectors.items():
            for query in queries:
                projection.get_or_add_node(schema.get_full_path(level, parse_query(query))).parse_type = "boolean"
        return projection

    def project_node(self, projection: ColumnProjection, node: Node) -> None:
        address, stats = node.address, self.field_stats[node.address]
        is_label = address in self.leaves and self.schema.is_hidden(address)
        for stop in range(len(node.source)):
            member = projection.get_or_add_node(self.schema.get_full_path(address.parent, node.source[: stop + 1]))
            member.compares_records = self.stage != Stage.predict
            member.is_optional &= member.compares_records or bool(stats.has_nulls)
            # An earlier fit proves that an input's key is spelled correctly. A label must be present in every call.
            member.is_found |= stats.has_nulls is not None and not is_label
        if isinstance(node, Datatype):
            member.parse_type = node.get_parse_type(stats.state)
        elif isinstance(node, Branch):
            member.element = member.element or ColumnProjection()
            if not node.values:
                # Marks the elements as objects, even if none of their keys is read.
                member.element.unread_keys.add(None)

    def add_branch_plan(self, branch: Branch) -> BranchPlan:
        address = branch.address
        plan = BranchPlan(
            branch, branch.source, address in self.branches, ListRules.from_stats(self.field_stats[address])
        )
        self.levels[address] = plan
        for child in branch.fields:
            if isinstance(child, Branch):
                plan.children.append(self.add_branch_plan(child))
            elif leaf := self.leaves.get(child.address):
                plan.leaves.append((leaf, leaf.source))
                if isinstance(leaf, TemporalType) and not self.schema.is_hidden(leaf.address):
                    plan.time_leaves[str(leaf.name)] = leaf
        return plan

    @cached_property
    def parse_types(self) -> dict[str, str]:
        """The top-level columns to read, each with the parse type of its cells in a text file."""
        return {name: member.parse_type for name, member in self.projection.members.items()}

    def iter_parts(self, data: object, processors: Sequence[Processor], parse_types: ParseTypes) -> Iterator[Part]:
        """Yield the records of `data` after preprocessing, in bounded parts."""
        states = {address: stats.state for address, stats in self.field_stats.items()} if processors else {}
        context = {"strata": self.stage, "schema": self.schema, "encoding_context": states}
        parts = iter_processed_parts(data, self.projection, processors, parse_types, context)
        return map(self.check_history_limits, parts) if self.unenforceable_limits else parts

    def find_list_roles(self, address: Address, roles: ColumnRoles) -> ListRoles | None:
        """Return how `nest` built the list column that a branch reads."""
        path = tuple(step for step in self.schema.get_full_path(address, ()) if isinstance(step, str))
        return next((list_roles for list_roles in roles.lists if list_roles.path == path), None)

    def can_apply_within(self, plan: BranchPlan) -> bool:
        return self.cutoff is not None and plan.rules.time_field in plan.time_leaves and plan.has_plain_source

    @cached_property
    def unenforceable_limits(self) -> list[BranchPlan]:
        """The branches with a history limit that cannot be applied to their items, and is compared instead."""
        return [
            plan
            for plan in self.levels.values()
            if self.stage != Stage.train
            and plan.is_read
            and (
                (plan.rules.within and not self.can_apply_within(plan))
                or (plan.rules.last and not plan.has_plain_source)
            )
        ]

    def check_history_limits(self, part: Part) -> Part:
        roles = ColumnRoles.read(part)
        for plan in self.unenforceable_limits:
            address, rules = plan.branch.address, plan.rules
            actual = self.find_list_roles(address, roles)
            if actual and (actual.last, actual.within) != (rules.last, rules.within):
                raise DataError(
                    f"{address} was trained on lists built with last={rules.last}, within={rules.within!r}, but these "
                    f"have last={actual.last}, within={actual.within!r}. Pass the training options to Related.",
                    field=address.dotted,
                )
        return part
