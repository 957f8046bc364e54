"""Decides what is sent and when. Everything here is seeded, and nothing reads a clock.

Start with `traffic.py`, which turns the user's load into a sequence of `PlannedRequest`s. It draws arrivals and lengths
from `distributions.py`, or takes them from a trace, which `trace_files.py` reads. Prompts are the user's own
(`prompt_files.py`) or synthetic. `requests.py` writes out a planned request's text in the worker that sends it.
"""
