"""Turns request records into a summary, and judges it against SLO targets. It uses no clock and no network.

Start at `summary.summarize`, which load runs, the simulator, the importers and the gateway all call:

1. `run_view` splits the records into segments and tenants, and each of those into calls, turns, tasks and cold starts.
2. Each such set of rows is a `sample.RequestSample`, which knows which requests count and gives each one's metrics.
3. `measures` gives the figure that a target is about, with a 95% confidence interval from `statistics`.
4. `generator` widens the interval by the load generator's timing error, and `steady_state` by the queues that a short
   run has not met yet.
5. `evaluation` hands the interval to `verdict.decide`, and withholds a pass that the interval alone cannot support.
6. `summary` joins the verdicts with the figures of `sections` and with the `warnings`. `advice` explains each miss.

`targets` has the target grammar and the table of metrics, and says how to add a metric. `targets`, `verdict` and
`settings` import no numpy, because `--help` loads them. The other modules:

    queue_model     the queue that `steady_state` fits to a run
    prefix_cache    infers cache hits where replies do not count them
    deployment      the figures over time: scaling lag, failovers, shed and degraded requests
    stopping        decides when a run has measured enough
    overrides       chooses a run's prices, and lays new targets and prices over a stored run
    comparison      sets runs against each other, with the figures that `variant` estimates
    history         finds the runs at which a figure changed
    stored_runs     reads the runs that `compare` and `history` are given

`opening` opens any stored run. For another load generator's results, `peer_formats` has a parser for each tool, and
`imported_run` turns what it returns into a manifest and a table. Only figures that mean the same as one of Trilemma's
metrics are read, and what a file lacks stays absent.
"""
