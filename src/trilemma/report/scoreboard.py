"""A summary for the terminal, verdict first. It is plain text where there is no terminal."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from rich.text import Text

from trilemma.judge.gaps import GapSummary, gap_in_words
from trilemma.judge.judgement import Judgement, Verdict
from trilemma.judge.needs import as_observed
from trilemma.judge.statistics import PERCENTILES, TRIMMED
from trilemma.judge.summary import Rate, Summary
from trilemma.judge.targets import Target
from trilemma.report import accounts, money
from trilemma.report.columns import Piece, columns, labelled, listed, paragraphs
from trilemma.report.traffic_tables import STYLES, traffic_tables
from trilemma.text import printable
from trilemma.units import counted, format_ms, format_number, format_share, format_usd

METRICS = {"ttft": "TTFT", "first_answer": "First answer", "tpot": "TPOT", "itl": "ITL", "e2e": "Total"}
_FIGURES = ("mean", *PERCENTILES, "max", *TRIMMED)
_GAPS_SHOWN = 5
_SOURCES = {"simulated": "SIMULATED: no real model was measured", "imported": "Imported from another tool"}


def scoreboard(summary: Summary) -> list[Piece]:
    blocks: list[list[Piece]] = [[headline(summary), *source_label(summary.source)]]
    if summary.targets and summary.exit_code != 4:
        blocks += [target_table(summary.targets), next_steps(summary.targets)]
    if summary.requests.ok:
        blocks += [*traffic_tables(summary), list(latency_table(summary)), accounts.time_split(summary)]
    return paragraphs(
        [*blocks, labelled(run_facts(summary)), *money.money_blocks(summary), accounts.disclosure(summary)]
    )


def source_label(source: str) -> list[Piece]:
    return [Text(_SOURCES[source], "bold magenta")] if source in _SOURCES else []


def headline(summary: Summary) -> Text:
    verdict, judged = summary.verdict, summary.targets
    if not summary.requests.ok:
        line = Text("NO REQUEST SUCCEEDED" if summary.exit_code == 4 else "NOTHING WAS MEASURED", "bold red")
    elif summary.generator.saturated:
        line = Text.assemble(("NO VERDICT", "bold yellow"), "  the load generator could not keep up")
    elif verdict is None:
        line = Text.assemble(("NO TARGET", "bold"), "  for a verdict, add one such as --target 'ttft.p95<1.5s'")
    else:
        word = {Verdict.PASS: "met", Verdict.FAIL: "missed", Verdict.UNDECIDED: "not settled"}[verdict]
        count = sum(judgement.verdict is verdict for judgement in judged)
        line = Text.assemble(
            (verdict.upper(), STYLES[verdict]), f"  {count} of {counted(len(judged), 'target')} {word}"
        )
    return line


def target_table(judgements: Sequence[Judgement], figure: str = "Measured", span: str = "95% interval") -> list[Piece]:
    rows: list[list[Text | str]] = [[Text(name, "bold") for name in ("Target", figure, span, "Verdict")]]
    for judgement in judgements:
        remark = printable(remark_on(judgement))
        verdict = Text.assemble((judgement.verdict, STYLES[judgement.verdict]), f": {remark}" * bool(remark))
        name = f"{judgement.segment}: " * bool(judgement.segment) + judgement.target
        rows.append([printable(name), *figures_of(judgement), verdict])
    return columns(rows)


def next_steps(judgements: Sequence[Judgement]) -> list[Piece]:
    """A segment that misses a target for the same cause as the blend adds nothing."""
    firsts = {(own.target, own.cause): own for own in reversed(judgements) if own.next_step}
    return listed("Next", [f"{own.full_name}: {own.next_step}" for own in judgements if own in firsts.values()])


def remark_on(judgement: Judgement) -> str:
    remarks = []
    if judgement.more_requests:
        more = f"needs about {counted(judgement.more_requests, 'more request')}"
        if judgement.segment:
            more += " of its own"
        if judgement.more_seconds:
            more += f" ({format_ms(judgement.more_seconds * 1000)} longer)"
        remarks.append(more)
    if judgement.note:
        remarks.append(judgement.note)
    if judgement.close:
        remarks.append("close to the limit")
    return "; ".join(remarks)


def figure_of(judgement: Judgement) -> str:
    return figures_of(judgement)[0]


def figures_of(judgement: Judgement) -> tuple[str, str]:
    measured, low, high = judgement.measured, judgement.low, judgement.high
    if measured is None:
        return "unknown", "-"
    target = Target.parse(judgement.target)
    show = target.show
    if low is None or high is None or judgement.declared:
        return show(measured, 3), "declared" if judgement.declared else "none"
    # More digits where rounding would make a figure look like the limit.
    near = [figure for figure in (measured, low, high) if figure != judgement.limit and math.isfinite(figure)]
    digits = next((n for n in range(3, 7) if all(show(f, n) != show(judgement.limit, n) for f in near)), 7)
    if math.isinf(low):
        return "infinite", "infinite"
    span = f"{show(low, digits)} or more" if math.isinf(high) else f"{show(low, digits)} to {show(high, digits)}"
    return "infinite" if math.isinf(measured) else show(measured, digits), "as observed" if low == high and as_observed(
        target
    ) else span


def latency_table(summary: Summary) -> Iterator[Piece]:
    header = ["Latency, ms", *(name.replace("p999", "p99.9") + " " for name in _FIGURES)]
    rows: list[list[Text | str]] = [[Text(name, "bold") for name in header]]
    thin = False
    for metric, label in METRICS.items():
        spread, cells = summary.latency_ms[metric], []
        if spread.count == 0 or (metric == "first_answer" and spread == summary.latency_ms["ttft"]):
            continue
        for name in _FIGURES:
            value = getattr(spread, name)
            too_few = (
                value is not None
                and value == spread.max
                and round((spread.count or math.inf) * (1 - PERCENTILES.get(name, -1)), 6) < 1
            )
            text = "-" if value is None else format_number(value) if value >= 1 else f"{value:.2f}"
            cells.append(text + ("*" if too_few else " "))
            thin |= too_few
        rows.append([label, *cells])
    yield from columns(rows, right_from=1, gap=1)
    note = f"Of {counted(summary.requests.ok, 'successful request')}; {_failed(summary)}."
    if 0 < (streamed := summary.latency_ms["ttft"].count or 0) < summary.requests.ok:
        note += f" TTFT is of the {streamed:,} that were streamed."
    yield Text(note + " * Too few values for this percentile: it is the largest." * thin, "dim")


def run_facts(summary: Summary) -> Iterator[tuple[str, str]]:
    return itertools.chain(
        load_facts(summary), money.cost_facts(summary), quality_facts(summary), origin_facts(summary)
    )


def load_facts(summary: Summary) -> Iterator[tuple[str, str]]:
    requests, throughput = summary.requests, summary.throughput
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in requests.failures.items())
    extras = {"cancelled": requests.cancelled, "in warm-up": requests.warmup, "after the window": requests.cooldown}
    extras["after idling"] = summary.cold_starts.sent if summary.cold_starts else 0
    extras["over their tenant's own limit"] = requests.tenant_limited or 0
    extras["rejected as invalid"] = requests.client_faults or 0
    apart = ", ".join(f"{count:,} {what}" for what, count in extras.items() if count)
    sent, failed = (
        f"{requests.sent or 0:,} sent, " * (requests.sent is not None),
        _failed(summary) + f" ({kinds})" * bool(kinds),
    )
    yield "Requests", f"{sent}{requests.ok:,} ok, {failed}" + f"; not counted: {apart}" * bool(apart)
    yield from _gap_facts(summary.gaps or [])
    if requests.ok:
        window = f", over {format_number(throughput.window_s)} s" if throughput.window_s else ""
        yield "Throughput", f"{_rate(throughput.requests, 'requests')}{window}"
        others = {"tasks": throughput.tasks, "inputs": throughput.inputs, "output tokens": throughput.output_tokens}
        yield from (("", _rate(rate, what)) for what, rate in others.items() if rate.per_s)
        timed = any(judgement.target.partition(".")[0] in METRICS for judgement in summary.targets)
        if throughput.input_tokens.per_s is not None:
            yield "", _rate(throughput.input_tokens, "input tokens")
        if timed and throughput.goodput.per_s is not None:
            yield "Goodput", f"{_rate(throughput.goodput, 'requests')} within every latency limit"
        yield "Tokens", _tokens(summary)


def _gap_facts(gaps: Sequence[GapSummary]) -> Iterator[tuple[str, str]]:
    for gap in gaps[-_GAPS_SHOWN:]:
        yield "Gap", gap_in_words(gap)
    if len(gaps) > _GAPS_SHOWN:
        yield "", f"and {counted(len(gaps) - _GAPS_SHOWN, 'earlier gap')}"


def quality_facts(summary: Summary) -> Iterator[tuple[str, str]]:
    if (quality := summary.quality) is None:
        return
    span = f"95% interval {format_share(quality.low)} to {format_share(quality.high)}"
    score = "unknown" if quality.score is None else f"{format_share(quality.score)} right ({span})"
    yield "Quality", f"{score}, over {counted(quality.cases_asked, 'case')} and {counted(quality.answers, 'answer')}"
    counts = {f"missed {name}": count for name, count in quality.missed_checks.items()}
    counts |= {"failed, counted as wrong": quality.failed, "not scored": quality.unscored}
    if any(counts.values()):
        yield "", "; ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    if judge := summary.settings.get("judge"):
        spent = f", which cost {format_usd(judge['usd'])}" if isinstance(judge.get("usd"), float) else ""
        calls = counted(int(judge.get("requests") or 0), "call")
        yield "", f"graded by the model {judge.get('model')} in {calls}{spent}; a judge can be wrong"


def origin_facts(summary: Summary) -> Iterator[tuple[str, str]]:
    yield from _conditions(summary.settings)
    yield from accounts.server_facts(summary.server) if summary.server else ()
    yield from accounts.resource_facts(summary.resources) if summary.resources else ()
    if summary.requests.ok and summary.generator.workers:
        yield "Generator", _generator(summary)
    yield from (("Declared", own.text) for own in summary.declared)
    if summary.run:
        yield "Run", summary.run + f" ({summary.label})" * bool(summary.label)


def _failed(summary: Summary) -> str:
    return f"{'an unknown number' if summary.requests.failed is None else f'{summary.requests.failed:,}'} failed"


def _rate(rate: Rate, what: str) -> str:
    if rate.per_s is None or rate.per_min is None:
        return f"unknown {what}/s"
    return f"{format_number(rate.per_s)} {what}/s ({format_number(rate.per_min)}/min)"


def _tokens(summary: Summary) -> str:
    tokens, parts = summary.tokens, []
    for kind, word in (("input", "in"), ("output", "out")):
        got, asked = tokens.per_request[kind], tokens.per_request[f"asked_{kind}"]
        parts.append(
            f"{'unknown' if got is None else f'{got:,.0f}'} {word}" + (f" (asked {asked:,.0f})" if asked else "")
        )
    text = f"{' and '.join(parts)} a request"
    if tokens.cached is not None and tokens.input:
        text += f"; {format_share(tokens.cached / tokens.input, 2)} of input cached"
    if tokens.reasoning and tokens.output:
        text += f"; {format_share(tokens.reasoning / tokens.output, 2)} of output reasoning"
    return text + f"; estimated for {counted(tokens.estimated_requests, 'request')}" * bool(tokens.estimated_requests)


def _conditions(settings: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if "tool" in settings:
        yield "Measured by", str(settings["tool"]) + f", at {settings.get('url')}" * ("url" in settings)
    elif "url" in settings:
        streamed = "streamed" if settings.get("stream") else "not streamed"
        yield "Server", f"{settings['url']}, {streamed}"
    elif "function" in settings:
        yield "Function", str(settings["function"])


def _generator(summary: Summary) -> str:
    generator = summary.generator
    parts, nodes = [counted(generator.workers, "worker")], generator.nodes
    if nodes:
        lost = sum(own.lost for own in nodes)
        parts[0] += f" on {counted(len(nodes), 'node')}" + f" ({lost} lost)" * bool(lost)
        parts.append(f"clocks known within {format_ms(max(own.clock_error_ms for own in nodes), 2)}")
    if generator.peak_cpu is not None:
        parts.append(f"peak CPU {generator.peak_cpu:.0%}")
    if generator.send_lag_ms.p99 is not None:
        parts.append(f"send lag p99 {format_ms(generator.send_lag_ms.p99, 2)}")
    if generator.timestamps:
        parts.append("kernel receive times" if generator.timestamps == "kernel" else "times read from the clock")
    return ", ".join(parts)
