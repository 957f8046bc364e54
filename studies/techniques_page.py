"""Formats the results of the study of techniques as Markdown."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from studies.tools import describe_machine, format_table


class Figure(NamedTuple):
    """How a figure is named and written."""

    name: str
    template: str
    scale: float = 1
    more_is_better: bool = False

    def format(self, value: float) -> str:
        """Returns a value with its unit."""
        return self.template.format(value * self.scale)


FIGURES = {
    "ttft.p50": Figure("TTFT p50", "{:,.0f} ms"),
    "tpot.p50": Figure("TPOT p50", "{:,.1f} ms"),
    "e2e.p50": Figure("End-to-end p50", "{:,.0f} ms"),
    "throughput.tokens": Figure("Output tokens per second", "{:,.1f}", more_is_better=True),
    "cost.mean": Figure("Cost of 1,000 requests", "${:.4f}", scale=1000),
    "quality": Figure("Correct answers", "{:.0%}", more_is_better=True),
}


class QuantizedSizes(NamedTuple):
    """The server's resident memory with each model, and how many times smaller the quantized file is."""

    f16_mb: float
    q8_mb: float
    file_ratio: float


@dataclass
class TrialResult:
    """What was measured and predicted for one technique."""

    title: str
    figure: str  # the one that the technique is said to improve
    claim: tuple[float, float] | None  # how many times better it is said to get; None is as much as replies shrink
    changes: dict  # as `compare` reports them
    predicted_off: dict[str, float]
    predicted_on: dict[str, float]
    cached_share: str
    length_ratio: float  # the output tokens with the technique off, over those with it on
    twin_setting: str | None = None  # a --technique worth showing
    sizes: QuantizedSizes | None = None


def format_results(results: list[TrialResult]) -> Iterator[str]:
    """Yields the paragraphs and tables of the page's results."""
    yield (
        f"The study ran on {describe_machine()}. A gain says how many times better the figure became, and its "
        "confidence interval follows in parentheses."
    )
    rows = []
    for result in results:
        rows.append(_gain_row(result))
        if result.sizes:
            rows.append(_memory_row(result.title, result.sizes))
    titles = ("Technique", "Figure", "Usual claim", "Measured gain", "Against the claim", "Predicted gain")
    yield format_table(titles, rows)

    for result in results:
        yield f"### {result.title}"
        titles = ("Figure", "Off", "On", "On / off", "Verdict", "Predicted off", "Predicted on")
        yield format_table(titles, [_figure_row(result, key) for key in FIGURES])
        yield _format_notes(result)


def _gain_row(result: TrialResult) -> list[str]:
    figure = FIGURES[result.figure]

    def gain(ratio: float) -> float:
        return ratio if figure.more_is_better else 1 / ratio

    if result.claim:
        claim = result.claim
        claim_text = f"{claim[0]:g} to {claim[1]:g}x"
    else:
        claim = (result.length_ratio, result.length_ratio)
        claim_text = f"{result.length_ratio:.2f}x, as the replies shrink"
    change = result.changes[result.figure]
    low, high = sorted([gain(change["low"]), gain(change["high"])])
    measured = f"{gain(change['ratio']):.2f}x ({low:.2f} to {high:.2f})"
    predicted = gain(result.predicted_on[result.figure] / result.predicted_off[result.figure])
    return [result.title, figure.name, claim_text, measured, _compare_to_claim(low, high, claim), f"{predicted:.2f}x"]


def _memory_row(title: str, sizes: QuantizedSizes) -> list[str]:
    gain = sizes.f16_mb / sizes.q8_mb
    measured = f"{gain:.2f}x, from {sizes.f16_mb:,.0f} to {sizes.q8_mb:,.0f} MB; {sizes.file_ratio:.2f}x for the file"
    return [title, "Resident memory", "2 to 4x", measured, _compare_to_claim(gain, gain, (2, 4)), ""]


def _compare_to_claim(low: float, high: float, claim: tuple[float, float]) -> str:
    claimed_low, claimed_high = claim
    if high < claimed_low:
        return "below"
    if low > claimed_high:
        return "above"
    if claimed_low <= low and high <= claimed_high:
        return "within"
    return "overlaps"


def _figure_row(result: TrialResult, key: str) -> list[str]:
    figure = FIGURES[key]
    change = result.changes[key]
    ratio = f"{change['ratio']:.2f}"
    if change["high"]:
        ratio += f" ({change['low']:.2f} to {change['high']:.2f})"
    row = [figure.name, figure.format(change["first"]), figure.format(change["second"]), ratio, change["verdict"]]
    for predicted in (result.predicted_off, result.predicted_on):
        row.append(figure.format(predicted[key]) if key in predicted else "")
    return row


def _format_notes(result: TrialResult) -> str:
    notes = [f"With the technique on, {result.cached_share} of the input tokens are cached."]
    if result.claim is None:
        notes.append(f"The replies are {1 / result.length_ratio:.0%} as long.")
    if result.twin_setting:
        notes.append(f"The prediction uses `{result.twin_setting}`.")
    return " ".join(notes)
