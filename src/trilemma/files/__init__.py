"""Reads users' files as people save them.

Start with `text.py`, the only place where a file's bytes become text. `tables.py` reads rows from CSV, Parquet and
workbooks, and `columns.py` turns their cells into numbers and dates.
"""
