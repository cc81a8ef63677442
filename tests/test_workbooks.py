"""Reading xlsx workbooks."""

import datetime as dt

import pytest
import xlsxwriter

import relflow as rf

PARSE_TYPES = {"zip": "text", "day": "time", "spend": "number", "left": "boolean"}


def write_workbook(path, **rows_by_sheet):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as workbook:
        for name, rows in rows_by_sheet.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
    return path


def test_xlsx_table_under_a_title(tmp_path):
    days = [dt.date(2024, 1, 2), dt.date(2024, 2, 3)]
    rows = [[], ["Customers"], [], ["ZIP", "Day", "Spend", "Left"]]
    rows += [["02134", days[0], 1.23456789012e-7, True], [2134, days[1], 1.234, False]]
    path = write_workbook(tmp_path / "book.xlsx", Notes=[["Exported in May"]], Blank=[], Data=rows)
    expected = {"zip": ["02134", "2134"], "day": days, "spend": [1.23456789012e-7, 1.234], "left": [True, False]}
    assert rf.as_table(path, PARSE_TYPES).to_pydict() == expected
    with pytest.warns(UserWarning, match=r"read the sheet 'Data', and not \['Notes'\]"):
        assert rf.as_table(path).num_rows == 2
    with pytest.raises(rf.DataError, match="sheet 'Data', line 5, column 'Day'"):
        rf.as_table(path, {"Day": "number"})


def test_xlsx_sheets_with_the_same_columns_are_concatenated(tmp_path):
    sheets = {"Q1": [["id", "zip"], [1, 7]], "Q2": [["Title"], ["ZIP", "id"], ["007", 2], ["008", 3]]}
    path = write_workbook(tmp_path / "book.xlsx", **sheets)
    assert rf.as_table(path).to_pydict() == {"id": [1, 2, 3], "zip": ["7", "007", "008"]}
    write_workbook(path, **sheets, Q3=[["id", "zip", "note"], [4, 9, "late"]])
    with pytest.raises(rf.DataError, match=r"except for \['note'\].*sheet="):
        rf.as_table(path)
    assert rf.as_table(rf.source(path, sheet="Q3"))["id"].to_pylist() == [4]
    with pytest.raises(rf.DataError, match="no sheet 'Q4'"):
        rf.as_table(rf.source(path, sheet="Q4"))


@pytest.mark.parametrize("has_sideways_merge", [False, True])
def test_xlsx_merged_cells_and_durations(tmp_path, has_sideways_merge):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.merge_range("C2:F2", "Shifts")
        sheet.write_row("C3", ["team", "length", "start", "hired"])
        sheet.merge_range("C4:C5", "blue")
        sheet.write_column("D4", [1.25, 400], workbook.add_format({"num_format": "[h]:mm"}))
        sheet.write_column("E4", [0.5, 0.25], workbook.add_format({"num_format": "hh:mm"}))
        sheet.write_column("F4", [1, 45292], workbook.add_format({"num_format": "yyyy-mm-dd"}))
        if has_sideways_merge:
            sheet.merge_range("C6:D6", "red")
    if has_sideways_merge:
        with pytest.raises(rf.DataError, match=r"line 6.*merged cells across columns \(C6:D6\)"):
            rf.as_table(path)
        return
    assert rf.as_table(path).to_pydict() == {
        "team": ["blue", "blue"],
        "length": [108_000, 34_560_000],
        "start": ["12:00:00", "06:00:00"],
        "hired": [dt.date(1900, 1, 1), dt.date(2024, 1, 1)],
    }


def test_xlsx_formula_with_no_result_is_rejected(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column("A1", ["net", 1, 2])
        sheet.write("B1", "gross")
        sheet.write_formula("B2", "=A2*2", value=2)
        sheet.write_formula("B3", "=A3*2", value="")
    with pytest.raises(rf.DataError, match="uncalculated formula in B3"):
        rf.as_table(path)
