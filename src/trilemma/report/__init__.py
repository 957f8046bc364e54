"""Turns results into reports. Start with `document`, the model that every format renders.

    result --builder--> ReportDocument --renderer--> terminal, HTML, notebook, Markdown or JUnit

This is the path of a run's report:

1. `analysis.summary.load_run` computes a `Summary` from the run's folder.
2. `cli.output.deliver` passes it to `results.build_document`, which picks the builder for its kind.
3. `run.build_run_document` builds the document. `targets` makes its key figures, `charts` its charts, and `run_tables`
   its sections on traffic and cost.
4. `terminal` renders the document as text, and `formats` as each kind of file. The page's markup is in `templates/`.

The other builders are `sweep`, `prediction`, `sizing`, `comparison`, `explanation` and `assistant`. `evidence` writes
and verifies an evidence pack.
"""
