"""Small fitted models, their data and an HTML parser, which the tests of evaluation share."""

import datetime as dt
from functools import cache
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa

import relflow as rf

MARKUP = "<script>document.write('script' + 'ran')</script> $x^$ [/b]"
START = dt.datetime(2026, 1, 1)


def make_accounts(count, seed, event_count=None):
    """Return records in which the amount of the event at `fraud_index` decides the label. The rest is noise."""
    rng, records = np.random.default_rng(seed), []
    for index in range(count):
        as_of = START + dt.timedelta(hours=int(rng.integers(9000)))
        events = [
            {"amount": rng.uniform(0, 1), "noise": rng.normal(), "at": as_of - dt.timedelta(hours=rng.uniform(1, 99))}
            for _ in range(event_count or rng.integers(3, 9))
        ]
        fraud_index = int(rng.integers(len(events))) if index % 2 else None
        if fraud_index is not None:
            events[fraud_index]["amount"] = rng.uniform(2, 3)
        inputs = {"as_of": as_of, "age": rng.normal(), "shop": f"s{rng.integers(4)}", "events": events}
        records.append(inputs | {"fraud_index": fraud_index, "fraud": fraud_index is not None})
    return records


@cache
def fit_fraud_model():
    events = rf.Branch(amount=rf.Number, noise=rf.Number, at=rf.Time)
    model = rf.Model.xs(
        as_of=rf.Time(cutoff=True), age=rf.Number, shop=rf.Category, events=events, fraud=rf.Boolean(mask=True)
    )
    return model.fit(make_accounts(1200, 0), max_steps=120, verbose=False)


def make_multitarget_table(count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=count)
    class_ids = np.digitize(x + rng.normal(size=count) / 2, [-1, -0.3, 0.3, 1])
    columns = {
        MARKUP: x,
        "region": rng.choice(["north", MARKUP + "\x1b[2J"], count),
        "flag": pa.array(x + rng.normal(size=count) > 0.7, mask=rng.random(count) < 0.1),
        "kind": [f"<img src=k{class_id}>" for class_id in class_ids],
        "size": np.exp(x / 2) + rng.normal(size=count) / 4,
    }
    return pa.table(columns)


@cache
def fit_multitarget_model():
    targets = {
        "flag": rf.Boolean(mask=True),
        "kind": rf.Category(mask=True),
        "size": rf.Number(mask=True, quantiles=(0.1, 0.9)),
    }
    model = rf.Model.xs(name=MARKUP, fields={MARKUP: rf.Number}, **targets)
    train, validation = make_multitarget_table(600, 0), make_multitarget_table(100, 2)
    return model.fit(train, validate=validation, max_steps=60, verbose=False)


def make_nested_orders(count, seed):
    rng = np.random.default_rng(seed)

    def make_order():
        lines = [{"price": rng.normal(), "ask": bool(rng.random() < 0.5)} for _ in range(rng.integers(4))]
        return {"lines": lines, "late": sum(line["price"] for line in lines) > 0}

    return [
        {"id": index, "orders": [None if rng.random() < 0.2 else make_order() for _ in range(rng.integers(4))]}
        for index in range(count)
    ]


@cache
def fit_nested_model():
    price = rf.Number(mask=rf.Mask(query="ask", rate=0.3, reconstruct=True))
    model = rf.Model.xs(orders=rf.Branch(lines=rf.Branch(price=price), late=rf.Boolean(mask=True)))
    return model.fit(make_nested_orders(300, 0), max_steps=40, verbose=False)


def predict_probabilities(model, records, target="fraud"):
    return model.predict(records, flat=True)[f"{target}_probability"].to_numpy().astype(float)


def get_metrics(report, target, column="value"):
    return {row["metric"]: row[column] for row in report.metrics.to_pylist() if row["target"] == target}


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)
        self.image_titles = [attributes["alt"] for tag, attributes in self.tags if tag == "img"]

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data
