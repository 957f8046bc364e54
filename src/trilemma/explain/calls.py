"""The calls to a model in traces, as rows that `--trace` replays."""

from collections.abc import Sequence

import numpy as np

from trilemma.errors import InputError
from trilemma.explain.pipeline import Pipeline
from trilemma.explain.usage import INPUT, OUTPUT


def calls_of(pipelines: Sequence[Pipeline]) -> list[dict[str, object]]:
    """Those that gave tokens. What an agent reports beyond its own calls is no call, and neither is an embedding."""
    calls = []
    for pipeline in pipelines:
        usage, (rows, stages, _) = pipeline.forest.usage, pipeline.usage_rows
        wrappers = np.array([own.has_model and not own.is_model for own in pipeline.stages])
        kept = (usage.tokens[rows, OUTPUT] > 0) & ~wrappers[stages] & (usage.start_s[rows] > 0)
        calls += [
            (
                usage.start_s[row],
                *usage.tokens[row, [INPUT, OUTPUT]],
                pipeline.stages[stage].identifier,
                usage.models[row],
            )
            for row, stage in zip(rows[kept].tolist(), stages[kept].tolist(), strict=True)
        ]
    if not calls:
        raise InputError("--workload needs calls to a model with their token counts, and these traces have none")
    calls.sort()
    return [
        {"time_s": round(float(at - calls[0][0]), 6), "input_tokens": int(given), "output_tokens": int(made)}
        | {"stage": stage[:64], "model": model or None}
        for at, given, made, stage, model in calls
    ]
