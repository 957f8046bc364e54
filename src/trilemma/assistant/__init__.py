"""A retrieval-augmented assistant that the gateway serves under a model's name.

Start with `Assistant.answer` in `pipeline.py`, which takes a request through every stage. `request.py` has the state
that the stages share, `execution.py` runs them, and `models.py` runs the small local models that several of them use.

    guardrails       the rules and the guardrail, which can block a request
    cache_stage      answers kept for reuse; `cache_matching` compares the questions that `cache_questions` parses
    routing          decides which plugins run, and whether the small model may answer
    plugins, mcp     find material for the answer
    search           searches an index, whose format is in `index_files`
    prompts          writes what the model reads, and cites its sources
    settings         an assistant's table in the gateway's file, and the flags of the commands below

The command `index` starts in `indexing.py`, which reads files through `documents.py`. `calibrate` starts in
`cache_calibration.py` and `router` in `router_training.py`, and the two share `training.py`.
"""
