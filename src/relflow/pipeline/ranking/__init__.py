"""Ranking tasks: retrieving candidate items for each entity, and re-ranking them."""
