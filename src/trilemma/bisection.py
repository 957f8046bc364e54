"""Bisection: finds where a monotone condition stops holding, over whole numbers or real ones.

Both searches take one point at which the condition holds and one at which it does not, in either order. Neither point
is evaluated, so either may lie just outside the valid range. The condition only has to answer yes or no, as a
simulation does. To find the root of a continuous function, use `scipy.optimize.brentq`.
"""

import math
from collections.abc import Callable


def bisect_integers(holds: Callable[[int], bool], *, good: int, bad: int) -> int:
    """Returns the integer nearest to `bad` at which `holds` is true, or `good` if there is none between them."""
    while abs(bad - good) > 1:
        middle = (good + bad) // 2
        if holds(middle):
            good = middle
        else:
            bad = middle
    return good


def bisect_reals(
    holds: Callable[[float], bool], *, good: float, bad: float, steps: int, geometric: bool = False
) -> float:
    """Halves the range `steps` times, and returns the point nearest to `bad` at which `holds` was true, or `good`.

    A `geometric` search halves the logarithm of the range, so both ends must be positive.
    """
    for _ in range(steps):
        middle = math.sqrt(good * bad) if geometric else (good + bad) / 2
        if holds(middle):
            good = middle
        else:
            bad = middle
    return good


def geometric_steps(low: float, high: float, ratio: float) -> int:
    """Returns the steps that a geometric search needs to bring its two ends within a factor of `ratio`."""
    if high <= low * ratio:
        return 0
    return math.ceil(math.log2(math.log(high / low) / math.log(ratio)))
