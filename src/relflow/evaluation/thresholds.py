"""Choosing the decision threshold of a Boolean target for given costs, or for a given precision or recall."""

import math
from numbers import Real

import numpy as np

from relflow.errors import DataError, SchemaError
from relflow.evaluation.metrics import BinaryMetrics


def check_goal(goal: dict[str, float]) -> None:
    if list(goal) not in (["false_positive_cost", "false_negative_cost"], ["precision"], ["recall"]):
        raise SchemaError("Pass either both false_positive_cost and false_negative_cost, or precision, or recall.")
    for name, value in goal.items():
        is_cost = name.endswith("_cost")
        if not (isinstance(value, Real) and value > 0 and (math.isfinite(value) if is_cost else value <= 1)):
            limit = "finite" if is_cost else "at most 1"
            raise SchemaError(f"{name}={value!r} must be a number that is greater than 0 and {limit}.")


def choose_threshold(metrics: BinaryMetrics, goal: dict[str, float]) -> float:
    """Return the threshold that best meets `goal`, which holds the keywords of `Report.choose_threshold`."""
    check_goal(goal)
    true_positives, false_positives = metrics.count_positives()
    if not true_positives[-1] or not false_positives[-1]:
        raise DataError("A threshold needs both true and false values, and the evaluated data has only one of them.")
    # Candidates lie midway between the distinct probabilities, so rounding moves no value across them.
    bounds = np.concatenate([[1], np.unique(metrics.probabilities)[::-1], [0]])
    candidates = (bounds[:-1] + bounds[1:]) / 2
    if "recall" in goal:
        index = np.argmax(true_positives / true_positives[-1] >= goal["recall"])
    elif "precision" in goal:
        precisions = true_positives / np.maximum(true_positives + false_positives, 1)
        if precisions.max() < goal["precision"]:
            raise DataError(
                f"No threshold reaches precision={goal['precision']}. The highest is {precisions.max():.4g}."
            )
        index = np.argmax(true_positives * (precisions >= goal["precision"]))
    else:
        costs = goal["false_positive_cost"] * false_positives - goal["false_negative_cost"] * true_positives
        # No threshold excludes a probability of exactly 1.
        first = int(bounds[1] == 1)
        index = first + np.argmin(costs[first:])
    return float(candidates[index])
