"""Decides what is sent and when. Everything here is seeded, and nothing reads a clock.

Start with `traffic`, which turns the user's load into a sequence of `PlannedRequest`s.

    settings       the flags for a load, such as `--rate`
    builder        turns those settings into a `Traffic`
    distributions  arrival patterns, stages, bursts, lengths and pauses
    requests       a planned request, whose text is written out in the worker that sends it
    prompt_files   reads the user's own prompts
    trace          recorded requests to replay, or requests that are drawn to follow recorded rates
    trace_files    reads a trace, whose columns and units `trace_layout` works out
    rate_tables    reads a table of rates over time, from which `rate_series` picks the series that is the load
"""
