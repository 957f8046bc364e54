"""Stages that only wait for another's work, as the reader of a queue does.

Taken as a branch of their own, they would hide that work from the critical path, and cap what a faster one can gain.
"""

import numpy as np

from trilemma.explain.arrays import extremes
from trilemma.explain.attributes import Role
from trilemma.explain.columns import Columns, Ints, Mask
from trilemma.explain.stages import Stage

_AT_ONCE_US, _AT_ONCE, _LONG = 3000, 0.005, 20
_NEARLY_ALWAYS = 0.9


def listeners(spans: Columns, of: Ints, stages: list[Stage]) -> Mask:
    """The spans of bare stages that are open beside a model's work for long, and nearly always close when that ends."""
    bare = np.array([not (own.children or own.has_model) for own in stages])
    bare &= np.bincount(of, spans.role != Role.UNKNOWN, len(stages)) == 0
    working = np.flatnonzero(np.array([own.has_model for own in stages])[of] & (spans.parent >= 0))
    begun, ended = extremes(spans.parent[working], len(spans), spans.start[working], spans.end[working])
    rows = np.flatnonzero(bare[of] & (spans.parent >= 0))
    found, run = np.unique(spans.parent[rows] * len(stages) + of[rows], return_inverse=True)
    (parent, stage), (first, last) = (
        np.divmod(found, len(stages)),
        extremes(run, len(found), spans.start[rows], spans.end[rows]),
    )
    together = ended[parent] - np.maximum(first, np.minimum(begun[parent], ended[parent]))
    at_once = np.maximum(_AT_ONCE_US, _AT_ONCE * together)
    follows = (together > _LONG * at_once) & (abs(last - ended[parent]) <= at_once)
    open_for = np.bincount(run, spans.end[rows] - spans.start[rows], len(found))
    found_in = np.bincount(stage, follows & (2 * open_for > together), len(stages))
    return np.asarray((found_in > _NEARLY_ALWAYS * np.bincount(stage, minlength=len(stages)))[of])
