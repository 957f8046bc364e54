"""What `calibrate` found, as a document and as a view."""

from rich.text import Text

from trilemma.assistant.training_results import CalibrationResult, IntervalEstimate
from trilemma.report.columns import Piece, aside, heading, labelled, paragraphs, table
from trilemma.text import printable
from trilemma.units import counted, format_share

_WAYS = {
    "calibrated": "Calibrated",
    "loose": "  loosened, under overload",
    "default": "Without a calibration",
    "cosine": "Plain cosine, no margin",
}


def calibration_view(found: CalibrationResult) -> list[Piece]:
    share = format_share(found.duplicates / found.pairs)
    facts = [
        ("Pairs", f"{found.pairs:,}, with {counted(found.duplicates, 'duplicate')} ({share})"),
        ("Guards", f"{found.duplicates_past_guards:,} of the duplicates are near enough and pass them"),
        ("Embedder", found.embedder),
    ]
    rows = [
        [
            _WAYS[way],
            f"{own.hits:,}",
            with_interval(own.precision, ".1%") if own.precision else "-",
            with_interval(own.recall, ".1%"),
        ]
        for way, own in found.held_out.items()
    ]
    figures = table(["On held-out pairs", "Hits", "Precision (95% interval)", "Recall (95% interval)"], rows)
    caveat = f"Precision depends on the share of duplicates, which is {share} here."
    if others := found.precision_by_duplicate_share:
        caveat += f" It would be about {', '.join(f'{own:.0%} at {at}' for at, own in others.items())}."
    use = f"Wrote {found.calibration_file}. Name it as `calibration` under [assistants.NAME.cache]."
    written = [Text(printable(use))] if found.calibration_file else []
    return paragraphs([[heading(printable(found.sentence))], labelled(facts), [*figures, aside(caveat)], written])


def with_interval(estimate: IntervalEstimate, form: str) -> str:
    return f"{estimate.value:{form}} ({estimate.low:{form}} to {estimate.high:{form}})"


# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.assistant.training_results import CalibrationResult as Calibrated  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.training_results import IntervalEstimate as Estimate  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.training_results import CacheHits as Hits  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Calibrated': ('trilemma.assistant.training_results', 'CalibrationResult'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Estimate': ('trilemma.assistant.training_results', 'IntervalEstimate'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Hits': ('trilemma.assistant.training_results', 'CacheHits'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
