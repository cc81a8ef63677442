"""Evaluation, importance, explanations and backtests of a pipeline."""
