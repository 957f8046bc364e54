"""The request record and the run folder, where all the other parts of Trilemma meet.

The load generator, the simulator, the gateway and the importers all write the same flat record for each request. A run
is a folder of those records, and every figure in a report is recomputed from it.

Start with `record`, then read in this order:

    record        one request: its timings, token counts, result and billing details
    manifest      run.json: the settings, window, prices and environment of a run
    storage       the folders of runs, sweeps, comparisons and evidence packs, and how they are written safely
    table         a run's records as NumPy columns, which is the form that the analysis works on
    reading       reads a run's JSON Lines files into a table, and a gateway's folder of runs as one run

The first three do not import NumPy, because load workers, gateway workers and `--help` load them.

A name's suffix gives its unit and its clock:

    _unix     seconds since 1970 on the wall clock. It only dates a run; no latency is measured with it.
    _s        seconds. A moment counts from the start of the run, on a monotonic clock (a virtual one in a simulation).
    _ms, _us  milliseconds and microseconds on that same clock. A latency counts from the start of its request.
    _usd      US dollars.

An unknown value is None in a record and NaN in a column. It is never 0.

These formats are a contract: every later version must open what an earlier one stored. Add fields with defaults, and
never rename or remove one. docs/reference/python.md describes the files for users.
"""
