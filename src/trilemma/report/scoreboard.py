"""A summary for the terminal, verdict first. It is plain text where there is no terminal."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from rich.text import Text

from trilemma.judge.needs import as_observed
from trilemma.judge.statistics import PERCENTILES, TRIMMED
from trilemma.judge.summary import Rate, Summary
from trilemma.judge.targets import Target
from trilemma.judge.verdicts import Judgement, Verdict
from trilemma.report import accounts
from trilemma.report.columns import columns, labelled, paragraphs
from trilemma.report.traffic_tables import STYLES, traffic_tables
from trilemma.text import printable
from trilemma.units import counted, format_ms, format_number, format_share, format_usd

METRICS = {"ttft": "TTFT", "first_answer": "First answer", "tpot": "TPOT", "itl": "ITL", "e2e": "Total"}
_FIGURES = ("mean", *PERCENTILES, "max", *TRIMMED)
_SOURCES = {"simulated": "SIMULATED: no real model was measured", "imported": "Imported from another tool"}


def scoreboard(summary: Summary) -> list[Text]:
    blocks = [[headline(summary), *source_label(summary.source)]]
    if summary.targets and summary.exit_code != 4:
        blocks.append(target_table(summary.targets))
    if summary.requests.ok:
        blocks += [*traffic_tables(summary), list(latency_table(summary)), accounts.time_split(summary)]
    return paragraphs([*blocks, labelled(run_facts(summary)), accounts.disclosure(summary)])


def source_label(source: str) -> list[Text]:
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


def target_table(judgements: Sequence[Judgement], figure: str = "Measured", span: str = "95% interval") -> list[Text]:
    rows: list[list[Text | str]] = [[Text(name, "bold") for name in ("Target", figure, span, "Verdict")]]
    for judgement in judgements:
        remark = judgement.note or ""
        if judgement.more_requests:
            remark = f"needs about {counted(judgement.more_requests, 'more request')}{'; ' * bool(remark)}{remark}"
        verdict = Text.assemble((judgement.verdict, STYLES[judgement.verdict]), f": {remark}" * bool(remark))
        name = f"{judgement.segment}: " * bool(judgement.segment) + judgement.target
        rows.append([printable(name), *_figures(judgement), verdict])
    return columns(rows)


def figure_of(judgement: Judgement) -> str:
    return _figures(judgement)[0]


def _figures(judgement: Judgement) -> tuple[str, str]:
    measured, low, high = judgement.measured, judgement.low, judgement.high
    if measured is None or low is None or high is None:
        return "unknown", "-"
    target = Target.parse(judgement.target)
    show = target.show
    # More digits where rounding would make a figure look like the limit.
    near = [figure for figure in (measured, low, high) if figure != judgement.limit and math.isfinite(figure)]
    digits = next((n for n in range(3, 7) if all(show(f, n) != show(judgement.limit, n) for f in near)), 7)
    if math.isinf(low):
        return "infinite", "infinite"
    span = f"{show(low, digits)} or more" if math.isinf(high) else f"{show(low, digits)} to {show(high, digits)}"
    return "infinite" if math.isinf(measured) else show(measured, digits), "as observed" if low == high and as_observed(
        target
    ) else span


def latency_table(summary: Summary) -> Iterator[Text]:
    header = ["Latency, ms", *(name.replace("p999", "p99.9") + " " for name in _FIGURES)]
    rows: list[list[Text | str]] = [[Text(name, "bold") for name in header]]
    thin = False
    for metric, label in METRICS.items():
        spread, cells = summary.latency_ms[metric], []
        if not spread.count or (metric == "first_answer" and spread == summary.latency_ms["ttft"]):
            continue
        for name in _FIGURES:
            too_few = name in PERCENTILES and round(spread.count * (1 - PERCENTILES[name]), 6) < 1
            value = getattr(spread, name)
            cells.append(f"{format_number(value) if value >= 1 else f'{value:.2f}'}{'*' if too_few else ' '}")
            thin |= too_few
        rows.append([label, *cells])
    yield from columns(rows, right_from=1, gap=1)
    requests = summary.requests
    note = f"Of {counted(requests.ok, 'successful request')}; {requests.failed:,} failed."
    yield Text(note + " * Too few values for this percentile: it is the largest." * thin, "dim")


def run_facts(summary: Summary) -> Iterator[tuple[str, str]]:
    requests, throughput, cost = summary.requests, summary.throughput, summary.cost_usd
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in requests.failures.items())
    extras = {"cancelled": requests.cancelled, "in warm-up": requests.warmup, "after the window": requests.cooldown}
    extras["after idling"] = summary.cold_starts.sent if summary.cold_starts else 0
    apart = ", ".join(f"{count:,} {what}" for what, count in extras.items() if count)
    failed = f"{requests.failed:,} failed" + f" ({kinds})" * bool(kinds)
    yield (
        "Requests",
        f"{requests.sent:,} sent, {requests.ok:,} ok, {failed}" + f"; not counted: {apart}" * bool(apart),
    )
    if requests.ok:
        yield "Throughput", f"{_rate(throughput.requests, 'requests')}, over {format_number(throughput.window_s)} s"
        others = {"tasks": throughput.tasks, "inputs": throughput.inputs, "output tokens": throughput.output_tokens}
        yield from (("", _rate(rate, what)) for what, rate in others.items() if rate.per_s)
        yield "", _rate(throughput.input_tokens, "input tokens")
        if any(judgement.target.partition(".")[0] in METRICS for judgement in summary.targets):
            yield "Goodput", f"{_rate(throughput.goodput, 'requests')} within every latency limit"
        yield "Tokens", _tokens(summary)
    if cost.spent is not None and (cost.spent or requests.ok):
        each = "" if cost.per_request is None else f"{format_usd(cost.per_request)} a request, "
        yield "Cost", f"{each}{format_usd(cost.total or 0)} in the window, {format_usd(cost.spent)} spent in all"
        yield "", f"at {cost.prices}"
    elif requests.ok:
        counted_any = summary.tokens.input is not None
        yield "Cost", f"unknown: {'give --price-input and --price-output' if counted_any else 'no tokens were counted'}"
    yield from _conditions(summary.settings)
    yield from accounts.server_facts(summary.server) if summary.server else ()
    yield from accounts.resource_facts(summary.resources) if summary.resources else ()
    if requests.ok and summary.generator.workers:
        yield "Generator", _generator(summary)
    if summary.run:
        yield "Run", summary.run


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
    if "url" in settings:
        streamed = "streamed" if settings.get("stream") else "not streamed"
        yield "Server", f"{settings['url']}, {streamed}"
    elif "function" in settings:
        yield "Function", str(settings["function"])


def _generator(summary: Summary) -> str:
    generator = summary.generator
    parts = [counted(generator.workers, "worker")]
    if generator.peak_cpu is not None:
        parts.append(f"peak CPU {generator.peak_cpu:.0%}")
    if generator.send_lag_ms.p99 is not None:
        parts.append(f"send lag p99 {format_ms(generator.send_lag_ms.p99, 2)}")
    if generator.timestamps:
        parts.append("kernel receive times" if generator.timestamps == "kernel" else "times read from the clock")
    return ", ".join(parts)
