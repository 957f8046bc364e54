"""Parquet and workbooks read as the same table in CSV does, within the same limits."""

import zipfile
from datetime import date
from pathlib import Path
from unittest import mock

import numpy as np
import openpyxl
import pytest

from tests.files.saving import save, save_parquet, save_workbook
from trilemma.errors import InputError
from trilemma.files.columns import SmallTable
from trilemma.files.tables import TableFile
from trilemma.files.text import FileLimits, TextFile

LIMITS = FileLimits(file_bytes=10**6, row_bytes=10**5, rows=100)
HEADER = ("day", "cost", "note")
ROWS = [(date(2025, 1, 31), 1.234, 'a, "b"\r\nc'), (date(2025, 2, 1), None, "é"), (date(2025, 2, 2), 1e-7, None)]
QUERY = """
    FROM (VALUES (DATE '2025-01-31', 1.234, E'a, "b"\\r\\nc'), ('2025-02-01', NULL, 'é'), ('2025-02-02', 1e-7, NULL))
    AS bill(day, cost, note)
"""


def read(path, limits=LIMITS):
    return SmallTable(TableFile(path, limits), {"day", "cost"}, {}, "--only")


@pytest.mark.parametrize(
    "write", [lambda: save_parquet(QUERY), lambda: save_workbook([HEADER, *ROWS])], ids=["parquet", "workbook"]
)
def test_typed_cells_keep_their_values_and_their_row_numbers(write):
    table = read(write())
    assert (table.lines, table.cells("note"), table.file.notes) == ([2, 3, 4], ['a, "b"\nc', "é", ""], [])
    assert np.array_equal(table.numbers("cost", None), [1.234, np.nan, 1e-7], equal_nan=True)
    assert table.unix_times("day", None).tolist() == [1738281600, 1738368000, 1738454400]
    with pytest.raises(InputError, match=r"line 2: .* leave out --decimal comma"):
        table.numbers("cost", "comma")


@pytest.mark.parametrize("name", ["a[1].parquet", "a?.parquet", "it's.parquet", "cost=9/a.parquet", "a.csv"])
def test_a_parquet_files_name_is_only_a_name(name):
    Path("cost=9").mkdir()
    save_parquet("SELECT 2 AS cost", "a1.parquet")
    assert read(save_parquet("SELECT 1 AS cost", name)).cells("cost") == ["1"]


def test_parquet_keeps_the_order_of_its_rows():
    table = read(save_parquet("SELECT range AS cost FROM range(5000)"), LIMITS._replace(rows=5000))
    assert table.numbers("cost", None).tolist() == list(range(5000))


def test_the_first_visible_sheet_with_rows_is_read_and_others_are_noted():
    path = save_workbook([], [["cost"], [1]], [["cost"], [2]], [["cost"], [3]])
    workbook = openpyxl.load_workbook(path)
    workbook["S2"].sheet_state = "hidden"
    workbook.save(path)
    table = read(path)
    assert table.cells("cost") == ["2"]
    assert table.file.notes == ["file.xlsx: only the first of its 2 sheets is read, S3."]
    with pytest.raises(InputError, match="only the first sheet is read, S3"):
        table.require("day", "--only")


def test_a_number_that_a_workbook_holds_as_text_is_not_guessed():
    table = read(save_workbook([["cost"], ["120.000"]]))
    with pytest.raises(InputError, match=r"line 2: .* two ways"):
        table.numbers("cost", None)
    assert table.numbers("cost", "point").tolist() == [120]


def test_an_error_in_a_workbooks_cell_is_not_a_blank():
    with pytest.raises(InputError, match="line 3: cost is '#DIV/0!'"):
        read(save_workbook([["cost"], [1], ["#DIV/0!"]])).numbers("cost", None)


def test_a_cell_outside_a_workbooks_header_is_not_dropped():
    with pytest.raises(InputError, match=r"line 2: the row has 2 cells.* give its last column a name"):
        read(save_workbook([["cost"], [1, 2]]))


def test_limits_hold_for_what_a_file_unpacks_to():
    with pytest.raises(InputError, match="limit of 100 rows"):
        read(save_parquet("SELECT 1 AS cost FROM range(101)"))
    with pytest.raises(InputError, match="limit of 1 MB"):
        read(save_parquet("SELECT repeat('a', 20000) AS cost FROM range(60)"))
    with pytest.raises(InputError, match="limit of 1 MB"):
        read(save_workbook([["cost"], *[["a" * 20_000]] * 60]))
    with mock.patch("trilemma.files.tables.MAX_WORKBOOK_BYTES", 1000), pytest.raises(InputError, match="unpacks"):
        read(save_workbook([HEADER]))


def test_a_damaged_or_foreign_file_names_the_cause():
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        read(save(save_parquet(QUERY).read_bytes()[:-20]))
    with zipfile.ZipFile("bills.zip", "w") as archive:
        archive.writestr("bill.csv", "cost\n1\n")
    with pytest.raises(InputError, match=r"cannot be read as an \.xlsx workbook"):
        read(Path("bills.zip"))


def test_a_reader_of_text_refuses_a_table_in_another_format():
    with pytest.raises(InputError, match="it is Parquet"):
        TextFile(save_parquet(QUERY), LIMITS).first_chunk()
