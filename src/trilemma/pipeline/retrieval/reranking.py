"""A cross-encoder's opinion of the best passages, for as long as there is time."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from trilemma.pipeline.retrieval.passages import Passage, caption

if TYPE_CHECKING:
    from trilemma.pipeline.models.encoders import Classifier

DEPTH = 10
_LONGEST = 256  # tokens of the question and the passage together
_WEIGHT = 0.05  # of a logit, added to the fused score. The logits alone order no better than the fusion does


def rerank(
    model: "Classifier", question: str, passages: Sequence[Passage], is_late: Callable[[], bool]
) -> tuple[list[Passage], int]:
    """All passages, and how many were scored. Those are the first; the others follow them, in the order they had."""
    logits: list[float] = []
    for passage in passages:
        if is_late():
            break
        text = f"{caption(passage.title, passage.heading)}\n{passage.text}"
        row = model.logits(question, text, _LONGEST)
        logits.append(float(row[-1] - row[0] if len(row) > 1 else row[0]))
    least = min(logits, default=0.0)  # so that no score falls below one that was not looked at
    scored = [
        own._replace(score=own.score + _WEIGHT * (logit - least)) for own, logit in zip(passages, logits, strict=False)
    ]
    return [*sorted(scored, key=lambda own: -own.score), *passages[len(scored) :]], len(scored)
