"""Finds a server's saturation throughput, and the highest load that meets the SLO targets.

A sweep is a series of ordinary runs, called stages. Start with `sweep`, which runs them.

    stages        the plan of one stage, and its result
    saturation    the closed-loop stages, which find the highest throughput
    rate_search   the open-loop stages, which find the highest rate that meets the targets
    planner       chooses each next stage from what those two searches show
    summary       the result, which is recomputed from the stored stages
    settings      the flags that a sweep takes

The package's name is plural because `trilemma.sweep` is the public function.
"""
