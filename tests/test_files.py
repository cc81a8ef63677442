"""Reading CSV and JSON files as people save them."""

import csv
import datetime as dt
import io
import random
from contextlib import suppress

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relflow as rf
from relflow.io import delimited, text_tables
from relflow.io.cell_parsing import infer_text_column, infer_time_pattern
from relflow.io.processors import iter_processed_parts
from relflow.io.projection import ColumnProjection

CLEAN = "zip,day,spend,left\n02134,2024-01-31,1074.5,true\n2134,2024-02-03,-12.25,false\n"
PARSE_TYPES = {"zip": "text", "day": "time", "spend": "number", "left": "boolean"}
EXPECTED = {
    "zip": ["02134", "2134"],
    "day": [dt.date(2024, 1, 31), dt.date(2024, 2, 3)],
    "spend": [1074.5, -12.25],
    "left": [True, False],
}
SEMICOLONS = CLEAN.replace(",", ";")
VARIANTS = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "decimal commas": SEMICOLONS.replace("1074.5", "1.074,5").replace("12.25", "12,25"),
    "grouping spaces": SEMICOLONS.replace("1074.5", "1\u00a0074,5 €").replace("12.25", "12,25 €"),
    "accounting": CLEAN.replace("1074.5", '"$1,074.50"').replace("-12.25", "($12.25)"),
    "empty rows": CLEAN.replace("\n", "\n,,,\n  \n"),
    "title": "Customers,,,\nExported by,Sales\n\n" + CLEAN,
    "sep line": "sep=;\n" + SEMICOLONS,
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "total": CLEAN + "Total,,1062.25,\n",
    "repeated header": CLEAN.replace("true\n", "true\nzip,day,spend,left\n"),
    "concatenated": CLEAN.replace("true\n", "true\n\ufeffZip,Day,Spend,Left\n"),
    "spaces around quotes": CLEAN.replace("1074.5", ' "1,074.5" '),
    "capitals": CLEAN.replace("true", "TRUE").replace("false", "False"),
    "day first": CLEAN.replace("2024-01-31", "31/01/2024").replace("2024-02-03", "03/02/2024"),
    "month first": CLEAN.replace("2024-01-31", "1/31/24").replace("2024-02-03", "2/3/24"),
    "month names": CLEAN.replace("2024-01-31", "31 January 2024").replace("2024-02-03", "3 Feb 2024"),
}


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="data.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_content


@pytest.fixture
def read_text(write_file):
    return lambda content, kinds=None, name="data.csv": rf.as_table(write_file(content, name), kinds).to_pydict()


def read_projected(path, parse_types, projection=None):
    parts = iter_processed_parts(path, projection or ColumnProjection(), (), parse_types, {})
    return pa.concat_tables(parts)


@pytest.mark.parametrize("parse_types", [None, PARSE_TYPES])
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_gives_the_clean_result(read_text, variant, parse_types):
    assert read_text(VARIANTS[variant], parse_types, "data.CSV") == EXPECTED


@pytest.mark.parametrize(
    ("content", "parse_types", "message"),
    [
        ("a,b\n1,x\n\nnone,y\n", None, r"data.csv, line 4, column 'a': 'none' is not a number"),
        ('a,b\n1.5,"x\ny"\noops,y\n', None, "line 4, column 'a': 'oops'"),
        ("a;b\n1.234;x\n", None, "'1.234' may have a decimal mark"),
        ("a;b\n1,234;x\n", {"a": "number"}, "'1,234' may have a decimal mark"),
        ("a;b\n1,5;x\n2.5;y\n", None, "another decimal mark"),
        ("a\n$1\n€2\n", None, "another currency"),
        ("a\n01/02/2024\n", None, "'01/02/2024' may have the day or the month first"),
        ("a\n13/02/2024\n02/13/2024\n", None, "line 3.*another format"),
        ("a\n2024-02-03\n2024-02-30\n", None, "'2024-02-30' is not a date"),
        ("a\nnow\n", {"a": "time"}, "'now' is not a date"),
        ("a\n2024-02-03T10:00Z\n2024-02-03T10:00\n", None, "has no time zone"),
        ("a\n1.5\n", {"a": "integer"}, "not a whole number"),
        ("a\ninf\n", {"a": "integer"}, "not a whole number"),
        ("a\nmaybe\n", {"a": "boolean"}, "neither true nor false"),
        ("a,b\n1,2\n3,4,5\n", None, "line 3.*more cells"),
        ("price\n12,50\n3,25\n", None, "line 2.*more cells"),
        ("firm,town\nAcme,Inc,Leeds\nBolt,Ltd,York\nCog,Co,Bath\n", None, r"line 2.*header \(line 1\)"),
        ("name\nDoe, Jo\nRoe, Al\n", None, r"line 2.*header \(line 1\)"),
        ("17,2.5,red\n18,3.5,blue\n", None, "line 1.*Add a header row"),
        ("a,b\n1,2\nEnd of report\n", None, "line 3.*is one cell"),
        ("a,b,c\nx,1,p\ny,2,q\nTotal,50,\n", None, "line 4.*looks like a total"),
        ("a,,c\n1,2,3\n4,5,6\n", None, "column 2, which the header"),
        ("a,a\n1,2\n", None, "two columns named 'a'"),
        ('a,b\n1,"open\n2,x\n', None, "line 2.*Close each quoted cell"),
        ('id,size\n1,"big\n2,small\n3,7"\n4,wide\n', None, "line 2.*closes on line 4"),
        ('id,n,t\n1,2,"open\n2,3\n3,4,x"\n', None, "line 2.*closes on line 4"),
        ("a\né\n".encode("cp1252"), None, "not UTF-8.*encoding="),
        ("a,b\n1,2\n".encode("utf-16-le"), None, "not UTF-8"),
        ("", None, "is empty"),
    ],
)
def test_error_names_the_cause(read_text, content, parse_types, message):
    with pytest.raises(rf.DataError, match=message):
        read_text(content, parse_types)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "UTF8"])
def test_encoding_option(write_file, encoding):
    for name, text in (("a.csv", "città\nForlì\n"), ("a.jsonl", '{"città": "Forlì"}')):
        path = write_file(text.encode(encoding), name)
        assert rf.as_table(path, encoding=encoding).to_pydict() == {"città": ["Forlì"]}
    with pytest.raises(rf.SchemaError, match="encoding='latin-99'"):
        rf.source(path, encoding="latin-99")


def test_parse_types_locate_the_header_and_skip_other_columns(write_file):
    path = write_file("Report,for,May,only\n SPEND ,junk,junk,Class\n1,1,2,7.0\n2,oops,3,42\n")
    table = read_projected(path, {"spend": "number", "class": "integer"})
    assert table.to_pydict() == {"spend": [1.0, 2.0], "class": [7, 42]}
    assert table.schema.types == [pa.float64(), pa.int64()]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("firm,staff\nShell,5\nTotal,9\n", {"firm": ["Shell", "Total"], "staff": [5, 9]}),
        ("name,age\nAl,20\nJo,30\nMax,30\n", {"name": ["Al", "Jo", "Max"], "age": [20, 30, 30]}),
        ("r,n\nAverage,1\nGood,3\nAverage,2\n", {"r": ["Average", "Good", "Average"], "n": [1, 3, 2]}),
        ("a,b,c\n1,2\n3,,5\n", {"a": [1, 3], "b": [2, None], "c": [None, 5]}),
        ("a;b\n1.234;0,5\n", {"a": [1234], "b": [0.5]}),
        (",a\n0,x\n", {"column_1": [0], "a": ["x"]}),
        ("Sales\nshop,2023,2024\nx,5,6\ny,7,8\n", {"shop": ["x", "y"], "2023": [5, 7], "2024": [6, 8]}),
        ("0,1\n5,6\n", {"0": [5], "1": [6]}),
        ('id,note\n1,ok\n2,"Hi\nwell, bye"\n', {"id": [1, 2], "note": ["ok", "Hi\nwell, bye"]}),
        ("sku\n12E3\n120E2\n", {"sku": ["12E3", "120E2"]}),
        ("land,n\nNA,1\nZA,na\n", {"land": ["NA", "ZA"], "n": [1, None]}),
        ('a,b\n"[1, 2]",[x]\n[],[y]\n', {"a": [[1, 2], []], "b": ["[x]", "[y]"]}),
        ("a,b\n31/01/2024,01/02/2024\n", {"a": [dt.date(2024, 1, 31)], "b": [dt.date(2024, 2, 1)]}),
        ("zip,day\n", {"zip": [], "day": []}),
    ],
)
def test_unusual_file_is_read_exactly(read_text, content, expected):
    assert read_text(content) == expected


@pytest.mark.parametrize("marker", ["NA", "n/a", "Null", "\\N", "#N/A"])
def test_null_marker_among_numbers_and_dates(read_text, marker):
    content = f"n,day,code\n1.5,2024-01-31,7\n{marker},{marker},{marker}\n"
    expected = {"n": [1.5, None], "day": [dt.date(2024, 1, 31), None], "code": [7, None]}
    assert read_text(content) == read_text(content, {"n": "number", "day": "time", "code": "label"}) == expected
    with pytest.raises(rf.DataError, match="is not a number"):
        infer_text_column(pa.array(["1.5", marker]), "n")


@pytest.mark.parametrize(
    "template",
    [
        "{0}{1}Mean,27.5,2.5\n",
        "{0}{1}Total (USD),110,10\n\nAverage,28,2.5\nMax,50,4\nCount,4,4\n",
        "{0}{1},110,10\n",
        "{0}{1}All,110,10\nStd. dev,17.08,1.29\n",
        "{0}{1}合計,110,10\n",
        "Total,110,10\n{0}{1}",
        "{0}North total,30,3\n{1}South total,80,7\nGrand Total,110,10\n",
    ],
)
def test_summary_rows_are_not_records(read_text, template):
    rows = template.format("a,10,1\nb,20,2\n", "c,30,3\nd,50,4\n")
    assert read_text("shop,sales,visits\n" + rows)["shop"] == list("abcd")


def test_large_file_streams_with_the_types_of_its_last_rows(write_file, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 7500)
    monkeypatch.setattr(text_tables, "SPOOL_MEMORY_BYTES", 1)
    path = write_file("code,n,day\n" + "7,1,01/02/2024\n" * 1200 + "007,0.5,02/13/2024\nTotal,1200.5,\n")
    parts = list(rf.source(path).read(None))
    assert [len(part) for part in parts] == [500, 501, 200]
    assert parts[0].to_pylist()[0] == {"code": "7", "n": 1.0, "day": dt.date(2024, 1, 2)}
    assert all(part.schema == parts[0].schema for part in parts)


def test_long_cell(read_text, monkeypatch):
    assert read_text(f"note,n\n{'a' * 200_000},1\n")["n"] == [1]
    with pytest.raises(rf.LimitError, match="line 2: a row has more than"):
        read_text(f"note,n\n{'a' * (delimited.MAX_ROW_CHARACTERS + 1)},1\n")


def test_training_formats_decide_ambiguous_cells(write_file):
    parse_types, training = {"n": "number", "day": "time"}, ColumnProjection(records_text_formats=True)
    read_projected(write_file("n\tday\n1.200,5\t31/01/2024\n"), parse_types, training)
    saved_formats = dict(training.text_formats)
    prediction = ColumnProjection(text_formats=training.text_formats)

    def read_row(content):
        return list(read_projected(write_file(content), parse_types, prediction).to_pylist()[0].values())

    assert read_row("n\tday\n8.500\t01/02/2024\n") == [8500, dt.date(2024, 2, 1)]
    assert read_row("n\tday\n8.5\t01/13/2024\n") == [8.5, dt.date(2024, 1, 13)]
    with pytest.raises(rf.DataError, match="may have a decimal mark"):
        read_row("n,day\n8.500,2024-01-01\n")
    assert read_row("n,day,m\n8.500,2024-01-01,0.5\n")[0] == 8.5
    assert prediction.text_formats == saved_formats


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["9007199254740993", "", None], [9007199254740993, None, None]),
        (["1e3", "NaN", "12.5%", "12,34,567"], [1000.0, None, 0.125, 1234567.0]),
        (["2024-01-01T09:00+09:00", "2024-01-01 00:00:00.0Z"], [dt.datetime(2024, 1, 1, tzinfo=dt.UTC)] * 2),
        (["2024/01/01 09:00:00 +0900", "2024/1/1 0:00:00.0000000 UTC"], [dt.datetime(2024, 1, 1, tzinfo=dt.UTC)] * 2),
        (["1/31/2024 1:05 PM", "2/1/2024"], [dt.datetime(2024, 1, 31, 13, 5), dt.datetime(2024, 2, 1)]),
        (["12345678901234567890123", "1"], None),
        (["0", "1", "2", "3+"], None),
        (["red", "green", "7"], None),
        (["red", "green", "unknown", "unknown", "7"], None),
        (["1.2.10", "1.3.11"], None),
        ([None], None),
    ],
)
def test_infer_text_column(cells, expected):
    assert infer_text_column(pa.array(cells, pa.string()), "x").to_pylist() == (expected or cells)


def test_infer_time_pattern():
    assert infer_time_pattern(pa.array(["2024-01-31", "2024-01-31T10:00:00Z", None, ""])) == ""
    assert infer_time_pattern(pa.array(["31/01/2024 10:00", "01/02/2024 11:30"])) == "%d/%m/%Y %H:%M"
    assert infer_time_pattern(pa.array(["May 3, 2024", "March 31, 2024"])) == "%B %d, %Y"
    assert infer_time_pattern(pa.array(["31/01/2024", "soon"])) is None
    assert infer_time_pattern(pa.array([], pa.string())) is None
    with pytest.raises(rf.DataError, match="day or the month"):
        infer_time_pattern(pa.array(["01/02/2024"]))


@settings(derandomize=True, max_examples=15, deadline=None)
@given(
    st.lists(st.tuples(st.integers(-(10**11), 10**11), st.dates(dt.date(1900, 1, 1))), max_size=8),
    st.sampled_from([",.", ".,", " ,", "'."]),
    st.sampled_from(["%d/%m/%Y", "%m-%d-%Y", "%d.%m.%Y", "%b %d, %Y", "%Y/%m/%d"]),
)
def test_formatted_values_round_trip(rows, marks, pattern):
    amounts = [cents / 100 for cents, _ in rows] + [0.5]
    days = [day for _, day in rows] + [dt.date(2024, 1, 31)]
    formatted = [f"{amount:,.2f}".translate(str.maketrans(",.", marks)) for amount in amounts]
    assert infer_text_column(pa.array(formatted), "x").to_pylist() == amounts
    assert infer_text_column(pa.array([day.strftime(pattern) for day in days]), "x").to_pylist() == days


FUZZ_TOKENS = [
    *',;\t|"\n\r 0.-%$()[]{}:\0\ufeff\u0663',
    "1,234",
    "1e999",
    "9" * 20,
    "NA",
    "nan",
    "Total",
    "Mean",
    "true",
]
FUZZ_TOKENS += ["31/01/2024", "0000-01-01", "2024-02-30T25:00Z", "1 May 2024", '{"a": [1]}', "\\ud800", "\n,,,\n"]


def mutate_text(text, rng):
    for _ in range(rng.randrange(1, 5)):
        start = rng.randrange(len(text) + 1)
        text = text[:start] + rng.choice(FUZZ_TOKENS) + text[start + rng.choice([0, 0, 1, 6, 40]) :]
    return text


def run_fuzz_case(write_file, seed):
    """Read one mutated file, and return whether it gave a table. Any error but `DataError` propagates."""
    rng = random.Random(seed)
    name, text = "data.csv", rng.choice(list(VARIANTS.values()))
    if seed % 4 == 0:
        name, text = "data.json", '{"zip": "1", "day": [{"a": 1}]}\n{"zip": "2", "spend": 1.5}\n'
    parse_types = rng.choice([None, PARSE_TYPES, {"zip": "label", "day": "list", "spend": "integer"}])
    with suppress(rf.DataError):
        rf.as_table(write_file(mutate_text(text, rng), name), parse_types).validate(full=True)
        return True
    return False


def test_mutated_file_gives_a_table_or_a_data_error(write_file):
    assert {run_fuzz_case(write_file, seed) for seed in range(80)} == {True, False}


def split_with_csv_module(text):
    """The start line and the trimmed cells of each row that has a value, or None if the quoting is malformed."""
    reader = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True, strict=True)
    rows, line = [], 1
    try:
        for row in reader:
            rows += [(line, [cell.strip() or None for cell in row])] if "".join(row).strip() else []
            line = reader.line_num + 1
    except csv.Error:
        return None
    return rows


def run_splitting_case(seed):
    rng = random.Random(seed)
    cells = ["", "a", " é ", '7"', '"b,c"', ' "d"', '"e""f"', '"g, ""h"""', '"i\r\nj\r"', '""', "\0", '"k"l']
    weights = [5] * (len(cells) - 1) + [1]
    rows = [",".join(rng.choices(cells, weights, k=rng.choice([0, 1, 2, 3, 3, 4]))) for _ in range(rng.randrange(8))]
    text = "".join(row + rng.choice(["\n", "\r\n", "\r"]) for row in rows) + rng.choice(["", "m", '"n"', '"o'])
    blocks = delimited.iter_text_blocks(io.StringIO(text, newline=""))
    batches = delimited.RowSplitter("data.csv", ",", width=3, max_width=4).iter_batches(blocks)
    if (expected := split_with_csv_module(text)) is None:
        with pytest.raises(rf.DataError, match="Close each quoted cell"):
            list(batches)
    else:
        actual = [(line, row[:count]) for batch in batches for line, count, *row in batch.rows() if any(row)]
        assert actual == expected, repr(text)


@pytest.mark.parametrize("block_characters", [5, 1000])
def test_splitting_matches_the_csv_module(monkeypatch, block_characters):
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", block_characters)
    for seed in range(30):
        run_splitting_case(seed)


def test_reading_leaves_the_limit_of_the_csv_module_unchanged(read_text):
    field_size_limit = csv.field_size_limit(1000)
    read_text(CLEAN)
    assert csv.field_size_limit(field_size_limit) == 1000


def test_row_with_too_many_cells_is_named_beyond_the_first_rows(read_text):
    head = "a,b\n" + '1,"x\ny"\n' * 100
    assert read_text(head + "2,z,,\n")["b"][-1] == "z"
    with pytest.raises(rf.DataError, match="line 202: '2,z,3' has more cells"):
        read_text(head + "2,z,3\n")


def test_json_integers_of_over_64_bits_stay_distinct(read_text):
    ids = [10**24 + 1, 10**24 + 2, 3]
    assert read_text("".join(f'{{"id": {each}}}\n' for each in ids), name="x.jsonl") == {"id": ids}


def test_json_layouts_and_errors(read_text):
    assert read_text('\ufeff{"a": 1}\r\n\r\n{"a": 2}\r\n', name="x.json") == {"a": [1, 2]}
    for content in ('[{"a": 1}]', '{"a": 1}', '\n[\n {"a":\n 1}\n]\n'):
        assert read_text(content, name="x.json") == {"a": [1]}
    assert read_text('{"\\ud800": 1}', name="x.json") == {"\\ud800": [1]}
    with pytest.raises(rf.DataError, match=r"x.jsonl, line 2.*not valid JSON"):
        read_text('{"a": 1}\n{"a": \n', name="x.jsonl")
    with pytest.raises(rf.DataError, match="item 2: 5 is not a record"):
        read_text("[{}, 5]", name="x.json")
    for depth in (200, 200_000):
        with pytest.raises(rf.LimitError, match="levels deep"):
            read_text('{"a":' * depth + "1" + "}" * depth, name="x.json")


def test_json_lines_stream(write_file):
    parts = iter(rf.source(write_file('{"a": 1}\n' * 9000 + "oops", "x.jsonl")).read(None))
    assert len(next(parts)) == 8192
    with pytest.raises(rf.DataError, match="line 9001"):
        next(parts)


@pytest.mark.parametrize("name", ["x.parquet", "x.feather", "x.xlsx", "x.doc", "x.csv.gz"])
def test_unreadable_file_is_named(read_text, tmp_path, name):
    with pytest.raises(rf.DataError, match="does not exist"):
        rf.as_table(tmp_path / name)
    with pytest.raises(rf.DataError, match=name):
        read_text("some other content", name=name)
