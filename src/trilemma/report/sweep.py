"""A sweep for the terminal. The saturation stages show throughput alone: a closed loop's latency is no user's."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from trilemma.judge.judgement import Verdict
from trilemma.judge.warnings import SATURATED
from trilemma.loadgen.forecast import SweepForecast
from trilemma.plan.rate_search import MaxRate, excess
from trilemma.plan.saturation import Saturation
from trilemma.plan.stages import Stage
from trilemma.plan.sweep_aim import SHORTEST_DEFAULT_S
from trilemma.plan.sweep_result import SweepSummary
from trilemma.records.sweeps import Kind
from trilemma.report.columns import Piece, heading, labelled, paragraphs, table
from trilemma.report.scoreboard import figure_of, next_steps, source_label, target_table
from trilemma.report.traffic_tables import STYLES
from trilemma.report.twin import twin_card
from trilemma.text import printable
from trilemma.units import counted, format_ms, format_number, format_usd

_TARGETS_SHOWN = 4


def sweep_board(summary: SweepSummary) -> list[Piece]:
    missed = target_table(summary.out_of_reach, "At the lowest rate") if summary.out_of_reach else []
    declared = [own for own in summary.others if own.declared]
    totals = target_table([*summary.totals, *declared], "At that rate") if summary.totals or declared else []
    twin = twin_card(summary.twin, summary.twin_file or "") if summary.twin else []
    top, facts = [_headline(summary), *source_label(summary.source)], labelled(sweep_facts(summary))
    tables = ladder_tables(summary), rates_table(_complete(summary, Kind.LATENCY))
    return paragraphs([top, facts, missed, totals, next_steps([*summary.out_of_reach, *summary.totals]), *tables, twin])


def ladder_tables(summary: SweepSummary) -> list[Piece]:
    kinds = {Kind.BATCH: "Batch size", Kind.SATURATION: "Concurrency"}
    return paragraphs(_ladder(_complete(summary, kind), size) for kind, size in kinds.items())


def _complete(summary: SweepSummary, kind: Kind) -> list[Stage]:
    return [stage for stage in summary.stages if stage.kind is kind and stage.complete]


def stage_line(stage: Stage) -> str:
    """For progress, as each stage ends."""
    failed = f", {stage.failed:,} failed" * bool(stage.failed) + ", cut short" * (not stage.complete)
    if stage.kind is Kind.LATENCY:
        worst = max(stage.targets, key=lambda own: excess(own, own.measured), default=None)
        judged = f": {stage.verdict}, with {figure_of(worst)} for {worst.target}" if worst else ""
        return f"Latency at {format_number(stage.rate or 0)}/s for {format_number(stage.window_s)} s{judged}{failed}"
    if stage.kind is Kind.PROBE and not stage.ok + stage.failed:
        return "No answer yet" if stage.complete else "Stopped before any request was answered"
    if stage.kind is Kind.PROBE:
        return f"The server answered {stage.ok} of {stage.ok + stage.failed} single requests"
    if stage.kind is Kind.FIT:
        return f"For the twin, {stage.label}: {counted(stage.ok, 'request')}{failed}"
    if stage.kind is Kind.BATCH:
        inputs = format_number(stage.throughput_rps * (stage.batch_size or 1))
        return f"Batches of {stage.batch_size}: {inputs} inputs/s{failed}"
    return f"Saturation at concurrency {stage.concurrency}: {_throughput(stage)}/s{failed}"


def _throughput(stage: Stage) -> str:
    if stage.rough:
        return f"about {format_number(stage.throughput_rps, 2)}"
    return format_number(stage.throughput_rps)


def sweep_dry_run(plan: SweepForecast) -> list[Piece]:
    ladder = f"{'batch size, then ' * plan.batches}concurrency from {plan.replicas:,} up to {plan.max_concurrency:,}"
    budget = format_ms(plan.budget_s * 1000)
    if not plan.budget_is_given:
        budget = f"{format_ms(SHORTEST_DEFAULT_S * 1000)} for quick replies, and up to {budget} for slow ones"
    facts = [("Budget", budget), ("Saturation", f"{ladder}, until throughput stops rising")]
    if plan.fit_lengths:
        facts.append(
            ("For the twin", f"up to 5 stages, with prompts of up to about {4 * plan.fit_lengths[0]:,} tokens")
        )
    if plan.for_verdict and plan.for_verdict.requests:
        usd = "" if plan.for_verdict.usd is None else f" ({format_usd(plan.for_verdict.usd)})"
        facts.append(
            ("Latency", f"several rates; one can pass only with {counted(plan.for_verdict.requests, 'request')}{usd}")
        )
    if plan.per_request_usd is None:
        facts.append(("Price", "unknown: give --price-input and --price-output, or --model for a list price"))
    else:
        facts.append(("Price", f"about {format_usd(plan.per_request_usd)} a request, at {plan.prices}"))
        each = format_usd(plan.per_request_usd * plan.budget_s)
        bound = f"up to {each} for each request a second that the server can take; --max-spend bounds it"
        if plan.max_spend_usd and plan.most_requests is not None:
            bound = f"at most {format_usd(plan.max_spend_usd)}, about {counted(plan.most_requests, 'request')}"
        facts.append(("In all", bound))
    return paragraphs([[heading("DRY RUN: nothing was sent")], labelled(facts)])


def _headline(summary: SweepSummary) -> Text:
    if summary.exit_code == 4:
        return Text("NO REQUEST SUCCEEDED", "bold red")
    if (verdict := summary.verdict) is None:
        return Text.assemble(heading("NO TARGET"), "  for the highest rate, add one such as --target 'ttft.p95<1.5s'")
    return Text.assemble((verdict.upper(), STYLES[verdict]), "  ", printable(sweep_sentence(summary)))


def sweep_sentence(summary: SweepSummary) -> str:
    found, verdict = summary.max_rate, summary.verdict
    missed = summary.out_of_reach or [own for own in (*summary.totals, *summary.others) if own.verdict is Verdict.FAIL]
    if summary.exit_code == 4:
        text = "no request succeeded"
    elif verdict is None:
        limit = _limit(summary.saturation, "", "there on") if summary.saturation else "unknown"
        text = f"no target was given; saturation is {limit.partition(',')[0]}"
    elif missed:
        names = ", ".join(dict.fromkeys(own.full_name for own in missed))
        text = f"no rate meets every target: {names} is out of reach"
    elif found.value is None:
        text = (
            "no rate is known to meet the targets" if verdict is Verdict.UNDECIDED else "saturation meets the targets"
        )
    elif found.low is None:
        text = f"no rate surely meets the targets; they may be met up to about {format_number(found.value)} a second"
    else:
        sure, likely = format_number(found.low), format_number(found.value)
        text = f"the targets are surely met at {sure} a second" + f", and likely up to about {likely}" * (
            sure != likely
        )
        text = (
            f"{doubt}; apart from that, {text}" if verdict is Verdict.UNDECIDED and (doubt := _doubt(summary)) else text
        )
    return text


def _doubt(summary: SweepSummary) -> str:
    """What leaves a sweep undecided though some rate passed."""
    if any(own.code == SATURATED for own in summary.warnings):
        return "the load generator could not keep up, so the limit may be higher"
    judged = [*summary.totals, *(own for own in summary.others if own.declared)]
    names = [own.full_name for own in judged if own.verdict is Verdict.UNDECIDED]
    return f"the data cannot decide {', '.join(names)}" if names else ""


def counts_tasks(summary: SweepSummary) -> bool:
    parts = (summary.settings, *summary.settings.get("segments", {}).values())
    return any(own.get("turns") or own.get("calls") for own in parts)


def span_of(found: MaxRate) -> str:
    low, high = (None if own is None else format_number(own) for own in (found.low, found.high))
    if low and high:
        return f"{low} to {high}"
    return f"{low} or more" if low else f"no more than {high}" if high else "unbounded"


def _span(found: MaxRate) -> str:
    return f"{format_number(found.value or 0)}/s ({'95% interval ' * bool(found.low and found.high)}{span_of(found)})"


def _limit(saturation: Saturation, what: str, size: str) -> str:
    value = f"{format_number(saturation.value)}{what}/s"
    return f"{value}, from {size}" if saturation.reached else f"at least {value}; not reached"


def sweep_facts(summary: SweepSummary) -> Iterator[tuple[str, str]]:
    if summary.max_rate.value is not None:
        bound = summary.binding_target or (
            "saturation"
            if summary.max_rate.value > 0.9 * (summary.saturation_rps or 0) and summary.max_rate.high
            else None
        )
        yield "Highest rate", _span(summary.max_rate) + f", limited by {bound}" * bool(bound)
    if saturation := summary.saturation:
        yield "Saturation", _limit(saturation, "", f"a concurrency of {saturation.concurrency}")
        rates = {"output": saturation.output_tokens_per_min, "input": saturation.input_tokens_per_min}
        if any(rates.values()):
            yield (
                "",
                " and ".join(f"{format_number(rate)} {side}" for side, rate in rates.items() if rate) + " tokens/min",
            )
    if batches := summary.batch_saturation:
        yield "Batches", _limit(batches, " inputs", f"a batch size of {batches.batch_size}") + ", one at a time"
    if counts_tasks(summary):
        yield "", "Every rate here counts tasks, each of several calls"
    each, assumed = summary.per_replica, "1 is assumed; if the URL is a fleet, give --replicas"
    if summary.replicas > 1:
        assumed = f"{summary.replicas:,} are assumed, equally loaded"
        assumed += f": each saturates at {format_number(each.saturation_rps)}/s" if each.saturation_rps else ""
        assumed += f" and meets the targets up to {_span(each.max_rate)}" if each.max_rate.value else ""
    yield "Replicas", assumed
    spent = summary.cost_usd["spent"]
    used = f"{format_number(summary.elapsed_s)} s of {format_number(summary.budget_s)}"
    used += f", in {counted(len(summary.stages), 'stage')}"
    yield "Budget", used + ("" if spent is None else f"; {format_usd(spent)} spent")
    yield "Sweep", summary.run or ""


def _ladder(stages: Sequence[Stage], size: str) -> list[Piece]:
    batches = size != "Concurrency"
    rows = [
        [
            f"{stage.batch_size if batches else stage.concurrency:,}",
            _throughput(stage),
            format_number(stage.throughput_rps * (stage.batch_size or 1)) if batches else "",
            format_number(stage.output_tokens_per_s) if stage.output_tokens_per_s else "",
            f"{stage.failed:,}" * bool(stage.failed),
        ]
        for stage in stages
    ]
    return table([size, "Requests/s", "Inputs/s", "Output tokens/s", "Failed"], rows) if rows else []


def rates_table(stages: Sequence[Stage]) -> list[Piece]:
    if not stages:
        return []
    order = sorted(
        range(len(stages[0].targets)), key=lambda n: -max(excess(s.targets[n], s.targets[n].measured) for s in stages)
    )
    shown = sorted(order[:_TARGETS_SHOWN])
    names = [printable(own.full_name) for own in stages[0].targets]
    rows: list[list[Text | str]] = [
        [
            format_number(stage.rate or 0),
            format_number(stage.window_s),
            f"{stage.ok:,}",
            f"{stage.failed:,}" * bool(stage.failed),
            *(figure_of(stage.targets[number]) for number in shown),
            Text("generator saturated" if stage.generator_saturated else stage.verdict, STYLES[stage.verdict])
            if stage.verdict
            else "",
        ]
        for stage in sorted(stages, key=lambda stage: stage.rate or 0)
    ]
    return table(["Rate/s", "Seconds", "Ok", "Failed", *(names[number] for number in shown), "Verdict"], rows)


# MOVED
# fmt: off
# isort: off
import typing as _typing  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
if _typing.TYPE_CHECKING:
    from trilemma.loadgen.forecast import SweepForecast as SweepForecast  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
else:
    _FORWARDS = {
        'SweepForecast': ('trilemma.loadgen.forecast', 'SweepForecast'),  # noqa: F401,N811,N812,N813,N814,N816,N817,E402,E501,RUF100
    }
    def __getattr__(name):
        import importlib
        if name not in _FORWARDS:
            raise AttributeError(name)
        return getattr(importlib.import_module(_FORWARDS[name][0]), _FORWARDS[name][1])
