"""Pipelines through the command line and the server."""

import datetime as dt
import io
import json
import shutil
import sqlite3
import threading
import uuid
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import polars as pl
import pytest
from commands import run_command, run_failing_command
from conftest import is_close
from http_requests import parse_metrics, send_concurrently, send_request
from shop import make_shop

import relflow as rf
from relflow.serving.bound_pipeline import BoundPipeline, convert_keys
from relflow.serving.pipeline_scorer import PipelineScorer
from relflow.serving.reloading import Reloader
from relflow.serving.scorer import Hooks
from relflow.tables.keys import find_key_rows

TABLES = make_shop(60)
JULY = "2024-07-15"
TASK = "entity: customers\nevents: orders\nhorizon: 30d\ntarget: churned\nlabel: count(*) = 0\n"


@pytest.fixture(scope="module")
def fitted_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pipeline")
    (directory / "shop").mkdir()
    for name, frame in TABLES.items():
        frame.write_csv(directory / "shop" / f"{name}.csv")
    (directory / "churn.yaml").write_text(TASK)
    options = ["--task", directory / "churn.yaml", "--no-refit", "--seed", 1, "--max-time", "5m"]
    run_command("fit", directory / "shop", *options, "-o", directory / "churn.rf")
    return directory


@pytest.fixture(autouse=True)
def working_directory(fitted_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(fitted_directory, tmp_path / "work"))


@pytest.fixture(scope="module")
def pipeline(fitted_directory):
    return rf.Pipeline.load(fitted_directory / "churn.rf")


def to_json_rows(table):
    return [row | {"as_of": row["as_of"].isoformat()} for row in table.to_pylist()]


def test_predict_equals_the_library_for_the_population_ids_and_rows(pipeline):
    run_command("predict", "churn.rf", "shop", "--at", JULY, "-o", "scores.parquet")
    expected = pl.DataFrame(pipeline.predict(TABLES, at=JULY))
    assert pl.read_parquet("scores.parquet").equals(expected)
    expected[[7, 3, 9], :2].write_csv("rows.csv")
    for options in (["--at", JULY, "--ids", "7, 003", "--ids", "9.0"], ["--rows", "rows.csv"]):
        actual = pl.read_csv(io.StringIO(run_command("predict", "churn.rf", "shop", *options)), try_parse_dates=True)
        assert is_close(actual.to_dicts(), expected[[7, 3, 9]].to_dicts())


def test_every_form_of_a_database_gives_the_same_scores():
    assert "customer_id: customers" in run_command("infer", "shop")
    run_command("infer", "shop", "-o", "shop/database.yaml")
    with closing(sqlite3.connect("shop.db")) as connection, connection:
        for name in TABLES:
            frame = pl.read_csv(f"shop/{name}.csv")
            connection.execute(f"create table {name} ({', '.join(map(json.dumps, frame.columns))})")
            connection.executemany(f"insert into {name} values ({', '.join('?' * frame.width)})", frame.rows())
    expected = run_command("predict", "churn.rf", "shop", "--ids", 5)
    for database in ("shop/database.yaml", "shop.db"):
        assert run_command("predict", "churn.rf", database, "--ids", 5) == expected
    for path in Path("shop").glob("*.csv"):
        path.write_text(path.read_text(), encoding="utf-16")
    run_command("infer", "shop", "--encoding", "utf-16", "-o", "utf16.yaml")
    for database in ("shop", "utf16.yaml"):
        assert run_command("predict", "churn.rf", database, "--ids", 5, "--encoding", "utf-16") == expected


@pytest.mark.filterwarnings("ignore:.*the fit may have seen them")
def test_evaluate_and_explain_equal_the_library(pipeline):
    labels = [{"customer_id": key, "as_of": JULY, "churned": key % 3 == 0} for key in range(60)]
    pl.DataFrame(labels).write_csv("labels.csv")
    report = run_command("evaluate", "churn.rf", "shop", "--labels", "labels.csv", "--by", "plan")
    assert report.strip() == str(pipeline.evaluate(TABLES, labels, "plan")).strip()
    run_command("explain", "churn.rf", "shop", "--at", JULY, "--ids", 3, "-o", "reasons.parquet")
    assert is_close(
        pl.read_parquet("reasons.parquet").to_dicts(), pipeline.explain(TABLES, at=JULY, ids=[3]).to_pylist()
    )


def test_backtest_takes_a_task_or_a_pipeline_file(monkeypatch):
    def record_call(pipeline, database, **options):
        calls.append((pipeline.task.target, database, options))
        return "the report"

    calls = []
    monkeypatch.setattr(rf.Pipeline, "backtest", record_call)
    for task in ("churn.yaml", "churn.rf"):
        assert run_command("backtest", task, "shop", "--cutoffs", 2, "--max-time", "2m", "-q") == "the report\n"
    assert calls == [("churned", "shop", {"labels": None, "verbose": False, "cutoffs": 2, "max_time": 120})] * 2


def test_a_ranking_uses_the_same_commands_and_routes():
    Path("next.yaml").write_text(
        "entity: customers\nevents: order_lines\nitems: products\nhorizon: 60d\ntarget: next\ntop_k: 3\n"
    )
    run_command("fit", "shop", "--task", "next.yaml", "--no-refit", "--max-time", 1, "-o", "next.rf")
    run_command("predict", "next.rf", "shop", "--ids", 4, "-o", "scores.jsonl")
    expected = json.loads(Path("scores.jsonl").read_text())
    assert len(expected["next"]) == len(expected["next_scores"]) == 3
    assert is_close(
        send_request(rf.Deployment(checkpoint="next.rf", database="shop").app(), "/predict/4").json(), expected
    )


def test_the_demo_runs_from_raw_tables(monkeypatch):
    tables = rf.datasets.tables()
    tables["flights"] = tables["flights"].take(list(range(0, len(tables["flights"]), 8)))
    monkeypatch.setattr(rf.datasets, "tables", lambda: tables)
    output = run_command("demo", "--max-time", 1)
    assert "primary_key: tailnum" in output and "constant" in output and "identical predictions" in output


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict churn.rf shop --ids 1,999", "no row with the key 999"),
        ("predict churn.rf shop --ids abc", "no row with the key 'abc'"),
        ("predict churn.rf shop --at 2031-01-01", "far past"),
        ("predict churn.rf shop --at soon", "soon"),
        ("predict churn.rf shop --rows shop/customers.csv --at 2024-07-15", "--at does not apply"),
        ("predict churn.rf shop --keep plan", "--keep does not apply to a pipeline"),
        ("predict churn.rf shop -o shop/scores.csv", "inside the input directory"),
        ("predict churn.rf shop/orders.csv", "not a directory"),
        ("predict churn.rf shop/orders.csv shop/customers.csv", "one database"),
        ("fit shop --task churn.yaml --max-epochs 1 -o new.rf", "--max-epochs does not apply"),
        ("fit shop --task churn.yaml -o churn.yaml", "overwrite the input"),
        ("serve churn.rf", "--database"),
        ("serve churn.rf --database shop --keep plan", "retain does not apply"),
    ],
)
def test_an_invalid_command_gives_one_message(command, message):
    assert message in run_failing_command(*command.split())


@pytest.mark.parametrize(
    ("keys", "ids"),
    [
        (pl.Series([1, 7], dtype=pl.Int8), ["7", "007", "7.0", 7.0]),
        (pl.Series([1, 2**64 - 1], dtype=pl.UInt64), [str(2**64 - 1), 2**64 - 1]),
        (pl.Series([1.0, 7.5]), ["7.50", 7.5]),
        (pl.Series(["007", "7"]), ["7", 7]),
        (pl.Series([Decimal("1.00"), Decimal("7.50")]), ["7.5", "7.500"]),
        (pl.Series([dt.date(2024, 1, 1), dt.date(2024, 1, 7)]), ["2024-01-07"]),
        (pl.Series([uuid.UUID(int=1).bytes, uuid.UUID(int=171).bytes]), [str(uuid.UUID(int=171))]),
    ],
)
def test_ids_match_keys_by_value(keys, ids):
    assert find_key_rows(pl.Series(convert_keys(ids, keys.dtype).to_list()), keys).tolist() == [1] * len(ids)


def test_the_server_answers_by_id_as_the_library_does(pipeline):
    app = rf.Deployment(checkpoint="churn.rf", database="shop").app()
    rows = [{"customer_id": key, "as_of": JULY} for key in (4, 999)]
    requests = ["/predict/4", f"/predict/4?at={JULY}", {"json": {"id": "9"}}, "/predict/999"]
    requests += [{"json": body} for body in ({"ids": [9, 4, 9], "at": JULY}, {"rows": rows}, {"ids": []})]
    latest, earlier, posted, unknown, several, by_rows, empty = send_concurrently(app, *requests)
    assert is_close([latest.json(), posted.json()], to_json_rows(pipeline.predict(TABLES, ids=[4, 9])))
    assert is_close(several.json(), to_json_rows(pipeline.predict(TABLES, at=JULY, ids=[9, 4, 9])))
    assert is_close(earlier.json(), several.json()[1])
    assert is_close(by_rows.json(), to_json_rows(pipeline.predict(TABLES, rows)))
    assert (unknown.status_code, unknown.json()["error"]["field"], empty.json()) == (404, "customer_id", [])
    document = send_request(app, "/openapi.json").json()
    assert document["components"]["schemas"]["Result"]["required"] == list(latest.json())
    assert any(key[0] == "relflow_field_drift_score" for key in parse_metrics(send_request(app, "/metrics").text))


def test_each_invalid_query_gets_its_status(pipeline):
    cases = [
        (404, "/predict/abc"),
        (404, "/predict/4?at=2020-01-01"),
        (404, {"json": {"ids": [4, 10**30]}}),
        (405, "/predict"),
        (405, {"url": "/predict/4"}),
        (413, {"json": {"ids": [1, 2, 3, 4]}}),
        (422, "/predict/4?at=2031-01-01"),
        (422, "/predict/4?at=soon"),
        (422, "/predict/4?flat=true"),
        *((422, {"json": body}) for body in ([4], {}, {"idd": 4}, {"id": None}, {"ids": "4"}, {"id": 4, "ids": [4]})),
        *((422, {"json": {"id": 4, "at": at}}) for at in ([JULY], 10**30, "")),
        (422, {"json": {"rows": ["shop/customers.csv"]}}),
        (422, {"json": {"rows": [{"customer_id": 4}]}}),
        (200, "/predict/4"),
    ]
    app = rf.Deployment(model=pipeline, database=TABLES, max_records=3).app()
    responses = send_concurrently(app, *(request for _, request in cases))
    assert [response.status_code for response in responses] == [status for status, _ in cases]


def add_customer(key):
    with Path("shop/customers.csv").open("a") as file:
        file.write(f"{key},2024-03-01T10:00:00.000000,pro\n")


def test_a_reload_replaces_the_data_and_a_failed_one_keeps_it():
    app = rf.Deployment(checkpoint="churn.rf", database="shop").app()
    add_customer(500)
    assert send_request(app, "/predict/500").status_code == 404
    assert send_request(app, url="/reload").status_code == 200
    expected = send_request(app, "/predict/500").json()
    assert expected["customer_id"] == 500
    Path("shop/orders.csv").write_text("order_id\n1\n")
    assert send_request(app, url="/reload").status_code == 500
    assert send_request(app, "/predict/500").json() == expected
    assert parse_metrics(send_request(app, "/metrics").text)["relflow_reload_failures_total",] == 1


def test_requests_are_answered_during_a_reload(pipeline, monkeypatch):
    app = rf.Deployment(model=pipeline, database=TABLES).app()
    has_started, may_finish = threading.Event(), threading.Event()
    monkeypatch.setattr(BoundPipeline, "detect_drift", lambda _: (has_started.set(), may_finish.wait(30))[0])
    reload_thread = threading.Thread(target=send_request, args=[app], kwargs={"url": "/reload"})
    reload_thread.start()
    assert has_started.wait(30)
    assert send_request(app, "/predict/4").status_code == 200 and reload_thread.is_alive()
    may_finish.set()
    reload_thread.join()


def test_a_reload_reaches_other_workers_and_runs_on_schedule(pipeline, tmp_path, monkeypatch):
    def make_reloader(**options):
        return Reloader(PipelineScorer(pipeline, TABLES, rf.Deployment(**options).settings, Hooks(), ""), tmp_path)

    reloaded = []
    monkeypatch.setattr(PipelineScorer, "load_database", lambda _: None)
    monkeypatch.setattr(PipelineScorer, "reload_database", lambda scorer: reloaded.append(scorer))
    first, second, scheduled = make_reloader(), make_reloader(), make_reloader(reload_interval=1e-9)
    for reloader in (first, second, scheduled):
        reloader.reload_if_due()
    first.request_reload()
    for reloader in (first, second, second):
        reloader.reload_if_due()
    assert reloaded == [scheduled.scorer, first.scorer, second.scorer]
