"""What `router` found, as a document and as a view."""

from rich.text import Text

from trilemma.assistant.training_results import RouterResult
from trilemma.report.calibration import with_interval
from trilemma.report.columns import Piece, aside, heading, labelled, paragraphs, table
from trilemma.text import printable
from trilemma.units import format_share, format_usd

WAYS = {"router": "Router", "length": "Longest first", "random": "Random"}


def router_view(found: RouterResult) -> list[Piece]:
    use = f"Wrote {found.router_file}. Name it as `router` under [assistants.NAME.routing]."
    written = [Text(printable(use))] if found.router_file else []
    return paragraphs(
        [[heading(printable(found.sentence))], facts(found), apgr_table(found), curve_table(found), written]
    )


def facts(found: RouterResult) -> list[Piece]:
    unseen = f"in five folds that keep each {found.held_out_by or 'prompt'} whole"
    rows = [
        ("Rows", f"{found.rows:,}, held out {unseen}" if found.curve else f"{found.rows:,}"),
        ("Quality", ", ".join(f"{name} model {own:{_form(found)}}" for name, own in found.quality.items())),
    ]
    if own := found.chosen:
        cost = "" if own.cost_usd is None else f", {format_usd(1000 * own.cost_usd)} for 1,000 requests"
        sent = f"{format_share(own.sent_to_large)} of held-out rows went there"
        rows.append(("Threshold", f"{format_share(own.large_share)} to the large model; {sent}"))
        rows.append(("At that", f"quality {with_interval(own.quality, _form(found))}{cost}"))
    return labelled([*rows, ("Embedder", found.embedder)])


def apgr_table(found: RouterResult) -> list[Piece]:
    if not found.apgr:
        return []
    rows = [[WAYS[way], with_interval(found.apgr[way], ".3f")] for way in ("router", "length")]
    rows += [
        [WAYS["random"], "0.500"],
        ["Router minus longest first", with_interval(found.apgr["over_length"], "+.3f")],
    ]
    meaning = "APGR is the share of the quality gap that is recovered, averaged over all budgets."
    return [*table(["", "APGR (95% interval)"], rows), aside(meaning)]


def curve_table(found: RouterResult) -> list[Piece]:
    rows = [
        [
            format_share(point.large_share),
            format_usd(1000 * point.cost_usd["router"]) if point.cost_usd else "",
            *(f"{point.quality[way]:{_form(found)}}" for way in WAYS),
        ]
        for point in found.curve[::2]
    ]
    return table(["To the large model", "Router's cost of 1,000", *WAYS.values()], rows)


def _form(found: RouterResult) -> str:
    return ".1%" if found.scores_are_shares else ".3g"


# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.assistant.training_results import RouterThreshold as Chosen  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.training_results import RouterFinding as Finding  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.training_results import RouterCurvePoint as Point  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    from trilemma.assistant.training_results import RouterResult as Routed  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'Chosen': ('trilemma.assistant.training_results', 'RouterThreshold'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Finding': ('trilemma.assistant.training_results', 'RouterFinding'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Point': ('trilemma.assistant.training_results', 'RouterCurvePoint'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
        'Routed': ('trilemma.assistant.training_results', 'RouterResult'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
