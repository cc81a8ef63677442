"""From a relational database and a task to predictions."""
