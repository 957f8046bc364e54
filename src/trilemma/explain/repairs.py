"""What was wrong with the spans and what was done about it, in words."""

from collections import Counter
from collections.abc import Iterator

from trilemma.explain.forest import DEEPEST, MOST_CHILDREN
from trilemma.records.manifest import Notice
from trilemma.units import counted

_SAID = {
    "cut_off_lines": ("file", "ended in a cut-off line or message, which is left out."),
    "duplicates": ("span", "came more than once; each counts once."),
    "missing_parents": ("span", "had no parent in the files, and went under the span that was open at the time."),
    "missing_roots": ("trace", "had no single root span; the time runs from the first span to the last."),
    "cycles": ("circle", "of parents had to be cut."),
    "unfinished": ("span", "had no end or impossible times; that time counts as the parent's own."),
    "unfinished_traces": ("trace", "had an unfinished root span, and so no length. Such a trace may be a slow one."),
    "skewed": ("span", "lay outside the parent by a skewed clock, and had to be moved."),
    "outlive_parents": ("span", "outlived the parent, and went to an ancestor that waited, or had to be cut short."),
    "outlive_roots": ("span", "outlived the whole request, and add only cost. --until last-span counts the time too."),
    "too_deep": ("span", f"lay over {DEEPEST} levels deep; that time counts as an ancestor's own."),
    "too_wide": ("span", f"lay in a span of over {MOST_CHILDREN:,} children; that time counts as its own."),
    "merged_names": ("span", "had names too rare to be stages, and went into (other)."),
    "no_first_token": ("trace", "did not say when the first token came, and had to be left out."),
    "not_of_the_run": ("span", "belonged to no measured request of the run, and had to be left out."),
}


def notices_of(faults: Counter[str]) -> Iterator[Notice]:
    return (
        Notice(code, f"{counted(faults[code], noun)} {said}") for code, (noun, said) in _SAID.items() if faults[code]
    )
