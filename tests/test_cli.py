import datetime as dt
import json
import random
import subprocess
import sys
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from commands import run_command, run_failing_command

import relflow as rf

HEADER = ["Customer ID", "Zip", "Joined", "Spend", "Paperless", "Churned"]


def make_rows(count=120):
    rng = random.Random(0)
    for row in range(count):
        spend, joined = round(rng.uniform(0, 2000), 2), dt.date(2024, 1, 1) + dt.timedelta(days=rng.randrange(300))
        churned = "yes" if spend + rng.gauss(0, 400) < 1000 else "no"
        yield [f"{row:04}", rng.choice(["02134", "2134"]), joined, spend, rng.choice(["yes", "no"]), churned]


def format_csv(header, lines, separator=","):
    return "".join(separator.join(map(str, line)) + "\n" for line in [header, *lines])


@pytest.fixture(scope="module")
def fitted_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cli")
    (directory / "train.csv").write_text(format_csv(HEADER, make_rows()))
    run_command("fit", directory / "train.csv", "--target", "Churned", "-o", directory / "model.rf", "--max-epochs", 10)
    return directory


@pytest.fixture(autouse=True)
def working_directory(fitted_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for file in fitted_directory.iterdir():
        Path(file.name).write_bytes(file.read_bytes())


def test_help_imports_nothing_heavy():
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "relflow", "fit", "--help"], capture_output=True)
    assert b"--target" in result.stdout and b"typer" in result.stderr
    assert not any(name in result.stderr for name in (b"torch", b"pyarrow", b"polars", b"numpy"))


def test_predict_gives_plain_columns():
    run_command("predict", "model.rf", "train.csv", "--keep", "Customer ID", "-o", "scores.csv")
    scores = pl.read_csv("scores.csv", schema_overrides={"Customer ID": pl.String})
    assert scores.columns == ["Customer ID", "Churned", "Churned_probability"]
    assert scores["Customer ID"].to_list() == [row[0] for row in make_rows()]
    assert (scores["Churned"] == pl.Series([row[-1] for row in make_rows()])).mean() > 0.7
    assert run_command("predict", "model.rf", "train.csv", "--keep", "Customer ID") == Path("scores.csv").read_text()
    assert "no," not in run_command("predict", "model.rf", "train.csv", "--threshold", 0)
    nested = json.loads(run_command("predict", "model.rf", "train.csv", "--nested").splitlines()[0])
    assert nested["predictions"]["Churned"]["content"]["probability"] == pytest.approx(scores["Churned_probability"][0])


def test_a_european_csv_gives_the_same_schema_and_scores():
    lines = [[a, b, f"{c:%d.%m.%Y}", str(d).replace(".", ","), e, f] for a, b, c, d, e, f in make_rows()]
    text = "\ufeffCustomers;;;;;\n\n" + format_csv([*HEADER[:-1], "CHURNED"], lines, ";") + ";;;;;\n"
    Path("saved.csv").write_text(text, encoding="utf-8", newline="\r\n")
    assert run_command("infer", "saved.csv", "--target", "Churned") == run_command(
        "infer", "train.csv", "--target", "Churned"
    )
    Path("upper.csv").write_text(format_csv(HEADER[:-1], [row[:-1] for row in make_rows()]).upper())
    assert len({run_command("predict", "model.rf", file) for file in ("train.csv", "saved.csv", "upper.csv")}) == 1


def test_directories_and_globs_are_read_in_order():
    Path("parts").mkdir()
    for number, lines in enumerate([list(make_rows())[:50], list(make_rows())[50:]]):
        Path(f"parts/{number}.csv").write_text(format_csv(HEADER, lines))
    for source in (["parts"], ["parts/*.csv"], ["parts/0.csv", "parts/1.csv"]):
        run_command("predict", "model.rf", *source, "--keep", "Customer ID", "-o", "scores.parquet")
        assert pq.read_table("scores.parquet")["Customer ID"].to_pylist() == [row[0] for row in make_rows()]
    assert "input" in run_failing_command("predict", "model.rf", "parts", "-o", "parts/scores.csv")
    assert "input" in run_failing_command("predict", "model.rf", "parts/*.csv", "-o", "parts/1.csv")
    assert "tables:" not in run_command("infer", "parts")


def test_encoding_and_sheet_apply_to_every_command():
    expected = run_command("predict", "model.rf", "train.csv")
    Path("latin.csv").write_text(format_csv([*HEADER, "Größe"], [[*row, 1] for row in make_rows()]), encoding="cp1252")
    assert "--encoding" in run_failing_command("predict", "model.rf", "latin.csv")
    assert run_command("predict", "model.rf", "latin.csv", "--encoding", "cp1252") == expected
    assert "Größe" in run_command("infer", "latin.csv", "--target", "Churned", "--encoding", "cp1252")
    with xlsxwriter.Workbook("book.xlsx") as workbook:
        for name, row_count in (("old", 3), ("new", 5)):
            pl.read_csv("train.csv", infer_schema=False).head(row_count).write_excel(workbook, name)
    assert len(run_command("predict", "model.rf", "book.xlsx", "--sheet", "new").splitlines()) == 6


def test_types_and_objective_override_the_inferred_schema():
    options = ["--types", "Zip=hash", "--objective", "mae", "--python"]
    schema = run_command("infer", "train.csv", "--target", "Spend", *options)
    assert "rf.Hash" in schema and "mae" in schema


def test_an_xlsx_row_limit_is_refused_before_the_model_is_loaded(monkeypatch):
    pl.select(Spend=pl.zeros(1_048_576)).write_parquet("large.parquet")
    monkeypatch.delattr(rf.Model, "load")
    assert "1,048,575 rows" in run_failing_command("predict", "model.rf", "large.parquet", "-o", "scores.xlsx")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict model.rf train.csv -o train.csv", "overwrite the input"),
        ("predict model.rf train.csv -o model.rf", "overwrite the input"),
        ("predict model.rf train.csv -o scores.doc", ".parquet"),
        ("predict model.rf absent.csv", "absent.csv does not exist"),
        ("predict train.csv model.rf", "train.csv"),
        ("predict model.rf bad.csv -o scores.csv", "line 3, column 'Spend': 'oops'"),
        ("predict model.rf train.csv --keep Custommer", "Custommer"),
        ("predict model.rf train.csv --threshold 2", "between 0 and 1"),
        ("predict model.rf train.csv --preprocess absent:name", "Cannot import"),
        ("predict model.rf train.csv --import absent", "Cannot import"),
        ("infer bad.csv --target Churned", "line 3, column 'Spend': 'oops'"),
        ("fit train.csv --target Churn -o new.rf", "Did you mean 'Churned'"),
        ("fit train.csv -o new.rf", "--target"),
        ("fit train.csv --target Churned --labels train.csv -o new.rf", "--labels does not apply"),
        ("fit train.csv --target Churned --max-time soon -o new.rf", "soon"),
        ("fit train.csv --target Churned --types Zip -o new.rf", "COLUMN=TYPE"),
        ("predict model.rf train.csv --ids 1", "--ids does not apply to a model"),
        ("fit train.csv --target Churned -o train.csv", "overwrite the input"),
        ("fit train.csv --target Churned -o scores.csv", "model.rf"),
        ("fit train.csv --target Churned -o train.csv/new.rf", "train.csv"),
        ("fit train.csv --target Churned -o bad.csv/new.rf", "not a writable directory"),
        ("evaluate model.rf train.csv -o report.csv", ".html"),
        ("nest absent.yaml -o records.parquet", "absent.yaml"),
    ],
)
def test_an_error_gives_one_message_and_changes_no_file(command, message):
    Path("bad.csv").write_text(format_csv(HEADER, make_rows()).replace(str(list(make_rows())[1][3]), "oops"))
    before = {file: file.read_bytes() for file in Path().iterdir()}
    assert message in run_failing_command(*command.split())
    assert {file: file.read_bytes() for file in Path().iterdir()} == before


def test_a_written_schema_trains_the_same_model():
    run_command("infer", "train.csv", "--target", "Churned", "-o", "schema.yaml")
    assert not run_command(
        "fit", "train.csv", "--schema", "schema.yaml", "-o", "again.rf", "--max-epochs", 10, "--quiet"
    )
    assert run_command("predict", "again.rf", "train.csv") == run_command("predict", "model.rf", "train.csv")
    assert "rf.Boolean(labels=('no', 'yes'), mask=True)" in run_command(
        "infer", "train.csv", "--target", "Churned", "--python"
    )


def test_preprocessors_come_from_the_working_directory():
    code = (
        "import relflow as rf\n@rf.preprocess\ndef halve(frame):\n    return frame.with_columns(frame['Spend'] / 2)\n"
    )
    Path("cli_steps.py").write_text(code)
    run_command(
        *["fit", "train.csv", "--target", "Churned", "-o", "new.rf", "--max-epochs", 1], "--preprocess=cli_steps:halve"
    )
    assert "halve" in run_failing_command("predict", "new.rf", "train.csv")
    processed, unprocessed = (
        run_command("predict", "new.rf", "train.csv", "--preprocess", name) for name in ("cli_steps:halve", "none")
    )
    assert processed != unprocessed


def test_from_tables_to_scores():
    rng = random.Random(0)
    orders = [[rng.randrange(25), dt.date(2024, 1, 1) + dt.timedelta(days=rng.randrange(240)), 5] for _ in range(200)]
    Path("orders.csv").write_text(format_csv(["who", "day", "total"], orders))
    Path("tables.yaml").write_text(
        "tables: {orders: orders.csv}\nrelated: {orders: {on: who, time: day}}\nsnapshots:\n"
        "  {table: orders, entity: who, time: day, every: 30d, horizon: 30d, labels: {churned: count(*) = 0}}\n"
    )
    assert "input" in run_failing_command("nest", "tables.yaml", "-o", "orders.csv")
    run_command("nest", "tables.yaml", "-o", "train.parquet", "--test", "test.parquet")
    train, test = pl.read_parquet("train.parquet"), pl.read_parquet("test.parquet")
    assert train["as_of"].max() < test["as_of"].min()
    run_command(
        "fit", "train.parquet", "--target", "churned", "--validate", "test.parquet", "-o", "new.rf", "--max-epochs", 1
    )
    run_command("predict", "new.rf", "test.parquet", "--keep", "who", "-o", "scores.xlsx")
    assert rf.as_table("scores.xlsx")["who"].to_pylist() == test["who"].to_list()


def test_explain_lists_the_fields_of_one_record():
    Path("one.csv").write_text(format_csv(HEADER, make_rows(1)))
    assert "Spend" in run_command("explain", "model.rf", "one.csv")


def test_evaluate_prints_and_writes_a_report():
    assert "Churned" in run_command("evaluate", "model.rf", "train.csv", "--by", "Paperless", "-o", "report.html")
    assert "Paperless" in Path("report.html").read_text(encoding="utf-8")


def test_serve_passes_only_the_options_given(monkeypatch):
    served = []
    monkeypatch.setattr(rf.Deployment, "serve", lambda self: served.append(self.settings))
    monkeypatch.setenv("RELFLOW_PORT", "9001")
    run_command("serve", "model.rf", "--flat", "--retain", "Zip", "--import", "json")
    (settings,) = served
    assert (settings.port, settings.flat, settings.retain, settings.imports) == (9001, True, ("Zip",), ("json",))
