"""Saves test data in each format that users bring."""

from pathlib import Path

import duckdb
import openpyxl


def save(content, name="file.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def save_parquet(query, name="file.parquet"):
    with duckdb.connect() as database:
        database.sql(query).write_parquet("written.parquet")
    return Path("written.parquet").rename(name)


def save_workbook(*sheets, name="file.xlsx"):
    """Each sheet is a list of rows. They are called S1, S2 and so on."""
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for number, rows in enumerate(sheets, 1):
        sheet = workbook.create_sheet(f"S{number}")
        for row in rows:
            sheet.append(row)
    workbook.save(name)
    return Path(name)
