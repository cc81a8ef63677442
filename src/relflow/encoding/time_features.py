"""Reference times and gaps, computed from visible times only."""

from collections.abc import Mapping

import numpy as np

from relflow.datatypes.capabilities import TemporalType
from relflow.encoding.records import EncodedColumn, EncodedRecords
from relflow.schema.address import ROOT, Address
from relflow.schema.tree import Schema

# Times are seconds [N], and NaN where a value is null or not visible.
type ArraysByAddress = Mapping[Address, np.ndarray]


def get_timestamps(records: EncodedRecords, leaf: TemporalType) -> np.ndarray:
    return get_column_times(records.levels[leaf.address.parent].columns[leaf.address], leaf)


def get_column_times(column: EncodedColumn, leaf: TemporalType) -> np.ndarray:
    if column.states is None:
        return leaf.get_timestamps(column.raw)
    if column.raw is None:
        return np.full(len(column.states), np.nan)
    return np.where(column.states, np.nan, leaf.get_timestamps(column.raw))


def compute_reference_times(
    schema: Schema, times: ArraysByAddress, parents: ArraysByAddress
) -> dict[Address, np.ndarray]:
    """For each branch, return the time [N] that its items' ages count from: the cutoff, or else the latest time."""
    cutoffs = times[schema.cutoff] if schema.cutoff and schema.cutoff in times else np.full(len(parents[ROOT]), np.nan)
    lacks_cutoff = {ROOT: np.isnan(cutoffs)}
    latest = compute_latest_times(schema, times, parents) if np.count_nonzero(lacks_cutoff[ROOT]) else None
    references = {ROOT: cutoffs if latest is None else np.where(lacks_cutoff[ROOT], latest[ROOT], cutoffs)}
    for address, branch in schema.branches.items():
        if address == ROOT:
            continue
        parent_index = parents[address]
        references[address] = references[address.parent][parent_index]
        if latest is not None:
            lacks_cutoff[address] = lacks_cutoff[address.parent][parent_index]
            if branch.causal:
                running = np.fmax(references[address], compute_running_max(latest[address], parent_index))
                references[address] = np.where(lacks_cutoff[address], running, references[address])
    return references


def compute_latest_times(schema: Schema, times: ArraysByAddress, parents: ArraysByAddress) -> dict[Address, np.ndarray]:
    """Return the latest time [N] in each item. Causal lists are excluded, since a later item must change nothing."""
    latest = {address: np.full(len(parent_index), np.nan) for address, parent_index in parents.items()}
    for address, values in times.items():
        np.fmax(latest[address.parent], values, out=latest[address.parent])
    for address, branch in reversed(schema.branches.items()):
        if address != ROOT and not branch.causal:
            np.fmax.at(latest[address.parent], parents[address], latest[address])
    return latest


def compute_running_max(values: np.ndarray, parent_index: np.ndarray) -> np.ndarray:
    """Return the cumulative maximum within each list, ignoring NaN."""
    # Ranks are exact integers, so an offset can make each list's ranks exceed those of all earlier lists.
    distinct, ranks = np.unique(np.nan_to_num(values, nan=-np.inf), return_inverse=True)
    rank_offsets = parent_index * len(distinct)
    maxima = distinct[np.maximum.accumulate(ranks + rank_offsets) - rank_offsets]
    return np.asarray(np.where(maxima == -np.inf, np.nan, maxima))


def compute_gaps(times: np.ndarray, parent_index: np.ndarray) -> np.ndarray:
    """Return the time since the previous visible one in the same list, or NaN where there is none."""
    rows = (times == times).nonzero()[0]
    visible_times, parents = times[rows], parent_index[rows]
    gaps: np.ndarray = np.full(len(times), np.nan)
    gaps[rows[1:]] = np.where(parents[1:] == parents[:-1], visible_times[1:] - visible_times[:-1], np.nan)
    return gaps
