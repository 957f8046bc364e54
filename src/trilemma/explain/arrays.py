"""Operations on trees and on runs of rows, for whole columns at once."""

import numpy as np

from trilemma.explain.columns import Ints, Mask


def nearest(parent: Ints, wanted: Mask) -> Ints:
    """Each row itself if it is wanted, else its nearest ancestor that is, else its top. In a cycle, any row of that."""
    found = np.where(wanted | (parent < 0), np.arange(len(parent)), parent)
    for _ in range(len(parent).bit_length() + 1):
        found, before = found[found], found
        if np.array_equal(found, before):
            break
    return found


def depths(parent: Ints) -> Ints:
    depth, above = (parent >= 0).astype(np.int64), parent.copy()
    while len(rows := np.flatnonzero(above >= 0)):
        depth[rows], above[rows] = depth[rows] + depth[above[rows]], above[above[rows]]
    return depth


def levels(depth: Ints) -> list[Ints]:
    """The rows at each depth, from the top."""
    return np.split(np.argsort(depth, kind="stable"), np.cumsum(np.bincount(depth))[:-1])


def opens(*keys: Ints) -> Mask:
    """The first row of each run of equal keys."""
    first = np.ones(len(keys[0]), bool)
    first[1:] = np.any([key[1:] != key[:-1] for key in keys], axis=0)
    return first


def place_in_run(first: Mask) -> Ints:
    rows = np.arange(len(first))
    return rows - np.maximum.accumulate(np.where(first, rows, 0))


def laid_apart(first: Mask, end: Ints) -> Ints:
    """What to add to each row's times so that each run begins after the one before has ended."""
    if not len(end):
        return end
    lengths = np.maximum.reduceat(end, np.flatnonzero(first)) + 1
    return np.asarray((np.cumsum(lengths) - lengths)[np.cumsum(first) - 1])


def reach_before(first: Mask, end: Ints) -> Ints:
    """The latest end among the earlier rows of its run, or below 0 for the first."""
    shift = laid_apart(first, end)
    return np.asarray(np.append(-1, np.maximum.accumulate(end + shift))[:-1] - shift)


def covered(first: Mask, start: Ints, end: Ints) -> Ints:
    """For each run, which is in the order of its starts, the time in which any of its rows was open."""
    fresh = np.maximum(0, end - np.maximum(start, reach_before(first, end)))
    return np.add.reduceat(fresh, np.flatnonzero(first)) if len(fresh) else fresh


def extremes(group: Ints, count: int, start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """Each group's first start and last end."""
    first, last = np.full(count, np.iinfo(np.int64).max), np.full(count, -1)
    np.minimum.at(first, group, start)
    np.maximum.at(last, group, end)
    return first, last
