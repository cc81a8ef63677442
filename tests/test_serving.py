"""The server against offline prediction: in process, and as real Uvicorn processes on loopback."""

import asyncio
import datetime as dt
import enum
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import httpx
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from http_requests import make_client, parse_metrics, send_concurrently, send_request
from pydantic import BaseModel, Field, create_model

import relflow as rf

ARROW = {"content-type": "application/vnd.apache.arrow.stream"}
JSON = {"content-type": "application/json"}


def make_record(index):
    rng = np.random.default_rng(index)
    events = [
        {"amount": float(rng.lognormal()), "shop": f"s{rng.integers(4)}", "odd": bool(rng.random() < 0.5)}
        for _ in range(index % 4)
    ]
    targets = {"churn": index % 2 == 0, "spend": index / 2, "tier": index % 3, "back": f"2026-02-{index % 27 + 1:02}"}
    inputs = {"at": "2026-01-01T10:00:00", "age": 20.0 + index, "tags": ["a", "b"][: index % 3], "events": events}
    return {"id": index, **inputs, **targets}


RECORDS = [make_record(index) for index in range(40)]
INVALID_RECORD = RECORDS[1] | {"events": [{"amount": "n/a", "shop": "s1"}]}


@rf.preprocess
def center_age(frame):
    """Depends on every row that it is shown."""
    return frame.with_columns(pl.col("age") - pl.col("age").mean())


@rf.postprocess
def add_row_count(frame):
    return frame.with_columns(seen=pl.len())


@pytest.fixture(scope="module")
def model():
    return rf.Model.xs(
        at=rf.Time(cutoff=True),
        age=rf.Number,
        tags=rf.Set,
        events=rf.Branch(amount=rf.Number, shop=rf.Category, odd=rf.Boolean(mask=True)),
        churn=rf.Boolean(mask=True),
        spend=rf.Number(mask=True, quantiles=(0.1, 0.9)),
        tier=rf.Category(mask=True, topk=[2]),
        back=rf.Time(mask=True),
        embed=True,
    ).fit(RECORDS, max_epochs=1, verbose=False)


@pytest.fixture(scope="module")
def preprocessed_model_path(tmp_path_factory):
    fitted = rf.Model.xs(age=rf.Number, churn=rf.Boolean(mask=True))
    fitted.fit(RECORDS, preprocess=center_age, max_epochs=1, verbose=False)
    return fitted.save(tmp_path_factory.mktemp("served") / "model.rf")


def make_arrow_request(table, **options):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return {"content": sink.getvalue().to_pybytes(), "headers": ARROW}


def assert_same(served, offline):
    """Equal in shape and type, and in value up to the rounding that differs between batch sizes."""
    if isinstance(offline, dict):
        assert list(served) == list(offline)
        served, offline = list(served.values()), list(offline.values())
    if isinstance(offline, list):
        for one, other in zip(served, offline, strict=True):
            assert_same(one, other)
    elif isinstance(offline, dt.datetime) or str(offline).startswith("2026-"):
        assert abs(dt.datetime.fromisoformat(served) - dt.datetime.fromisoformat(str(offline))).total_seconds() < 60
    else:
        assert type(served) is type(offline)
        assert served == (pytest.approx(offline, rel=1e-4, abs=1e-4) if isinstance(offline, float) else offline)


@pytest.mark.parametrize("retain", [(), ["id", "churn"], "*"])
@pytest.mark.parametrize("flat", [False, True, "/", "events"])
def test_every_format_equals_offline_prediction(model, flat, retain):
    app = rf.Deployment(model=model, flat=flat, retain=retain).app()
    extreme = [RECORDS[1] | {"age": 1e308}, RECORDS[2] | {"events": None, "age": None}, RECORDS[3] | {"events": [None]}]
    records, table = RECORDS[:9] + extreme, pa.Table.from_pylist(RECORDS[:9])
    bodies = [{"json": records}, {"json": records[3]}, {"json": records[0]}, {"json": []}]
    many, one, empty_record, none, arrow, empty = send_concurrently(
        app, *bodies, make_arrow_request(table, compression="zstd"), make_arrow_request(table[:0])
    )
    assert_same(many.json(), model.predict(records, flat=flat, retain=retain).to_pylist())
    for response, sent in ((one, records[3]), (empty_record, records[0])):
        rows = model.predict(sent, flat=flat, retain=retain).to_pylist()
        assert_same(response.json(), rows if flat in (True, "events") else rows[0])
    assert none.json() == []
    for response, sent in ((arrow, table), (empty, table[:0])):
        assert (
            pa.ipc.open_stream(response.content).read_all().equals(model.predict(sent, flat=flat, retain=retain), True)
        )


def test_batched_requests_equal_separate_requests(model):
    app = rf.Deployment(model=model, retain="*").app()
    incomplete = {name: value for name, value in RECORDS[2].items() if name != "age"}
    odd = [
        [RECORDS[0], INVALID_RECORD],
        incomplete,
        RECORDS[3] | {"id": 1.5, "secret": "x"},
        RECORDS[5] | {"age": "old"},
        [],
        [7],
    ]
    requests = [{"json": body} for pair in zip(odd, RECORDS, strict=False) for body in pair]
    requests += [{"json": RECORDS[index], "params": {"flat": flat}} for index in (2, 3) for flat in ("true", "nope")]
    requests += [
        make_arrow_request(pa.Table.from_pylist([RECORDS[1], RECORDS[2] | {"at": at}])) for at in ("now", "2026-01-02")
    ]
    shared = send_concurrently(app, *requests)
    assert parse_metrics(send_request(app, "/metrics").text)["relflow_batches_total",] <= 4
    for request, response in zip(requests, shared, strict=True):
        alone = send_request(app, **request)
        assert response.status_code == alone.status_code < 500
        if response.headers["content-type"] == JSON["content-type"]:
            assert_same(response.json(), alone.json())
    error = shared[0].json()["error"]
    assert (error["status_code"], error["field"], error["row"]) == (422, "events[0].amount", 1)
    assert shared[2].status_code == 422
    assert sum("secret" in response.text for response in shared[:-1]) == 1


def test_preprocessors_see_one_record_and_postprocessors_one_request(preprocessed_model_path):
    deployment = rf.Deployment(checkpoint=preprocessed_model_path, flat=True)
    app = deployment.preprocess(center_age).postprocess(add_row_count).app()
    bodies = [RECORDS[:2], RECORDS[10:15], RECORDS[30:31]]
    requests = ({"json": body} for body in [*bodies, [], {}, {"id": 1}])
    *responses, no_records, empty_record, incomplete = send_concurrently(app, *requests)
    (expected,) = rf.Model.load(preprocessed_model_path).predict(RECORDS[0], center_age, flat=True).to_pylist()
    for body, response in zip(bodies, responses, strict=True):
        assert_same(response.json(), [expected | {"seen": len(body)}] * len(body))
    assert (no_records.json(), empty_record.status_code, incomplete.status_code) == ([], 422, 422)
    assert "age" in incomplete.json()["error"]["message"]


def test_a_sorting_preprocessor_keeps_the_order_of_results(model):
    deployment = rf.Deployment(model=model, flat="/", retain="id")
    app = deployment.preprocess(rf.preprocess(lambda frame: frame.sort("id"))).app()
    records = [RECORDS[index] for index in (5, 1, 3)]
    assert_same(send_request(app, json=records).json(), model.predict(records, flat="/", retain="id").to_pylist())


def test_large_integers_uuids_and_enums_return_unchanged(model):
    ids = [1, 2**53 + 1, 2**64 - 1, -(2**63), 10**30 + 1]
    app = rf.Deployment(model=model, retain="id").app()
    response = send_request(app, json=[RECORDS[1] | {"id": value} for value in ids])
    assert [row["inputs"]["id"] for row in response.json()] == ids
    fields = {"id": uuid.UUID, "plan": enum.Enum("Plan", {"BASIC": "basic"})}
    request_model = create_model("Request", __config__={"extra": "allow"}, **fields)
    values = {"id": str(uuid.UUID(int=7)), "plan": "basic"}
    for postprocessors in ((), add_row_count):
        deployment = rf.Deployment(model=model, retain=list(values)).postprocess(postprocessors)
        assert send_request(deployment.forge(request_model).app(), json=RECORDS[1] | values).json()["inputs"] == values
    app = rf.Deployment(model=model, retain="id").postprocess(add_row_count).app()
    assert send_request(app, json=RECORDS[1] | {"id": ids[2]}).json()["inputs"]["id"] == ids[2]
    assert "as a string" in send_request(app, json=RECORDS[1] | {"id": ids[-1]}).json()["error"]["message"]


def test_the_version_header_identifies_the_weights(model, preprocessed_model_path, tmp_path):
    def get_version(**options):
        return send_request(rf.Deployment(**options).app(), json=[]).headers["x-relflow-model-version"]

    version = get_version(checkpoint=model.save(tmp_path / "model.rf"))
    assert version.startswith(f"{rf.__version__}+") and version == get_version(model=model)
    assert version != get_version(checkpoint=preprocessed_model_path, preprocess="none")


def test_item_limits_apply_to_each_request_and_each_record(model):
    def make_request(*item_counts):
        return {"json": [RECORDS[0] | {"events": [{"amount": 1, "shop": "s1"}] * count} for count in item_counts]}

    app = rf.Deployment(model=model, max_items=20, max_record_items=10, max_values=500).app()
    requests = [make_request(10, 10), make_request(1, 11), make_request(7, 7, 7), make_request(10), make_request(200)]
    responses = send_concurrently(app, *requests)
    assert [response.status_code for response in responses] == [200, 413, 413, 200, 413]
    for index, name in ((1, "max_record_items"), (2, "max_items"), (4, "max_values")):
        assert f" {name} " in responses[index].json()["error"]["message"]
    assert responses[1].json()["error"]["row"] == 1


def test_a_model_that_needs_preprocessors_refuses_to_start_without(preprocessed_model_path):
    for options in ({}, {"preprocess": []}):
        with pytest.raises(ValueError, match="preprocessed by center_age"):
            rf.Deployment(checkpoint=preprocessed_model_path, **options).serve()
    with pytest.raises(ValueError, match="Cannot import 'json:nothing'"):
        rf.Deployment(checkpoint=preprocessed_model_path, preprocess=["json:nothing"]).app()
    assert (
        send_request(
            rf.Deployment(checkpoint=preprocessed_model_path, preprocess="none").app(), json={"age": 1}
        ).status_code
        == 200
    )


@pytest.mark.parametrize("function", [lambda frame: frame.head(1), lambda frame: {}["private words"]])
def test_a_server_error_is_a_500_without_details(model, function):
    response = send_request(rf.Deployment(model=model).postprocess(rf.postprocess(function)).app(), json=RECORDS[:2])
    assert response.status_code == response.json()["error"]["status_code"] == 500
    assert "private" not in response.text and "Traceback" not in response.text


def test_json_encodes_types_that_it_lacks(model):
    row = {
        "b": b"\xfb\xff",
        "d": Decimal("1.50"),
        "n": float("nan"),
        "s": dt.timedelta(days=1),
        "t": dt.date(2026, 1, 2),
    }
    app = rf.Deployment(model=model).postprocess(rf.postprocess(lambda frame: pl.DataFrame([row]))).app()
    assert send_request(app, json=RECORDS[0]).json() == {
        "b": "-_8=",
        "d": "1.50",
        "n": None,
        "s": "P1DT0S",
        "t": "2026-01-02",
    }


def test_each_invalid_request_gets_its_status(model, tmp_path):
    async def iter_endless_body():
        while True:
            yield b" " * 1000

    async def iter_stalled_body():
        yield b"{"
        await asyncio.Event().wait()

    def make_table_with(column):
        return pa.Table.from_pylist(RECORDS[1:2]).append_column("extra", column)

    pl.DataFrame(RECORDS[1:3]).write_parquet(tmp_path / "data.parquet")
    labels = pa.DictionaryArray.from_arrays(pa.array([0] * 1000, pa.int8()), ["x" * 1000])
    views = pa.ListViewArray.from_arrays([0] * 300, [1000] * 300, pa.array([1] * 1000, pa.int8()))
    deep = json.loads("[" * 9 + "1" + "]" * 9)
    valid = make_arrow_request(make_table_with(pa.array([1])))
    cases = [
        (200, {"json": RECORDS[:5]}),
        (200, {"json": RECORDS[0] | {"extra": deep[0][0]}}),
        (200, make_arrow_request(pa.table(pl.DataFrame(RECORDS[1:4]).with_columns(kind=pl.lit("a", pl.Categorical))))),
        (
            200,
            make_arrow_request(make_table_with(pa.array([[1.0, 2.0]], pa.list_(pa.float32(), 2))), compression="lz4"),
        ),
        (400, {"content": b"{", "headers": JSON}),
        (400, {"content": b"", "headers": ARROW}),
        (400, valid | {"content": valid["content"][:-30]}),
        (400, valid | {"content": valid["content"].replace(b"extra", b"\xffxtra")}),
        (408, {"content": iter_stalled_body(), "headers": JSON}),
        (413, {"json": RECORDS[:6]}),
        (413, {"json": {"extra": "x" * 100_000}}),
        (413, {"content": iter_endless_body(), "headers": JSON}),
        (413, {"json": RECORDS[0] | {"extra": deep}}),
        (413, {"content": b"[" * 5000 + b"]" * 5000, "headers": JSON}),
        (413, make_arrow_request(pa.Table.from_pylist(RECORDS[:6]))),
        (413, make_arrow_request(make_table_with(pa.array([deep])))),
        (413, make_arrow_request(make_table_with(pa.array(["x" * 200_000])), compression="zstd")),
        (413, make_arrow_request(make_table_with(pa.array(["x" * 200_000]).dictionary_encode()), compression="lz4")),
        (413, make_arrow_request(make_table_with(pa.ListArray.from_arrays([0, 1000], labels)))),
        (413, make_arrow_request(make_table_with(pa.ListArray.from_arrays([0, 300], views)))),
        (413, make_arrow_request(make_table_with(pa.ListArray.from_arrays([0, 10**6], pa.nulls(10**6))))),
        (415, {"content": b"{}"}),
        (415, {"content": b"{}", "headers": JSON | {"content-encoding": "gzip"}}),
        (422, {"json": 3}),
        (422, {"json": [str(tmp_path / "data.parquet")]}),
        (422, {"json": RECORDS[0], "params": {"flatt": "true"}}),
        (422, make_arrow_request(pa.table({"age": [1]}))),
        (404, "/nothing"),
        (405, "/predict"),
    ]
    app = rf.Deployment(model=model, max_body_bytes=100_000, max_records=5, max_depth=8, body_timeout=0.2).app()
    responses = send_concurrently(app, *(request for _, request in cases))
    assert [response.status_code for response in responses] == [status for status, _ in cases]
    for response in responses[4:]:
        assert (
            response.json()["predictions"] is None and response.json()["error"]["status_code"] == response.status_code
        )
        assert ("accept" in response.headers) == (response.status_code == 415)


def test_ten_thousand_records_fit_the_default_limits(model):
    response = send_request(rf.Deployment(model=model, flat="/", retain="id").app(), json=RECORDS * 250)
    assert [row["id"] for row in response.json()] == list(range(40)) * 250


def test_overload_is_a_503_while_health_still_answers(model):
    entered, release = threading.Event(), threading.Event()

    @rf.preprocess
    def block_until_released(frame):
        entered.set()
        assert release.wait(20)
        return frame

    async def send_requests():
        async with make_client(
            rf.Deployment(model=model, max_queue_size=1).preprocess(block_until_released).app()
        ) as client:
            first = asyncio.create_task(client.post("/predict", json=RECORDS[:3]))
            await asyncio.to_thread(entered.wait, 20)
            during = [await client.post("/predict", json={}), await client.get("/ready"), await client.get("/health")]
            release.set()
            return [*during, await first, await client.get("/ready")]

    responses = asyncio.run(send_requests())
    assert [response.status_code for response in responses] == [503, 503, 200, 200, 200]
    assert responses[0].headers["retry-after"] == "1"


def test_a_token_is_required_except_on_probes(model):
    app = rf.Deployment(model=model, token="sesame").app()
    posts = [
        {"json": RECORDS[0], "headers": {"authorization": options}} for options in ("Bearer sesame", "Bearer s", "")
    ]
    responses = send_concurrently(app, "/health", "/ready", *posts, "/metrics", "/openapi.json", "/docs")
    assert [response.status_code for response in responses] == [200] * 3 + [401] * 5


def test_settings_come_from_keywords_and_variables(model, monkeypatch):
    variables = {"HOST": "example.invalid", "PORT": "1", "RELFLOW_WORKERS": "3", "RELFLOW_TOKEN": "123"}
    variables |= {"RELFLOW_PORT": "tcp://127.0.0.1:80", "RELFLOW_LOG_LEVEL": "WARNING"}
    for name, value in (variables | {"RELFLOW_RETAIN": '["id"]', "RELFLOW_FLAT": "true"}).items():
        monkeypatch.setenv(name, value)
    actual = rf.Deployment(flat=False, workers=None).settings
    assert (actual.host, actual.port, actual.workers, actual.token) == ("127.0.0.1", 8000, 3, "123")
    assert (actual.retain, actual.flat, actual.log_level) == (("id",), False, "warning")
    errors = {"Did you mean 'port'": {"prot": 1}, "not both": {"checkpoint": "m.rf"}, "token": {"token": ""}}
    for message, options in (errors | {"needs checkpoint": {}, "no field": {"flat": "nope", "workers": 1}}).items():
        with pytest.raises(ValueError, match=message):
            rf.Deployment(model=model, **options).serve()
    with pytest.raises(ValueError, match="database does not apply to serving a model"):
        rf.Deployment(model=model, database="shop").app()
    monkeypatch.setitem(sys.modules, "fastapi", None)
    with pytest.raises(ModuleNotFoundError, match='"serving" extra'):
        rf.Deployment(model=model).app()


def test_openapi_describes_this_model(model):
    app = rf.Deployment(model=model, retain="id").app()
    schemas = send_request(app, "/openapi.json").json()["components"]["schemas"]
    assert schemas["Record"]["required"] == ["at", "age", "tags", "events"]
    events = schemas["Record"]["properties"]["events"]["items"]["properties"]
    types = {name: schema["type"][0] for name, schema in events.items()}
    assert types == {"amount": "number", "shop": "string"}
    assert schemas["Record"]["properties"]["tags"]["type"] == ["array", "null"]

    def check_schema(value, schema):
        names = {dict: "object", list: "array", str: "string", float: "number", int: "integer", bool: "boolean"}
        assert not schema or names.get(type(value), "null") in schema["type"]
        if isinstance(value, dict):
            assert list(value) == schema["required"]
            for name in value:
                check_schema(value[name], schema["properties"][name])
        for item in value if isinstance(value, list) else ():
            check_schema(item, schema["items"])

    check_schema(send_request(app, json=RECORDS[3]).json(), schemas["Result"])
    assert "<script" not in send_request(rf.Deployment(model=model, retain="<script>").app(), "/docs").text


def test_signatures_and_updates(preprocessed_model_path):
    class Person(BaseModel):
        age: int = 30

    class Answer(BaseModel):
        churn: bool = Field(serialization_alias="label")

    deployment = rf.Deployment(checkpoint=preprocessed_model_path, flat=True).preprocess(()).forge(Person, Answer)
    app = deployment.update("churn", embed=True).app()
    good, bad, nested, api = send_concurrently(
        app,
        {"json": {}},
        {"json": [{}, {"age": "x"}]},
        make_arrow_request(pa.table({"age": [1]})) | {"params": "flat=0"},
        "/openapi.json",
    )
    assert list(good.json()) == api.json()["components"]["schemas"]["Result"]["required"] == ["label"]
    assert (bad.status_code, bad.json()["error"]["field"], bad.json()["error"]["row"]) == (422, "age", 1)
    assert "representations" in pa.ipc.open_stream(nested.content).schema.names
    assert api.json()["components"]["schemas"]["Record"]["title"] == "Person"


def test_metrics_count_nulls_and_unseen_labels_once(model):
    app = rf.Deployment(model=model).app()
    events = [{"amount": 1, "shop": shop} for shop in ("s1", "new", None, "new")]
    send_concurrently(
        app, {"json": RECORDS[0] | {"events": events}}, {"json": INVALID_RECORD}, {"json": RECORDS[0] | {"age": None}}
    )
    actual = parse_metrics(send_request(app, "/metrics").text)
    assert (actual["relflow_requests_total", "200"], actual["relflow_requests_total", "422"]) == (2, 1)
    assert (actual["relflow_records_total",], actual["relflow_request_seconds_count",]) == (2, 3)
    assert actual["relflow_field_nulls_share", "/age"] == actual["relflow_field_unseen_share", "/events/shop"] == 0.5
    assert actual["relflow_field_nulls_share", "/events/shop"] == 0.25


def test_drift_metrics_follow_the_latest_window(model):
    app = rf.Deployment(model=model, drift_window=40).app()
    for scale, expected in ((1, 0), (100, 1), (1, 0)):
        send_request(app, json=[record | {"age": record["age"] * scale} for record in RECORDS])
        metrics = parse_metrics(send_request(app, "/metrics").text)
        assert (
            metrics["relflow_field_drifted", "/age"] == round(metrics["relflow_field_drift_score", "/age"]) == expected
        )
        assert metrics["relflow_field_drifted", "/events/amount"] == 0


STEPS = """
import os, pathlib, time
import relflow as rf

@rf.preprocess
def center_age(frame):
    if "hold" in frame.columns:
        pathlib.Path("entered").touch()
        while not os.path.exists("release"):
            time.sleep(0.01)
    return frame.with_columns(pid=os.getpid())
"""
SERVE = """
import sys, relflow as rf
deployment = rf.Deployment(checkpoint=sys.argv[1], preprocess=["steps:center_age"], retain="pid")
assert not {"fastapi", "starlette", "uvicorn"} & set(sys.modules)
deployment.serve()
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("workers", [1, 2])
def test_real_workers_share_metrics_and_finish_their_requests_on_sigterm(preprocessed_model_path, tmp_path, workers):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    (tmp_path / "steps.py").write_text(STEPS)
    log, pids = tmp_path / "log", []
    variables = os.environ | {"RELFLOW_PORT": str(port), "RELFLOW_WORKERS": str(workers), "RELFLOW_BODY_TIMEOUT": "0.5"}
    with log.open("w") as errors:
        server = subprocess.Popen(
            [sys.executable, "-c", SERVE, preprocessed_model_path], cwd=tmp_path, env=variables, stderr=errors
        )
    client = httpx.Client(
        base_url=f"http://127.0.0.1:{port}", headers={"connection": "close"}, trust_env=False, timeout=60
    )

    def has_every_worker_answered():
        pids.append(client.post("/predict", json={"age": 1}).json()["inputs"]["pid"])
        return len(set(pids)) == workers

    with client, ThreadPoolExecutor() as pool:
        try:
            wait_until(lambda: server.poll() is not None or log.read_text().count("startup complete") == workers)
            wait_until(lambda: server.poll() is not None or "running on" in log.read_text())
            assert server.poll() is None, log.read_text()
            time.sleep(0.2)  # A worker listens just after it has logged.
            wait_until(has_every_worker_answered)
            assert parse_metrics(client.get("/metrics").text)["relflow_requests_total", "200"] == len(pids)
            with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
                connection.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\n")
                assert connection.recv(1) == b""  # The headers are incomplete, so the server closes the connection.
            accepted = pool.submit(client.post, "/predict", json={"age": 1, "hold": True})
            wait_until((tmp_path / "entered").exists)
            server.send_signal(signal.SIGTERM)
            wait_until(lambda: "Waiting for connections" in log.read_text())
        finally:
            (tmp_path / "release").touch()
            server.terminate()
        assert accepted.result().status_code == 200
        assert server.wait(60) == 0
