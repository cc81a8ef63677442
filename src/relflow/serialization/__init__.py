"""The model's state and its file format."""
