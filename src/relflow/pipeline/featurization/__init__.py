"""Point-in-time features along foreign keys."""
