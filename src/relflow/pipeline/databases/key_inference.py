"""Primary and foreign keys from declared constraints, names, uniqueness and value containment."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum

import polars as pl

from relflow.pipeline.databases.key_columns import (
    Containment,
    KeyColumn,
    KeyRank,
    is_alias,
    list_key_columns,
    measure_containment,
)
from relflow.pipeline.databases.names import (
    ID_WORDS,
    KEY_WORDS,
    ends_with,
    get_entity_names,
    is_abbreviation,
    make_vocabulary,
    remove_key_words,
)
from relflow.pipeline.databases.sources import Constraints

SELF_ROLES = make_vocabulary("parent reply previous prev next duplicate original root predecessor successor")
PERSON_ROLES = make_vocabulary(
    "by owner author creator editor reviewer approver assignee reporter buyer seller sender recipient receiver payer "
    "payee follower followee friend referrer host guest manager supervisor boss rep representative agent salesperson"
)
PERSON_ENTITIES = make_vocabulary("user employee staff person member account customer client contact profile player")


class NameMatch(IntEnum):
    NONE = 0
    PARTIAL = 1
    FULL = 2


@dataclass
class Link:
    child: KeyColumn
    parent: KeyColumn
    score: tuple[float, ...]
    reason: str


@dataclass
class TableKeys:
    """A table's keys, with a reason for each under "primary_key" or "foreign_keys.<column>"."""

    primary_key: str | None = None
    foreign_keys: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)


def match_names(child: KeyColumn, parent: KeyColumn) -> tuple[NameMatch, int]:
    """Return how well a column's name refers to a key, and the number of letters that match."""
    is_self = child.table == parent.table
    is_generic = not parent.stem or parent.stem in (("name",), ("title",))
    names = [parent.entity, *([parent.stem] if not is_generic and parent.has_key_word else [])]
    if child.words == parent.words and not is_generic:
        return NameMatch.FULL, len("".join(child.stem))
    if not child.stem or child.is_measure:
        return NameMatch.NONE, 0
    # The role may precede the entity's name, as in `home_team_id`, or follow the key word, as in `team_id_home`.
    key_index = next((index for index, word in enumerate(child.words) if index and word in KEY_WORDS), None)
    subject = remove_key_words(child.words[:key_index])
    subject = subject[:-1] if len(subject) > 1 and subject[-1].isdigit() else subject
    key_words = KEY_WORDS.intersection(child.words)
    for name in sorted(names, key=len, reverse=True):
        if ends_with(subject, name):
            if is_self and "".join(child.stem) == "".join(name):
                return NameMatch.NONE, 0  # A second identifier of the same row, such as `order_number`.
            has_same_suffix = bool(key_words & (ID_WORDS | set(parent.words)))
            if has_same_suffix or "".join(child.words) == "".join(name):
                return NameMatch.FULL if has_same_suffix else NameMatch.PARTIAL, len("".join(name))
            return (NameMatch.PARTIAL, len("".join(name))) if not is_self else (NameMatch.NONE, 0)
    if key_words and subject and not is_self and is_abbreviation(subject[-1], parent.entity[-1]):
        return NameMatch.PARTIAL, len(subject[-1])
    if not is_generic and ends_with(child.words, parent.words):
        return NameMatch.PARTIAL, len("".join(parent.stem))
    return NameMatch.NONE, 0


def match_role(child: KeyColumn, parent: KeyColumn) -> bool:
    """Return whether a column names a role, such as `parent_id` or `created_by`, that the key's table can have."""
    words = child.stem
    if not words or child.is_measure or parent.rank < KeyRank.KEY_SUFFIX:
        return False
    is_self, role = child.table == parent.table, words[-2] if words[-1] in ("to", "of") and words[1:] else words[-1]
    if role in SELF_ROLES or words == ("report", "to"):
        return is_self
    return role in PERSON_ROLES and bool(PERSON_ENTITIES.intersection(parent.entity[-1:]))


def covers_key_range(child: KeyColumn, parent: KeyColumn, containment: Containment) -> bool:
    """Return whether an identifier column spans a dense integer key, from its first values to its last."""
    if containment.share < 1 or containment.reach < max(0.95, 1 - 5 / containment.value_count):
        return False
    if child.words and len(child.words[0]) > 3 and parent.entity[-1].startswith(child.words[0]):
        return containment.value_count == len(parent.values) or child.has_key_word
    return child.has_key_word and containment.value_count >= 30


def evaluate_link(child: KeyColumn, parent: KeyColumn) -> Link | None:
    """Return the link from a column to a candidate key, if names and values support it."""
    match, letter_count = match_names(child, parent)
    is_role = not match and match_role(child, parent)
    has_same_name = child.words == parent.words
    if not match and not is_role:
        is_own_key = child.rank >= KeyRank.OWN_NAME and parent.table != child.table
        if child.is_integer != parent.is_integer or (is_own_key and child.is_unique):
            return None
        if child.is_integer and parent.rank == KeyRank.UNNAMED:
            return None
    if not parent.is_unique:
        return None
    if child.is_unique and len(child.values):
        # Of two tables with one row per key, the parent is the one that the key is named after, or else the larger.
        order = [
            (key.names_own_table, min(key.rank, KeyRank.OWN_NAME), len(key.values), key.table)
            for key in (child, parent)
        ]
        if child.names_own_table and child.table != parent.table and len(child.entity) >= len(parent.entity):
            return None
        if (has_same_name or not match) and not (is_role and not child.is_first) and order[0] >= order[1]:
            return None
    containment = measure_containment(child, parent)
    target = f"{parent.table}.{parent.name}"
    is_contained = containment.share >= 0.9
    if match == NameMatch.FULL and parent.rank > KeyRank.UNNAMED:
        minimum_share = 0.1 if parent.rank >= KeyRank.OWN_NAME else 0.5
        is_link = containment.share >= minimum_share or not containment.value_count
        evidence = f"its name matches {target}"
    elif match or is_role:
        is_spread = containment.reach >= 0.5 or containment.is_significant
        is_link = is_contained and (is_spread or (is_role and (child.table == parent.table or child.has_key_word)))
        evidence = f"its name is a role of {parent.table}" if is_role else f"its name resembles {target}"
    else:
        is_dense_link = child.is_integer and is_contained and covers_key_range(child, parent, containment)
        is_link = is_contained and (containment.is_significant or is_dense_link)
        evidence = f"its values match {target} beyond chance"
    if not is_link or (child.table == parent.table and is_alias(child, parent)):
        return None
    strength = 3 if match == NameMatch.FULL else 2 if match or is_role else 1
    ownership = (parent.rank, parent.names_own_table and bool(match))
    score = (strength, letter_count, *ownership, round(containment.share, 2), containment.reach, len(parent.values))
    coverage = f"{containment.share:.0%} of its values are keys" if containment.value_count else "it is empty"
    return Link(child, parent, score, f"{evidence}, and {coverage}")


def iter_declared_links(
    columns: Mapping[str, list[KeyColumn]], constraints: Mapping[str, Constraints]
) -> Iterator[Link]:
    for table, declared in constraints.items():
        for child in columns[table]:
            if child.name not in declared.foreign_keys:
                continue
            parent_table, parent_name = declared.foreign_keys[child.name]
            for parent in columns.get(parent_table, []):
                is_target = parent.name.casefold() == parent_name.casefold() if parent_name else parent.is_declared
                if is_target and parent.is_unique:
                    yield Link(child, parent, (4,), "declared constraint")


def select_best_links(links: list[Link]) -> list[Link]:
    best: dict[KeyColumn, Link] = {}
    for link in links:
        if link.child not in best or link.score > best[link.child].score:
            best[link.child] = link
    return list(best.values())


def choose_primary_key(columns: list[KeyColumn], links: list[Link]) -> KeyColumn | None:
    """Return the unique column that other tables refer to or, failing that, the one that is named like a key."""
    references = Counter[KeyColumn]()
    for link in links:
        # A named key gives way to another unique column only if references to that column have matching names.
        has_named_rival = link.parent.rank == KeyRank.UNNAMED and any(
            column.rank >= KeyRank.OWN_NAME and column.is_unique for column in columns
        )
        references[link.parent] += 0 if has_named_rival and link.score[0] < 2 else int(link.score[0]) ** 2
    linked = {link.child for link in links}
    candidates = [
        column
        for column in columns
        if column.is_declared
        or (references[column] and (column not in linked or column.rank >= KeyRank.OWN_NAME))
        or (column not in linked and column.rank >= (KeyRank.KEY_SUFFIX if column.is_first else KeyRank.OWN_NAME))
    ]
    candidates.sort(key=lambda column: (column.is_declared, references[column], column.rank), reverse=True)
    return next((column for column in candidates if column.is_unique), None)


def explain_primary_key(key: KeyColumn | None, columns: list[KeyColumn], links: list[Link]) -> str:
    if key is None:
        rejected = [column.name for column in columns if column.rank >= KeyRank.OWN_NAME and not column.is_unique]
        return f"{rejected[0]} has nulls or repeated values" if rejected else "no unique column identifies a row"
    if key.is_declared:
        return "declared constraint"
    children = sorted({link.child.table for link in links if link.parent is key})
    return f"unique, and referenced by {', '.join(children)}" if children else "unique, and named like a key"


def infer_keys(frames: Mapping[str, pl.DataFrame], constraints: Mapping[str, Constraints]) -> dict[str, TableKeys]:
    """Return the primary key and the foreign keys of each table."""
    entities = get_entity_names(frames)
    columns = {
        table: list_key_columns(table, entities[table] or (table,), frame, constraints.get(table, Constraints()))
        for table, frame in frames.items()
    }
    children = [column for table_columns in columns.values() for column in table_columns]
    declared_tables = {column.table for column in children if column.is_declared and column.is_unique}
    parents = [
        column
        for column in children
        if (column.is_declared or column.table not in declared_tables)
        and (column.rank > KeyRank.UNNAMED or column.is_first or not column.is_integer)
    ]
    links = list(iter_declared_links(columns, constraints))
    for child in children:
        declared = constraints.get(child.table, Constraints()).foreign_keys
        if child.name not in declared:
            found = (evaluate_link(child, parent) for parent in parents if parent is not child)
            # A table that declares its foreign keys is unlikely to have others that only their values reveal.
            links += [link for link in found if link and (not declared or link.score[0] > 1)]

    best_links = select_best_links(links)
    primary_keys = {table: choose_primary_key(columns[table], best_links) for table in frames}
    links = select_best_links([link for link in links if primary_keys[link.parent.table] is link.parent])
    result = {}
    for table, key in primary_keys.items():
        keys = result[table] = TableKeys(key.name if key else None)
        keys.reasons["primary_key"] = explain_primary_key(key, columns[table], links)
        for link in sorted(links, key=lambda link: children.index(link.child)):
            if link.child.table == table:
                keys.foreign_keys[link.child.name] = link.parent.table
                keys.reasons[f"foreign_keys.{link.child.name}"] = link.reason
    return result
