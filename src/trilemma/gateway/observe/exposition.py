"""Writes Prometheus's text format a series at a time.

The client library writes a page only whole, which takes seconds with thousands of tenants.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", '"': '\\"'})
Series = tuple[str, float | None]


def labels(**values: str) -> str:
    """Writes labels in the order of their names, without the braces."""
    return ",".join(f'{name}="{text.translate(_ESCAPES)}"' for name, text in sorted(values.items()))


def counter(name: str, about: str, series: Iterable[Series]) -> Iterator[str]:
    return _family(f"trilemma_{name}_total", "counter", about, series)


def gauge(name: str, about: str, series: Iterable[Series]) -> Iterator[str]:
    return _family(f"trilemma_{name}", "gauge", about, series)


def histogram(
    name: str, about: str, bounds: Sequence[float], series: Iterable[tuple[str, Sequence[int], float]]
) -> Iterator[str]:
    """Each series is its labels, a count for each bound and one for the rest, and its sum. An empty one is left out."""
    name = f"trilemma_{name}"
    yield _heading(name, "histogram", about)
    openings = [f'{name}_bucket{{le="{bound}",' for bound in (*map(float, bounds), "+Inf")]
    for written, counts, total in series:
        if not any(counts):
            yield ""
            continue
        buckets = zip(openings, accumulate(counts), strict=True)
        lines = [f"{opening}{written}}} {count}.0\n" for opening, count in buckets]
        lines.append(f"{name}_count{{{written}}} {sum(counts)}.0\n{name}_sum{{{written}}} {total}\n")
        yield "".join(lines)


def _family(name: str, kind: str, about: str, series: Iterable[Series]) -> Iterator[str]:
    """What is unknown has no series. It still yields, so that the caller can pause."""
    yield _heading(name, kind, about)
    for written, value in series:
        if value is None:
            yield ""
        elif written:
            yield f"{name}{{{written}}} {float(value)}\n"
        else:
            yield f"{name} {float(value)}\n"


def _heading(name: str, kind: str, about: str) -> str:
    return f"# HELP {name} {about}\n# TYPE {name} {kind}\n"
