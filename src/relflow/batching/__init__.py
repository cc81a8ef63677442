"""Encoded records to masked batches of tensors."""
