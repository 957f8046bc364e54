"""Turns results into reports. Start with `document.py`, the model that every format renders.

    result --builder--> ReportDocument --renderer--> terminal, HTML, notebook, Markdown or JUnit

The builders are `run`, `sweep`, `prediction`, `sizing`, `comparison`, `explanation` and `assistant`, and `results.py`
picks the one for a result. The renderers are `terminal.py` and `formats.py`. `evidence.py` writes and verifies an
evidence pack.
"""
