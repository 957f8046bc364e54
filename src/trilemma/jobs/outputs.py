"""TEMPORARY: keeps the help of `router --html` working."""

FORMS = {"html": "write the report as one file that opens offline"}
