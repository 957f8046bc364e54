"""What the user adds to a verdict: figures that were measured elsewhere, and a margin within which a pass is close."""

import re
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from trilemma.errors import InputError
from trilemma.judge.judgement import Judgement, Verdict, unjudged
from trilemma.judge.targets import Target
from trilemma.records.manifest import Notice
from trilemma.text import printable

_NO_SOURCE = "no source given"


class Declared(msgspec.Struct, frozen=True):
    figure: str
    value: float
    unit: str
    source: str
    text: str

    @classmethod
    def parse(cls, text: str) -> "Declared":
        match = re.fullmatch(r"\s*([^=<>]+?)\s*=\s*(.+?)(?:\s+from\s+(.{1,200}?))?\s*", printable(text[:500]))
        if not match:
            raise InputError(
                "expected a figure, its value and its source, such as 'autoscale.lag=25s from May's drill'"
            )
        target = Target.of_figure(match[1], match[2])
        return cls(target.figure, target.limit, target.unit.name, match[3] or _NO_SOURCE, match[0].strip())


def declare(judgements: Iterable[Judgement], declared: Sequence[Declared]) -> Iterator[Notice]:
    """A declared figure is judged as it stands, and only where nothing was measured."""
    by_figure = {own.figure: own for own in declared}
    for judgement in judgements if declared else ():
        target = Target.parse(judgement.full_name)
        if (own := by_figure.get(target.figure)) is None or judgement.declared:
            continue
        if judgement.measured is not None:
            yield Notice("declared_unused", f"{own.figure} was measured here, so its declared value is not judged.")
            continue
        judgement.measured = judgement.low = judgement.high = own.value
        judgement.verdict = Verdict.PASS if target.admits(own.value) else Verdict.FAIL
        judgement.declared, judgement.note = own.source, f"declared, not measured here ({own.source})"
        if judgement.verdict is Verdict.FAIL:
            judgement.cause, judgement.next_step = (
                "declared",
                "Look where it was measured: nothing here shows its cause.",
            )


def left_over(targets: Iterable[Target], declared: Sequence[Declared], note: str) -> list[Judgement]:
    """For targets that a command does not judge: undecided, unless their figures are declared."""
    judgements = [msgspec.structs.replace(unjudged(target, note), segment=target.segment) for target in targets]
    list(declare(judgements, declared))
    return judgements


def mark_close(judgements: Iterable[Judgement], margin: float | None) -> None:
    for own in judgements:
        near = margin and own.measured is not None and abs(own.measured - own.limit) < margin * own.limit
        own.close = bool(near) and own.verdict is Verdict.PASS
