"""Query paths, such as `payload.orders[-8:]`, parsed into steps."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from relflow.errors import SchemaError

MAX_QUERY_LENGTH = 1024
MAX_QUERY_STEPS = 32


@dataclass(frozen=True)
class Span:
    """`[start:stop]`, with Python's meaning."""

    start: int | None
    stop: int | None


@dataclass(frozen=True)
class Each:
    """`[*]`: continue inside every element of a list."""


# A string is a struct member or map key, an integer a list position or map key, a Boolean a map key.
Step = str | int | bool | Span | Each
Path = tuple[Step, ...]

STEP = re.compile(
    r"""(?P<dot>\.?)(?P<name>[^\W\d_]\w*)
      | \[(?: (?P<text>"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*")
            | (?P<key>-?(?:0|[1-9][0-9]{0,17})|true|false)
            | (?P<start>-?[0-9]{1,18})?(?P<colon>:)(?P<stop>-?[0-9]{1,18})?
            | \* )\]""",
    re.VERBOSE,
)


@lru_cache(maxsize=4096)
def parse_query(query: str) -> Path:
    if not 0 < len(query) <= MAX_QUERY_LENGTH:
        raise SchemaError(f"A query must have 1 to {MAX_QUERY_LENGTH} characters, not {len(query)}.")
    steps: list[Step] = []
    offset = 0
    while offset < len(query):
        match = STEP.match(query, offset)
        step = None if match is None else read_step(match, first=not steps)
        if match is None or step is None:
            raise SchemaError(
                f"Cannot read {query[offset:]!r} in the query {query!r}. A query starts with a name or "
                '["any text"], and continues with .name, ["key"], [3], [-1], [a:b] or [*].'
            )
        steps.append(step)
        offset = match.end()
    if len(steps) > MAX_QUERY_STEPS:
        raise SchemaError(f"The query {query!r} has more than {MAX_QUERY_STEPS} steps.")
    return tuple(steps)


def read_step(match: re.Match[str], first: bool) -> Step | None:
    if match["name"]:
        return match["name"] if first != bool(match["dot"]) else None
    if match["text"]:
        return str(json.loads(match["text"]))
    if first:
        return None
    if match["colon"]:
        return Span(*(int(bound) if bound else None for bound in (match["start"], match["stop"])))
    return json.loads(match["key"]) if match["key"] else Each()


def paths_overlap(first: Path, second: Path) -> bool:
    """Return whether two paths through the same members can reach the same value, for some list lengths."""
    return all(map(selections_overlap, group_list_steps(first), group_list_steps(second), strict=False))


def group_list_steps(path: Path) -> list[list[Step]]:
    """Return the steps that narrow each list on a path: any slices, then a position or `[*]`."""
    groups: list[list[Step]] = [[]]
    for step in path:
        if not isinstance(step, str):
            groups[-1].append(step)
        if not isinstance(step, Span):
            groups.append([])
    return groups


def selections_overlap(first: Sequence[Step], second: Sequence[Step]) -> bool:
    # The selected positions change only at list lengths near the sums of its bounds.
    pairs = [(step.start, step.stop) if isinstance(step, Span) else (step, 0) for step in (*first, *second)]
    bounds = {abs(bound) for pair in pairs for bound in pair if isinstance(bound, int)} | {0, 1}
    for length in {a + b + extra for a in bounds for b in bounds for extra in (0, 1)}:
        a, b = select_positions(first, length), select_positions(second, length)
        if max(a.start, b.start) < min(a.stop, b.stop):
            return True
    return False


def select_positions(steps: Sequence[Step], length: int) -> range:
    positions = range(length)
    for step in steps:
        if isinstance(step, Span):
            positions = positions[step.start : step.stop]
        elif isinstance(step, int):
            positions = positions[step : step + 1 or None]
    return positions
