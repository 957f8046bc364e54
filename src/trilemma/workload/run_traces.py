"""A stored run as a trace: when its requests arrived, and how long they were."""

from pathlib import Path

import numpy as np

from trilemma.errors import InputError
from trilemma.records.assisted import OUTCOMES
from trilemma.records.record import Failure, Outcome, Phase
from trilemma.records.served import read_runs_as_one
from trilemma.units import counted
from trilemma.workload.trace import Trace

_WITHOUT_A_MODEL = (Outcome.CACHED, Outcome.SIMILAR, Outcome.SHARED, Outcome.BLOCKED)


def trace_of_run(path: Path, speed: float) -> Trace:
    """A request that failed, was shed or was degraded is demand too. It gets the lengths of one served whole."""
    table, manifest, folder = read_runs_as_one(path)
    spared = np.isin(table.columns.get("outcome", np.nan), [OUTCOMES[own] for own in _WITHOUT_A_MODEL])
    limited = table.ended_with(Failure.TENANT_LIMIT) & table.in_phase(Phase.MEASURE) & np.isnan(table["ttft_ms"])
    has_assistants = "outcome" in table.columns
    table = table.select(table.in_phase(Phase.MEASURE) & ~spared & ~limited)
    known = table.ended_with(None) & (table["input_tokens"] > 0) & (table["output_tokens"] > 0)
    known &= table["degraded"] <= 0
    if not known.any():
        raise InputError(
            f"{folder} has no request that succeeded undegraded and with output, so its lengths are unknown"
        )
    kept = ~(table.ended_with(None) & (table["output_tokens"] == 0))
    donors = np.where(known, np.arange(len(table)), np.random.default_rng(0).choice(np.flatnonzero(known), len(table)))
    due_s = (table["start_s"] - np.nan_to_num(table["send_lag_ms"]) / 1000)[kept]
    order = np.argsort(due_s, kind="stable")
    inputs, outputs = (table[f"{side}_tokens"][donors[kept][order]].astype(np.int32) for side in ("input", "output"))
    notes = [
        f"{folder}: {text.format(counted(count, 'request'))}."
        for count, text in (
            (int((kept & ~known).sum()), "{} failed or came back degraded; each has the lengths of a random other"),
            (int((~kept).sum()), "{} for embeddings or without output are left out"),
            (int(limited.sum()), "{} that their tenant's own limit refused are left out"),
        )
        if count
    ]
    if has_assistants:
        notes.append(f"{folder}: an assistant counts by the answers that it asked of a model, without its other calls.")
    if (
        len(
            models := {own.model for own in manifest.gateway.routes.values() if own.generates}
            if manifest.gateway
            else ()
        )
        > 1
    ):
        notes.append(f"{folder}: it was served by {len(models)} models, and all of it counts as demand on one.")
    if manifest.gateway:
        notes.append(
            f"{folder}: give --slots as the gateway has them. `predict --trace` shows a burst of under a minute."
        )
    return Trace(str(folder), (due_s[order] - due_s.min()) / speed, inputs, outputs, speed=speed, notes=notes)
