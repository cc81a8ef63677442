"""Arrow batches to an encoded dataset, independent of any fit."""
