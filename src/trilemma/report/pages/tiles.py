"""Targets as the scoreboard's tiles, and the verdict as a sentence."""

import math
from collections.abc import Iterable, Iterator, Sequence

from trilemma.judge.declared import Declared
from trilemma.judge.judgement import Judgement, Verdict
from trilemma.judge.summary import Summary
from trilemma.judge.targets import LATENCIES, TENANT, Target
from trilemma.report.names import in_words, scope_of, shown, title_of
from trilemma.report.pages.page import Gauge, Light, Tile
from trilemma.report.scoreboard import figures_of, remark_on
from trilemma.units import counted

LIGHTS = {Verdict.PASS: Light.GREEN, Verdict.UNDECIDED: Light.AMBER, Verdict.FAIL: Light.RED, None: Light.NONE}
WORDS = {Verdict.PASS: "Met", Verdict.UNDECIDED: "Undecided", Verdict.FAIL: "Missed", None: "No target"}
BANNERS = {
    "simulated": "Simulated: no real model was measured.",
    "imported": "Imported: measured by another tool, and mapped to Trilemma's definitions.",
    "computed": "Computed from the stated load: nothing was measured.",
}
_SIGNS = {"<": "under", "<=": "at most", ">": "over", ">=": "at least"}
_NAMED = 2


def row_of(figure: Target) -> str:
    """Quality stands with cost, as what the money buys."""
    return (
        "Latency"
        if figure.metric in LATENCIES
        else "Cost"
        if figure.metric in ("cost", "cache", "quality")
        else "Scale"
    )


def limit_of(target: Target) -> str:
    """Without the zeros that a measured figure carries."""
    number, _, rest = target.show(target.limit, 7).replace("%", " %").replace("/", " /").partition(" ")
    number = number.rstrip("0").rstrip(".") if "." in number else number
    number += "0" * (number.startswith("$") and len(number.partition(".")[2]) == 1)
    return f"{_SIGNS[target.sign]} {number}{' ' * rest[:1].isalpha()}{rest}"


def plain_tile(figure: str, value: str, word: str = "No target", **more: str) -> Tile:
    own = Target.of_figure(figure)
    tile = Tile(
        row=row_of(own), name=figure, title=title_of(own), scope=scope_of(own), word=word, value=value, judged=False
    )
    vars(tile).update(more)
    return tile


def tile_of(judgement: Judgement, span_name: str = "95% interval") -> Tile:
    target, (value, span) = Target.parse(judgement.full_name), figures_of(judgement)
    close, exact = judgement.close and judgement.verdict is Verdict.PASS, judgement.low == judgement.high
    return Tile(
        row=row_of(target),
        name=judgement.full_name,
        title=title_of(target),
        scope=scope_of(target),
        light=Light.AMBER if close else LIGHTS[judgement.verdict],
        word="Met, but close" if close else WORDS[judgement.verdict],
        value=value,
        against=f"Target: {limit_of(target)}",
        span="" if exact or judgement.low is None else f"{span_name}: {span}",
        note="" if judgement.declared else remark_on(judgement).removesuffix("close to the limit"),
        declared=judgement.declared or "",
        cause=(judgement.cause or "").replace("_", " ").replace("unexplained", "cause not shown"),
        next_step=judgement.next_step or "",
        gauge=_gauge(judgement, target),
        undecided=judgement.verdict is Verdict.UNDECIDED,
    )


def leading(judgements: Sequence[Judgement]) -> list[Judgement]:
    """One for each target that the user gave. Where it holds in every segment too, the one that fared worst."""
    shared = {own.target for own in judgements if own.segment is None}
    groups: dict[str, list[Judgement]] = {}
    for own in judgements:
        inherited = own.target in shared and not (own.segment or "").startswith(TENANT)
        groups.setdefault(own.target if inherited else own.full_name, []).append(own)
    return [min(group, key=lambda own: (list(Verdict).index(own.verdict), not own.close)) for group in groups.values()]


def target_tiles(judgements: Sequence[Judgement], span_name: str = "95% interval") -> list[Tile]:
    pairs, leaders = [(own, tile_of(own, span_name)) for own in judgements], leading(judgements)
    for own, tile in pairs:
        tile.minor = not any(own is leader for leader in leaders)
    for own, tile in (pair for pair in pairs if not pair[1].minor and not (pair[0].segment or "").startswith(TENANT)):
        tile.others = [other for judgement, other in pairs if other.minor and judgement.target == own.target]
    return [tile for _, tile in pairs]


def declared_tiles(declared: Iterable[Declared], tiles: Sequence[Tile]) -> Iterator[Tile]:
    """For declared figures that no target is about."""
    judged = {Target.parse(tile.name).figure for tile in tiles if tile.judged}
    for own in (own for own in declared if own.figure not in judged):
        yield plain_tile(own.figure, shown(own.figure, own.value), declared=own.source)


def summary_tiles(summary: Summary, span_name: str = "95% interval") -> list[Tile]:
    """A row with no target still shows its leading figures."""
    tiles = target_tiles(summary.targets, span_name)
    latency, requests, taken = summary.latency_ms, summary.requests, {tile.row for tile in tiles}
    usual = {
        f"{metric}.{name}": getattr(latency[metric], name) for metric in ("ttft", "e2e") for name in ("p50", "p95")
    }
    usual |= {"cost.mean": summary.cost_usd.per_request, "cost.month": summary.cost_usd.month}
    usual |= {"throughput.requests": summary.throughput.requests.per_s}
    usual |= {"throughput.tokens": summary.throughput.output_tokens.per_s or None}
    usual["errors"] = requests.failed / requests.sent if requests.sent and requests.failed is not None else None
    others = [plain_tile(name, shown(name, value)) for name, value in usual.items() if value is not None]
    if summary.quality and summary.quality.score is not None and not any(t.name.startswith("quality") for t in tiles):
        tiles.append(plain_tile("quality", shown("quality", summary.quality.score)))
    return [*tiles, *(own for own in others if own.row not in taken), *declared_tiles(summary.declared, tiles)]


def overall_light(verdict: Verdict | None, tiles: Sequence[Tile]) -> tuple[Light, str]:
    if verdict is Verdict.PASS and any(tile.light is Light.AMBER and not tile.undecided for tile in tiles):
        return Light.AMBER, "Met, but close"
    return LIGHTS[verdict], WORDS[verdict]


def verdict_sentence(
    subject: str, judgements: Sequence[Judgement], verdict: Verdict | None, *, would: bool = False
) -> str:
    """`subject` opens it, as in "At 20 requests a second, my-model"."""
    if verdict is None:
        return f"{subject} was {'simulated' if would else 'measured'} without a target, so there is no verdict."
    judgements = leading(judgements)
    found, total = [own for own in judgements if own.verdict is verdict], len(judgements)
    which = "its target" if total == 1 else f"{len(found)} of its {total} targets"
    declared = sum(bool(own.declared) for own in found)
    if verdict is Verdict.PASS:
        close = [_named(own) for own in found if own.close]
        every = {1: "its target", 2: "both of its targets"}.get(total, f"all {total} of its targets")
        text = f"{subject} {'would meet' if would else 'meets'} {every}"
        text += f", {'on a declared figure' if total == 1 else f'{declared} of them as declared'}" * bool(declared)
        return text + f", but only just in {' and '.join(close[:_NAMED])}" * bool(close) + "."
    more = f", and {counted(len(found) - _NAMED, 'other')}" * (len(found) > _NAMED)
    if verdict is Verdict.UNDECIDED:
        names = " and ".join(map(_named, found[:_NAMED]))
        return f"{subject} has missed no target for certain, but the data cannot settle {names}{more}."
    misses = " and ".join(map(_missed, found[:_NAMED]))
    return f"{subject} {'would miss' if would else 'misses'} {which}: {misses}{more}."


def _missed(judgement: Judgement) -> str:
    value = figures_of(judgement)[0].replace("infinite", "never reached, through failures")
    limit = limit_of(Target.parse(judgement.target))
    return f"{_named(judgement)} is {value}{' as declared' * bool(judgement.declared)} (target: {limit})"


def _named(judgement: Judgement) -> str:
    return in_words(Target.parse(judgement.full_name))


def _gauge(judgement: Judgement, target: Target) -> Gauge | None:
    value, limit = judgement.measured, judgement.limit
    if value is None or not limit:
        return None
    low, high = (value if own is None else own for own in (judgement.low, judgement.high))
    most = max(1.25 * limit, 1.08 * value if math.isfinite(value) else 2 * limit, min(1.04 * high, 2 * limit))
    most = min(most, 1.0) if judgement.unit == "share" else most
    places = [round(100 * min(own, most) / most, 2) for own in (value, low, high, limit)]
    good = (0.0, places[3]) if "<" in target.sign else (places[3], 100.0)
    return Gauge._make([*places, *good])
