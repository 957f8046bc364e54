"""A retrieval-augmented assistant that the gateway serves under a model's name.

Start with `Assistant.answer` in `pipeline.py`, which takes a request through every stage. `request.py` has the state
that the stages share, and `execution.py` runs them. The stages are in `guardrails.py`, `routing.py`, `prompts.py`,
`plugins.py`, `cache/` and `retrieval/`. `models.py` runs the small local models that several of them use.

The commands `index`, `calibrate` and `router` start in `retrieval/indexing.py`, `cache/calibration.py` and
`router_training.py`.
"""
