"""Data to a proposed schema."""
