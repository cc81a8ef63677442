"""Network outputs to Arrow tables."""
