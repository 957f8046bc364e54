"""Finds a server's saturation throughput, and the highest load that meets the SLO targets.

Start with `sweep.py`, which runs the stages. `planner.py` chooses each next one from what `saturation.py` and
`rate_search.py` make of those so far. The package's name is plural because `trilemma.sweep` is the public function.
"""
