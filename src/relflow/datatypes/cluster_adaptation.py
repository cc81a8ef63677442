"""Finding well-separated groups of points. It is deterministic, so that all processes find the same groups."""

from typing import NamedTuple

import torch
from torch import Tensor

# V: points. D: their width. G: groups. K: columns.

# Two groups are separated if their distance is this many times the sum of their radii. Uniform data reaches 1.7.
MIN_SEPARATION = 2.5
# Relative to the radius of all points, a group of n points has a radius of at least RADIUS_PRIOR / n + MIN_RADIUS.
RADIUS_PRIOR, MIN_RADIUS = 0.25, 0.01
KMEANS_ITERATIONS = 8


class Partition(NamedTuple):
    group_index: Tensor  # [V], from 0 to G - 1
    within_variance_ratio: float


def compute_centroids(points: Tensor, weights: Tensor, group_index: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weighted centroids [G, D] of consecutively numbered groups, and their weights [G]."""
    sizes = torch.bincount(group_index, weights)
    sums = points.new_zeros(len(sizes), points.shape[1]).index_add_(0, group_index, points * weights[:, None])
    return sums / sizes[:, None], sizes


def run_kmeans(points: Tensor, weights: Tensor, count: int) -> Tensor:
    """Return the index [V] of at most `count` groups, with farthest-point initialization."""
    seeds, nearest_distances = [], (points - points.mean(0)).square().sum(1)
    for _ in range(count):
        seeds.append(int((nearest_distances * weights).argmax()))
        nearest_distances = nearest_distances.minimum((points - points[seeds[-1]]).square().sum(1))
    centroids = points[seeds]
    for _ in range(KMEANS_ITERATIONS):
        group_index: Tensor = torch.cdist(points, centroids).argmin(1).unique(return_inverse=True)[1]
        centroids = compute_centroids(points, weights, group_index)[0]
    return group_index


def find_partition(points: Tensor, weights: Tensor, lower: int, upper: int) -> Partition | None:
    """Return the finest partition into `lower` to `upper` separated groups, if there is one."""
    group_index = run_kmeans(points, weights, min(2 * upper, len(points)))
    centroids, sizes = compute_centroids(points, weights, group_index)
    scatter = torch.bincount(group_index, weights * (points - centroids[group_index]).square().sum(1))
    total = scatter.sum() + sizes @ (centroids - sizes @ centroids / sizes.sum()).square().sum(1)
    while len(sizes) >= max(lower, 2) and total > 0:
        radii = (scatter / sizes + (RADIUS_PRIOR / sizes + MIN_RADIUS) ** 2 * total / sizes.sum()).sqrt()
        distances = torch.cdist(centroids, centroids).fill_diagonal_(torch.inf)
        overlaps = distances < MIN_SEPARATION * (radii + radii[:, None])
        if len(sizes) <= upper and not overlaps.any():
            return Partition(group_index, float(scatter.sum() / total))
        # Merge the overlapping pair with the least Ward cost.
        costs = distances.square() / (1 / sizes + 1 / sizes[:, None])
        costs = costs.where(overlaps | ~overlaps.any(), torch.inf)
        kept, removed = sorted(divmod(int(costs.argmin()), len(sizes)))
        scatter[kept] += costs[kept, removed]
        new_index = torch.arange(len(sizes))
        new_index[removed], new_index[removed + 1 :] = kept, new_index[removed + 1 :] - 1
        group_index, scatter = new_index[group_index], torch.bincount(new_index, scatter)
        centroids, sizes = compute_centroids(centroids, sizes, new_index)
    return None


def assign_columns(probabilities: Tensor) -> Tensor:
    """Match each group to a distinct column [G], greedily by `probabilities` [G, K]."""
    probabilities, columns = probabilities.clone(), torch.zeros(len(probabilities), dtype=torch.long)
    for _ in range(len(probabilities)):
        group, column = divmod(int(probabilities.argmax()), probabilities.shape[1])
        columns[group], probabilities[group], probabilities[:, column] = column, -1, -1
    return columns
