"""From a file of labelled pairs to a calibration, and a verdict on the false-hit rate that was asked for."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from trilemma.jobs.labelled_rows import LabelledRows, Wanted
from trilemma.jobs.learning import Progress, check_replaceable, embed_all
from trilemma.judge.intervals import exact_share
from trilemma.pipeline.cache.calibration import read_calibration
from trilemma.pipeline.cache.fitting import CONFIDENCE, Fit, Flags, Pair, fit
from trilemma.pipeline.models import encoders
from trilemma.records.documents import write_document
from trilemma.records.manifest import Notice
from trilemma.report.calibration import Calibrated, Estimate, Hits
from trilemma.units import counted, format_share

Verdict = Literal["pass", "fail", "undecided"]
_STEMS = ("question", "sentence", "text", "query", "prompt", "q")
_NAMES = {
    "a": ["a", *(stem + end for stem in _STEMS for end in "1a"), "first", "left"],
    "b": ["b", *(stem + end for stem in _STEMS for end in "2b"), "second", "right"],
    "label": ["label", "is_duplicate", "duplicate", "is_paraphrase", "paraphrase", "same", "is_same", "match"],
}
_EXIT_CODES = {"pass": 0, "fail": 1, "undecided": 3}
_OTHER_SHARES = (0.5, 0.2, 0.05)


def calibrate(
    source: Path, out: Path, false_hits: float, model: str, columns: Mapping[str, str | None], progress: Progress
) -> Calibrated:
    check_replaceable(out, read_calibration, "calibration")
    pairs, notes = read_pairs(source, columns)
    embedder = encoders.embedder(model)
    found = fit(
        pairs, embed_all((text for pair in pairs for text in pair[:2]), embedder, progress), embedder, false_hits
    )
    result = judged(pairs, found, false_hits, embedder.name)
    result.warnings += [Notice("file_note", note) for note in notes]
    if result.verdict == "pass":
        write_document(out, found.calibration)
        result.calibration_file = str(out)
    elif out.exists():
        result.warnings.append(Notice("older_file", f"{out} is an earlier calibration, and is left as it is."))
    return result


def read_pairs(source: Path, columns: Mapping[str, str | None]) -> tuple[list[Pair], list[str]]:
    rows = LabelledRows(source, {role: Wanted(_NAMES[role], f"--{role}-column", columns.get(role)) for role in _NAMES})
    pairs: dict[tuple[frozenset[str], bool], Pair] = {}
    blank, repeated = list[int](), list[int]()
    for at, (a, b, label) in enumerate(zip(rows.texts("a"), rows.texts("b"), rows.truths("label"), strict=True)):
        if not (a and b) or label is None:
            blank.append(at)
        elif (key := (frozenset((a, b)), label)) in pairs:
            repeated.append(at)  # it would count as more evidence than it is
        else:
            pairs[key] = Pair(a, b, label)
    rows.note_left_out(blank, "without a question or a label")
    rows.note_left_out(repeated, "whose pair came before")
    for label, kind in ((True, "mean the same (label 1)"), (False, "differ in meaning (label 0)")):
        if not any(pair.is_duplicate == label for pair in pairs.values()):
            raise rows.file.error(None, f"no pair has two questions that {kind}; a calibration needs both kinds")
    return list(pairs.values()), rows.file.notes


def judged(pairs: Sequence[Pair], found: Fit, false_hits: float, embedder: str) -> Calibrated:
    labels = np.array([pair.is_duplicate for pair in pairs])
    held_out = {way: hits_of(found.accepted[way], labels) for way in ("calibrated", "loose", "default", "cosine")}
    reachable = found.outlook.shown and math.ceil(found.outlook.shown * 1000) / 1000
    verdict, sentence = _verdict(found, held_out["calibrated"], false_hits, reachable)
    if verdict != "pass":  # a few folds may have found a threshold by luck
        del held_out["calibrated"], held_out["loose"]
    return Calibrated(
        verdict=verdict,
        exit_code=_EXIT_CODES[verdict],
        sentence=sentence,
        calibration_file=None,
        embedder=embedder,
        false_hits=false_hits,
        reachable=reachable,
        pairs=len(pairs),
        duplicates=int(labels.sum()),
        duplicates_past_guards=int((labels & found.past_guards).sum()),
        held_out=held_out,
        precision_by_duplicate_share=_at_other_shares(held_out["calibrated"], labels) if verdict == "pass" else {},
        warnings=[],
    )


def hits_of(accepted: Flags, labels: Flags) -> Hits:
    hits, right = int(accepted.sum()), int((accepted & labels).sum())
    precision = Estimate.of(exact_share(right, hits)) if hits else None
    return Hits(hits, hits - right, precision, Estimate.of(exact_share(right, int(labels.sum()))))


def _verdict(found: Fit, held_out: Hits, rate: float, reachable: float | None) -> tuple[Verdict, str]:
    asked = f"false hits of at most {format_share(rate)}"
    if found.calibration and held_out.precision and held_out.precision.high >= 1 - rate:
        recall = format_share(held_out.recall.value)
        return "pass", f"Calibrated for {asked}, with {CONFIDENCE:.0%} confidence. It finds {recall} of duplicates."
    instead = "No file was written."
    if reachable and rate < reachable < 1:
        instead += f" The lowest rate that they show is --false-hits {format_share(reachable)}."
    if found.outlook.possible is not None and found.outlook.possible > rate:
        return "fail", f"No threshold reaches {asked} on these pairs. {instead}"
    needed = counted(math.ceil(math.log(1 - CONFIDENCE) / math.log(1 - rate)), "hit")
    more = f"that takes {needed} with no false one, or more with some, and {found.past_guards.sum():,} pass the guards"
    return "undecided", f"The pairs are too few to show {asked}: {more}. {instead}"


def _at_other_shares(own: Hits, labels: Flags) -> dict[str, float]:
    """Half a false hit is assumed, since none seen does not mean none."""
    wrong, right = max(own.false_hits, 0.5) / int((~labels).sum()), own.recall.value
    return {f"{share:.0%}": right * share / (right * share + wrong * (1 - share)) for share in _OTHER_SHARES}
