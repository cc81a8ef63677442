"""The command `demo`: from raw tables to a saved pipeline, on real data."""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option
lazy import polars as pl

import relflow as rf
from relflow.cli.options import parse_max_time

QUESTION = "Will an aircraft have a flight out of New York that leaves 15 minutes late or more in the next 7 days?"
TRAINING_MONTHS = 10
EXAMPLE_COUNT = 5


def run_demo(
    max_time: Annotated[str, Option(metavar="DURATION", help="The time limit of training.")] = "20s",
) -> None:
    """Fit a pipeline on the packaged flight tables, and score it on later flights."""
    seconds = parse_max_time(max_time)
    print(f"{QUESTION}\nData: nycflights13 (CC0).\n")
    tables = {name: pl.DataFrame(table) for name, table in rf.datasets.tables().items() if name != "weather"}
    scheduled_at = pl.col("scheduled_at")
    past = rf.Database.infer(tables | {"flights": tables["flights"].filter(scheduled_at.dt.month() <= TRAINING_MONTHS)})
    print(f"The keys and time columns that Database.infer found:\n{past}\n")

    label = (pl.col("dep_delay") >= 15).any()
    task = rf.Task(entity="planes", target="delayed", horizon="7d", events="flights", label=label)
    pipeline = rf.Pipeline(task).fit(past, max_time=seconds)
    print(f"\nOn November and December, which training did not see:\n{pipeline.evaluate(tables)}")

    scores = pipeline.predict(tables)
    ranked = pl.DataFrame(scores).sort("delayed_probability", descending=True)
    print("\nThe week after the data ends, from the likeliest delay to the least likely:")
    for tailnum, _, _, probability in ranked.gather_every(len(ranked) // (EXAMPLE_COUNT - 1) - 1).rows():
        print(f"  {tailnum}  {probability:4.0%}")

    with tempfile.TemporaryDirectory() as directory:
        path = pipeline.save(Path(directory, "delays.rf"))
        if not rf.Pipeline.load(path).predict(tables).equals(scores):
            raise RuntimeError("The reloaded pipeline gave other predictions.")
        print(f"\nSaved ({path.stat().st_size / 1e6:.1f} MB) and reloaded, with identical predictions.")
