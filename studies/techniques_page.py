"""The results of the study of techniques, as tables."""

from collections.abc import Iterator

from studies.tools import machine, table

FIGURES = {  # its name, its form, and the scale of that
    "ttft.p50": ("TTFT p50", "{:,.0f} ms", 1),
    "tpot.p50": ("TPOT p50", "{:,.1f} ms", 1),
    "e2e.p50": ("Total p50", "{:,.0f} ms", 1),
    "throughput.tokens": ("Output tokens a second", "{:,.1f}", 1),
    "cost.mean": ("Cost of 1,000 requests", "${:.4f}", 1000),
    "quality": ("Right answers", "{:.0%}", 1),
}
_MORE_IS_BETTER = "throughput.tokens"


def page(results: list[dict]) -> Iterator[str]:
    yield f"Measured on {machine()}. A gain is how many times better the figure got, with its interval."
    head = "Technique", "Figure", "Usual claim", "Measured gain", "Against the claim", "The twin's gain"
    yield table(head, (row for own in results for row in _gains(own)))
    for own in results:
        yield f"### {own['trial'].title}"
        head = "", "Off", "On", "On over off", "Verdict", "Twin, off", "Twin, on"
        yield table(head, (_row(own, figure) for figure in FIGURES))
        told = f" The twin is told `{own['said']}`." if "said" in own else ""
        shorter = f" Replies are {1 / own['shrinks']:.0%} as long." * (own["trial"].claim is None)
        yield f"With it on, {own['hit']} of the input is cached.{shorter}{told}"


def _gains(own: dict) -> Iterator[tuple[str, ...]]:
    trial, (off, on) = own["trial"], own["predicted"]
    change, power = own["changes"][trial.figure], 1 if trial.figure == _MORE_IS_BETTER else -1
    low, high = sorted(change[end] ** power for end in ("low", "high"))
    least, most = trial.claim or (own["shrinks"],) * 2
    claim = f"{least:g} to {most:g}x" if trial.claim else f"{least:.2f}x, as the replies shrink"
    gain, guess = change["ratio"] ** power, (on[trial.figure] / off[trial.figure]) ** power
    measured = f"{gain:.2f}x ({low:.2f} to {high:.2f})"
    yield trial.title, FIGURES[trial.figure][0], claim, measured, _place(low, high, least, most), f"{guess:.2f}x"
    if memory := own.get("memory"):
        gain = memory["f16"] / memory["q8"]
        measured = f"{gain:.2f}x, from {memory['f16']:,.0f} to {memory['q8']:,.0f} MB; the file {own['smaller']:.2f}x"
        yield trial.title, "Resident memory", "2 to 4x", measured, _place(gain, gain, 2, 4), ""


def _place(low: float, high: float, least: float, most: float) -> str:
    if high < least or low > most:
        return "below" if high < least else "above"
    return "within" if least <= low and high <= most else "overlaps"


def _row(own: dict, figure: str) -> list[str]:
    (name, form, scale), change = FIGURES[figure], own["changes"][figure]
    measured = (form.format(change[side] * scale) for side in ("first", "second"))
    guesses = (form.format(side[figure] * scale) if figure in side else "" for side in own["predicted"])
    interval = f" ({change['low']:.2f} to {change['high']:.2f})" if change["high"] else ""
    return [name, *measured, f"{change['ratio']:.2f}{interval}", change["verdict"], *guesses]
