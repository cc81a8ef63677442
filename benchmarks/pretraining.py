"""Measure the accuracy gained by self-supervised pretraining when only 5% of the records have a label.

    python benchmarks/pretraining.py TASK_DIRECTORY BRANCH FIELD [--seeds 3]

TASK_DIRECTORY is a nested task, as accuracy.py describes, with a Category target at the root. Pretraining uses every
training record and no label: it predicts FIELD of the newest item of BRANCH from the earlier items. Both models then
train on the same 5% of the training labels, stop early on 5% of the validation labels, and are scored on the rest.
"""

import statistics
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import create_parser, declare_fields, read_json

import relflow as rf

LABELED_FRACTION = 0.05
PRETRAINING_EPOCHS = 4


def pretrain_model(fields: dict, records: pa.Table, branch: str, field: str, seed: int) -> rf.Model:
    """Pretrain with the cutoff at each record's newest item. A root field that items also have is read from it."""
    item_fields = {str(child.name): child for child in fields[branch].fields}
    time_field = next(name for name, child in item_fields.items() if isinstance(child, rf.Time))
    queries = {name: f"{branch}[-1].{name}" for name in fields.keys() & item_fields.keys()}
    queries |= {branch: f"{branch}[:-1]", "as_of": f"{branch}[-1].{time_field}"}
    model = rf.Model.xs(fields={name: node.replace(query=queries.get(name)) for name, node in fields.items()})
    model.extend(newest=rf.Category(query=f"{branch}[-1].{field}", mask=True))
    model.fit(records, seed=seed, max_epochs=PRETRAINING_EPOCHS, verbose=False)
    model.delete("newest")
    for name in queries:
        model.update(f"/{name}", query=None)
    return model


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("directory", type=Path, metavar="TASK_DIRECTORY")
    parser.add_argument("branch")
    parser.add_argument("field")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    config = read_json(arguments.directory / "task.json")
    train, validate = (pq.read_table(arguments.directory / f"{split}.parquet") for split in ("train", "validate"))
    target, gains = config["target"], []
    inputs = declare_fields({name: dtype for name, dtype in config["fields"].items() if name != target}, target)
    for seed in range(arguments.seeds):
        rng = np.random.default_rng(seed)
        train_mask, validation_mask = (rng.random(len(table)) < LABELED_FRACTION for table in (train, validate))
        test, accuracies = validate.filter(~validation_mask), {}
        models = {
            "scratch": rf.Model.xs(fields=inputs),
            "pretrained": pretrain_model(inputs, train.drop_columns(target), arguments.branch, arguments.field, seed),
        }
        for name, model in models.items():
            model.extend(fields={target: rf.Category(mask=True)})
            model.fit(train.filter(train_mask), validate=validate.filter(validation_mask), seed=seed, verbose=False)
            accuracies[name] = np.mean(model.predict(test, flat=True)[target].to_numpy() == test[target].to_numpy())
        gains.append(accuracies["pretrained"] - accuracies["scratch"])
        print(f"seed {seed}:", *(f"{name} {accuracy:.4f}" for name, accuracy in accuracies.items()), flush=True)
    standard_error = statistics.stdev(gains) / len(gains) ** 0.5 if len(gains) > 1 else np.nan
    print(f"Gain in accuracy {statistics.mean(gains):.4f}, with a standard error over seeds of {standard_error:.4f}")


if __name__ == "__main__":
    main()
