"""Seeded experiments on synthetic data, each with thresholds and negative controls. Run `python -m proofs`."""
