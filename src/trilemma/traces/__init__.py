"""Explains where the time and the money of a RAG or agent pipeline go, from its OpenTelemetry traces.

This is the work of `trilemma explain`. Start with `inputs`, which calls the rest. The data flows in this order:

    spans        one span, and what its attributes say about a model call
    formats      decodes spans from OTLP, Jaeger, Langfuse and the Python SDK's JSON
    sources      gets spans from files, from a benchmark run, or by sampling a formula
    columns      holds spans as NumPy columns, and works out each one's tokens and cost
    forest       repairs the spans into one sound tree for each trace
    stages       groups spans into stages, and infers what each span waited for: the critical path
    pipeline     one request type: its stages, their times and its latency formula
    what_if      replays the traces with changed stages
    result       the result's structs, and the statistics that fill them
    explanation  puts the result together, judges the targets and adds the warnings

`settings` parses what the user types: formulas, stage times and what-ifs. `spans`, `formats` and `settings` do not
import NumPy, because the gateway and `--help` load them. After `columns`, no Python loop runs over all spans.
"""
