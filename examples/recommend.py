"""Which five books will each reader borrow next? A ranking from three raw tables, and the reason for one item."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl

import relflow as rf

# Generated data: each reader mostly borrows from one genre, and never borrows a book twice.
rng = np.random.default_rng(0)
genres = np.array(["crime", "fantasy", "history", "poetry", "science", "travel"])
books = pl.DataFrame({"book_id": [f"B{number:03}" for number in range(120)], "genre": rng.choice(genres, 120)})
readers = pl.DataFrame({"reader_id": range(150)})
rows = []
for reader in readers["reader_id"]:
    weights = np.where(books["genre"] == rng.choice(genres), 30, 1)
    for book in rng.choice(books["book_id"], 10, replace=False, p=weights / weights.sum()):
        rows.append((reader, str(book), datetime(2024, 1, 1) + timedelta(days=rng.uniform(0, 360))))
loans = pl.DataFrame(rows, schema=["reader_id", "book_id", "borrowed_at"], orient="row")

database = rf.Database(
    {
        "readers": rf.Table(readers, primary_key="reader_id"),
        "books": rf.Table(books, primary_key="book_id"),
        "loans": rf.Table(loans, time="borrowed_at", foreign_keys={"reader_id": "readers", "book_id": "books"}),
    }
)
task = rf.Task("readers", "books", "60d", events="loans", items="books", top_k=5, exclude_seen=True, every="60d")
pipeline = rf.Pipeline(task).fit(database)

print(pl.DataFrame(pipeline.predict(database, ids=[0, 1, 2])))
print("The loans behind the first book for reader 0:")
print(pl.DataFrame(pipeline.explain(database, ids=[0])).head(3))
