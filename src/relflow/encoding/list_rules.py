"""The time order and history limit of a branch's lists: learned in a fit, and applied to all later input."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Literal

import numpy as np

from relflow.datatypes.stats import FieldStats
from relflow.encoding.time_features import compute_gaps
from relflow.schema.address import Address
lazy from relflow.tables.durations import DAY, choose_calendar_zone, shift_times, to_local_times
lazy from relflow.tables.roles import ColumnRoles, ListRoles

# S: the concatenated slots of a branch's lists. Times are seconds [S], and NaN where null or hidden.

STATE_KEY = "list_rules"
# Lists count as sorted once this many pairs of adjacent items differ in time...
MIN_ORDERED_PAIRS = 8
# ...and at most this fraction of those pairs is in the other direction.
MAX_INVERSION_RATE = 0.01


@dataclass
class ListRules:
    """What a model saves about one branch's lists. It is stored in the branch's `FieldStats.state`."""

    time_field: str | None = None  # The name of the child by which items are sorted.
    order: Literal["ascending", "descending"] | None = None  # None if the training lists were not sorted.
    # The `last` and `within` of the `Related` that built the training lists.
    last: int | None = None
    within: str | None = None
    zone: str | None = None  # The calendar of `within`.
    is_daily: bool = True  # Whether all training times were midnight, in which case an item counts for its whole day.

    @classmethod
    def from_stats(cls, stats: FieldStats) -> ListRules:
        return cls(**stats.state.get(STATE_KEY, {}))

    def save_to(self, stats: FieldStats) -> None:
        stats.state = stats.state | {STATE_KEY: asdict(self)}

    def get_expired_mask(self, times: np.ndarray, cutoffs: np.ndarray) -> np.ndarray:
        """Return which items lie more than `within` before their `cutoffs` [S]."""
        if self.within and self.within.endswith("i"):  # Integer steps, which are encoded as seconds.
            return np.asarray(times < cutoffs - int(self.within[:-1]))
        starts = shift_times(to_microseconds(cutoffs), f"-{self.within}", self.zone)
        ends = shift_times(to_microseconds(times), "1d", self.zone) - 1 if self.is_daily else to_microseconds(times)
        return np.asarray((ends < starts) & ~np.isnan(times + cutoffs))


def to_microseconds(seconds: np.ndarray) -> np.ndarray:
    return np.asarray(np.round(np.nan_to_num(seconds) * 1e6), np.int64)


@dataclass
class ListRulesLearner:
    """Updates `ListRules` from each chunk of one pass over training data."""

    roles: ColumnRoles
    # By branch, time field and direction: the number of pairs of adjacent items.
    pair_counts: Counter[tuple[Address, str, str]] = field(default_factory=Counter)

    def update_rules(
        self,
        rules: ListRules,
        address: Address,
        list_roles: ListRoles | None,
        times: Mapping[str, np.ndarray],
        parent_index: np.ndarray,
    ) -> None:
        """Choose the order from the `times` of each candidate field, of which the first is preferred.

        An order is never revised, since the weights depend on it.
        """
        if rules.order is not None and (rules.time_field in times or not times):
            return
        rules.order = "ascending" if list_roles and list_roles.time and not times else None
        if rules.time_field not in times:
            rules.time_field = choose_event_time(times, parent_index)
        for name, values in times.items():
            gaps = compute_gaps(values, parent_index)
            self.pair_counts[address, name, "ascending"] += int(np.count_nonzero(gaps > 0))
            self.pair_counts[address, name, "descending"] += int(np.count_nonzero(gaps < 0))
            rising, falling = (self.pair_counts[address, name, order] for order in ("ascending", "descending"))
            has_evidence = rising + falling >= MIN_ORDERED_PAIRS or bool(list_roles and list_roles.time)
            if has_evidence and min(rising, falling) <= MAX_INVERSION_RATE * (rising + falling):
                rules.time_field, rules.order = name, "ascending" if rising >= falling else "descending"
                return

    def update_calendar(self, rules: ListRules, times: np.ndarray, zone: str | None) -> None:
        rules.zone = choose_calendar_zone(rules.zone, zone, self.roles.zone)
        local_times = to_local_times(to_microseconds(times[~np.isnan(times)]), zone)
        rules.is_daily = rules.is_daily and not (local_times % DAY).any()


def choose_event_time(times: Mapping[str, np.ndarray], parent_index: np.ndarray) -> str | None:
    """Return the first field that dates the items, for lists that no field is known to sort.

    A field does not date them if it is constant in each list, or if it ends before another field starts in most
    lists, as the release dates of films precede the views of them.
    """
    spans: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for name, values in times.items():
        starts, ends = np.full((2, parent_index.max(initial=0) + 1), np.nan)
        np.fmin.at(starts, parent_index, values)
        np.fmax.at(ends, parent_index, values)
        if (starts < ends).any():
            spans[name] = starts, ends
    for name, (starts, ends) in spans.items():
        is_varying = starts < ends
        if not any((ends < other_starts)[is_varying].mean() > 0.5 for other_starts, _ in spans.values()):
            return name
    return next(iter(times), None)


def sort_by_time(
    times: np.ndarray, parent_index: np.ndarray, descending: bool, reverse_ties: bool
) -> np.ndarray | None:
    """Return the permutation [S] that sorts each list, or None if none is needed. Items with no time stay in place."""
    rows = (times == times).nonzero()[0]
    keys, parents = -times[rows] if descending else times[rows], parent_index[rows]
    if not (reverse_ties or np.count_nonzero((keys[1:] < keys[:-1]) & (parents[1:] == parents[:-1]))):
        return None
    order = np.arange(len(times))
    order[rows] = rows[np.lexsort((-rows if reverse_ties else rows, keys, parents))]
    return order
