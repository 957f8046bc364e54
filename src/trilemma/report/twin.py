"""A twin and its predictions, for the terminal."""

import math
from collections.abc import Iterator

from rich.text import Text

from trilemma.plan.levels import METRICS as FITTED_METRICS
from trilemma.plan.levels import STATISTICS
from trilemma.plan.prediction import Prediction, Verified
from trilemma.plan.ranges import Range
from trilemma.report.columns import Piece, heading, labelled, listed, paragraphs, table
from trilemma.report.deployment import deployment_blocks, drill_table
from trilemma.report.money import money_blocks
from trilemma.report.scoreboard import METRICS, headline, latency_table, next_steps, run_facts, target_table
from trilemma.report.traffic_tables import traffic_tables
from trilemma.text import printable
from trilemma.twin.model import Batching, Twin
from trilemma.twin.stored import Fitted
from trilemma.units import counted, format_ms, format_number

SIMULATED = Text("SIMULATED: predicted by a twin, and not measured", "bold magenta")
_RANGED = ("mean", "p50", "p95", "p99")


def twin_card(fitted: Fitted, path: str) -> list[Piece]:
    errors, blocks = fitted.held_out, [labelled(_twin_facts(fitted, path))]
    if errors:
        rows = [
            [METRICS[metric], *(f"{miss.mean:.1%} ({miss.worst:.0%})" if miss else "" for miss in misses)]
            for metric in FITTED_METRICS
            if any(misses := [errors.statistics.get(f"{metric}.{name}") for name in STATISTICS])
        ]
        note = Text(
            f"The mean (and the worst) over {counted(len(errors.stages), 'stage')}, each left out of a fit in turn.",
            "dim",
        )
        blocks.append([*table(["Held-out error", *STATISTICS], rows), note])
    return paragraphs([*blocks, listed("Assumed", fitted.assumed)])


def prediction_board(prediction: Prediction) -> list[Piece]:
    blocks: list[list[Piece]] = [[headline(prediction), SIMULATED]]
    if prediction.targets and prediction.requests.ok:
        blocks += [target_table(prediction.targets, "Predicted", "Range"), next_steps(prediction.targets)]
    blocks += deployment_blocks(prediction)
    if prediction.requests.ok:
        blocks += [*traffic_tables(prediction), list(latency_table(prediction)), range_table(prediction)]
    fleet, load = prediction.fleet, prediction.disclosure
    shared = f", {fleet.balancer}" * (fleet.replicas > 1)
    each = f"{format_number(fleet.sequences)} requests and {fleet.kv_tokens:,.0f} KV tokens on each at the peak"
    each += f"; {counted(fleet.preemptions, 'preemption')}"
    facts = [
        *run_facts(prediction),
        ("Load", f"{load['arrival'].value}; {load['concurrency'].value}"),
    ]
    if not prediction.deployment:
        facts.append(("Fleet", f"{counted(fleet.replicas, 'replica')}{shared}" + f"; {each}" * bool(fleet.sequences)))
    return paragraphs(
        [
            *blocks,
            labelled(facts),
            *money_blocks(prediction),
            listed("Assumed", prediction.deployment.assumed if prediction.deployment else []),
            drill_table(prediction.drill) if prediction.drill else [],
            verified_tables(prediction.verification) if prediction.verification else [],
        ]
    )


def _between(span: Range) -> str:
    return f"{format_number(span.low)} " + ("or more" if math.isinf(span.high) else f"to {format_number(span.high)}")


def range_table(prediction: Prediction) -> list[Piece]:
    rows = [
        [METRICS[metric], *(_between(spans[name]) for name in _RANGED)]
        for metric, spans in prediction.ranges.latency_ms.items()
        if metric != "first_answer"
    ]
    return table(["Range, ms", *_RANGED], rows)


def verified_tables(verified: Verified) -> list[Piece]:
    measured = verified.measured
    rows: list[list[Text | str]] = [
        [
            key,
            format_number(check.predicted),
            _between(Range(check.low, check.high)),
            format_number(check.measured),
            f"{check.error:+.1%}",
            Text("yes", "green") if check.held else Text("no", "red"),
        ]
        for key, check in verified.figures.items()
    ]
    against = " on a simulated server" * (measured.source == "simulated")
    top = Text.assemble(heading(f"Verified{against}: "), headline(measured))
    compared = table(["In ms, or a second", "Predicted", "Range", "Measured", "Error", "Held"], rows) if rows else []
    judged = target_table(measured.targets) if measured.targets and measured.requests.ok else []
    return paragraphs(
        [[top], judged, compared, [Text(printable(f"`trilemma report {measured.run}` shows all of it."))]]
    )


def _twin_facts(fitted: Fitted, path: str) -> Iterator[tuple[str, str]]:
    twin, seen, server = fitted.engine, fitted.seen, fitted.server
    of = f", of {server.model}" * bool(server.model) + " (a simulated server)" * server.simulated
    yield "Twin", f"{path}{of}"
    speed = f"{format_ms(twin.step_ms + twin.decode_ms)} a step for one request"
    yield "Speed", speed + (f"; prefill at {format_number(1000 / twin.prefill_ms)} tokens/s" if twin.prefill_ms else "")
    yield "Scheduler", "; ".join(_scheduler(twin))
    if fitted.published:
        yield "From the server", ", ".join(fitted.published)
    if seen:
        spans = (f"{low:,.0f} to {high:,.0f}" for low, high in (seen.input_tokens, seen.output_tokens))
        load = f"up to {counted(round(seen.sequences), 'request')} at once, with {seen.kv_tokens:,.0f} KV tokens"
        yield (
            "Has seen",
            f"{next(spans)} tokens in, {next(spans)} out; {load}; {'' if seen.saturation else 'no '}queueing",
        )


def _scheduler(twin: Twin) -> Iterator[str]:
    yield f"{twin.batching} batching" + f", waiting {format_ms(twin.batch_wait_ms)}" * (
        twin.batching is Batching.DYNAMIC
    )
    yield counted(twin.max_sequences, "sequence") if twin.max_sequences else "sequence limit unknown"
    yield counted(twin.max_kv_tokens, "KV token") if twin.max_kv_tokens else "KV size unknown"
    if twin.max_batch_tokens:
        yield counted(twin.max_batch_tokens, "batch token")
    yield counted(twin.max_context_tokens, "context token") if twin.max_context_tokens else "context length unknown"
    yield {True: "a prefix cache", False: "no prefix cache", None: "prefix cache unknown"}[twin.prefix_cache]
