"""Warnings about what went wrong in a run. Each gives what was seen and the next step."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from trilemma.judge.health import Findings
from trilemma.judge.judgement import Judgement
from trilemma.judge.sample import Sample
from trilemma.records.assisted import CALLED
from trilemma.records.manifest import Ending, Manifest, Notice
from trilemma.records.record import Failure
from trilemma.records.table import FILTERED, Mask
from trilemma.text import quote
from trilemma.units import counted, format_ms, format_share, format_usd

SATURATED = "generator_saturated"
_TENANTS_NAMED = 3

_FIXES = {
    Failure.CONNECT: "Check the URL, and that the server is running.",
    Failure.PROXY: "Check HTTPS_PROXY, or add the host to NO_PROXY.",
    Failure.AUTH: "Put a valid key in TRILEMMA_API_KEY, or name its variable with --api-key-env.",
    Failure.NOT_FOUND: "Check the URL's path, --api and --model.",
    Failure.REJECTED: "Check --model and the lengths; --body sets a field, and --body FIELD=null takes one out.",
    Failure.MALFORMED: "Check that the URL is the API's own, and not a login page or another service.",
    Failure.TIMEOUT: "Lower the load, or raise --timeout.",
    Failure.RAISED: "Call the function once by itself to see the traceback.",
    Failure.EMPTY: "A model that reasons may need more --output-tokens.",
}
_ENDINGS = {
    Ending.MAX_SPEND: "The run stopped early: more requests, at their longest, could pass --max-spend.",
    Ending.HOPELESS: "The run stopped early, because every request was failing.",
    Ending.INTERRUPTED: "The run was interrupted. What had been measured is kept.",
    Ending.WORKER_DIED: "The run stopped early: {detail}. What had been measured is kept.",
    Ending.WRITE_FAILED: "The run stopped early: {detail}. What had been written is kept; free some space.",
    Ending.UNFINISHED: "The run was killed, or is still going. These are the requests that it had finished.",
}


def advise(notice: Notice, advice: str) -> None:
    """Puts better advice in place of the general one. The code of a warning about failed requests is their kind."""
    notice.message = notice.message.removesuffix(_FIXES[Failure(notice.code)]) + advice


def warnings_for(sample: Sample, findings: Findings) -> list[Notice]:
    others = (_of_ending, failure_warnings, _of_excused, _of_degradation, _of_replies, _of_counts)
    return [*_of_generator(sample, findings), *(notice for find in others for notice in find(sample))]


def budget_warnings(manifest: Manifest, judgements: Sequence[Judgement]) -> Iterator[Notice]:
    """For a run that sized itself, and ended with a target that more time could decide."""
    budget_s = manifest.settings.get("budget_s")
    more_s = max((judgement.more_seconds or 0.0 for judgement in judgements), default=0.0)
    sent_s = manifest.window.warmup_s + (manifest.window.duration_s or 0.0)
    if budget_s and more_s and manifest.ending is Ending.COMPLETE and math.isclose(sent_s, budget_s, rel_tol=1e-3):
        yield Notice(
            "budget_spent",
            f"The budget of {format_ms(budget_s * 1000)} ended before every target was decided. "
            f"Try --budget {math.ceil((budget_s + more_s) / 60)}m.",
        )


def _of_generator(sample: Sample, findings: Findings) -> Iterator[Notice]:
    generator = sample.manifest.generator
    if findings.undelivered or findings.late:
        spare_cores = generator.cores is not None and generator.workers < generator.cores
        fix = f"Try --workers {generator.cores}" if spare_cores else "Use a machine with more free cores"
        fix = "Add nodes to the cluster" if generator.nodes and not spare_cores else fix
        if "function" in sample.settings:
            fix = "A function shares the interpreter with it; serve the function over HTTP"
        signs = "; ".join([*findings.undelivered, *findings.late])
        if findings.undelivered:
            seen = f"The load generator could not keep up: {signs}. The load was not delivered, so there is no verdict"
        else:
            seen = (
                f"The load generator was late at times: {signs}. The latency table includes that delay, and the "
                "targets' intervals allow for it"
            )
        yield Notice(SATURATED, f"{seen}. {fix}, or lower the load.")
    if generator.clock_steps:
        steps = counted(generator.clock_steps, "time")
        yield Notice(
            "clock_stepped", f"The system clock was set {steps}; reads at those moments were timed without it."
        )


def _of_ending(sample: Sample) -> Iterator[Notice]:
    manifest = sample.manifest
    if sample.table.recording_gaps:  # their own warnings say more
        return
    if manifest.ending is not Ending.COMPLETE:
        message = _ENDINGS[manifest.ending].format(detail=quote(manifest.ending_detail or "no cause was recorded"))
        if lost := manifest.generator.lost_requests:
            message += f" At least {counted(lost, 'request')} had been sent and left no record."
        yield Notice("max_spend" if manifest.ending is Ending.MAX_SPEND else "run_incomplete", message)
    limit, tokens = manifest.settings.get("max_spend_usd"), sample.spending.tokens
    spent = 0.0 if tokens is None else float(tokens.sum())
    if manifest.ending is Ending.MAX_SPEND and isinstance(limit, float | int) and spent > limit:
        cause = "the server counted more tokens than were asked for"
        yield Notice("overspent", f"The run cost {format_usd(spent)}, which is over --max-spend: {cause}.")
    if sample.missing:
        yield Notice("records_missing", f"requests.jsonl lacks {counted(sample.missing, 'record')} that the run wrote.")
    elif manifest.ending is Ending.COMPLETE and not sample.in_window.any():
        yield Notice("nothing_measured", "No request started inside the window. Lengthen --duration.")


def failure_warnings(sample: Sample) -> Iterator[Notice]:
    table = sample.table
    measured = sample.sent.any()
    rows = sample.sent if measured else ~sample.cancelled & ~sample.excused
    total = counted(int(rows.sum()), "request" if measured else "warm-up request")
    counts = {kind: int((table.ended_with(kind) & rows).sum()) for kind in Failure}
    for kind in sorted(counts, key=lambda kind: -counts[kind]):
        if counts[kind] and (kind is not Failure.QUOTA or sample.manifest.gateway):
            fix = "" if sample.manifest.gateway else _FIXES.get(kind, "")
            message = f"{counts[kind]:,} of {total} failed ({kind}){_said(sample, kind)}. {fix}"
            yield Notice(kind.value, message.strip())
    throttled = max(counts[Failure.QUOTA], int(np.count_nonzero(table["throttled"][rows])))
    if throttled and not sample.manifest.gateway:
        limits = "; ".join(map(quote, (table.limit_headers or "").splitlines())) or "none were sent"
        yield Notice(
            "quota",
            f"{throttled:,} of {total} met a quota or rate limit{_said(sample, Failure.QUOTA)}. That is the "
            f"account's limit, not the server's speed: lower the load, or raise the limit. Limit headers: {limits}.",
        )
    if retried := int(np.count_nonzero(table["retries"][rows])):
        yield Notice("retried", f"{retried:,} of {total} were retried. Their latency includes every try and wait.")
    if resent := int(table["reconnected"][rows].sum()):
        yield Notice(
            "reconnected",
            f"The server closed an idle connection as {resent:,} of {total} were written to it. "
            "Each went out again on a new one, with its clock still running.",
        )


def _of_excused(sample: Sample) -> Iterator[Notice]:
    limited = sample.tenant_limited & sample.in_window
    if limited.any():
        yield Notice(
            "tenant_limited",
            f"{_share_of_all(sample, limited)} met their tenant's own limit{_by_tenant(sample, limited)}"
            f"{_said(sample, Failure.TENANT_LIMIT)}. They do not count against the service.",
        )
    invalid = sample.client_faults & sample.in_window
    if invalid.any():
        yield Notice(
            "client_faults",
            f"{_share_of_all(sample, invalid)} were rejected as invalid{_by_tenant(sample, invalid)}"
            f"{_said(sample, Failure.REJECTED)}. They do not count against the service.",
        )


def _share_of_all(sample: Sample, rows: Mask) -> str:
    return f"{int(rows.sum()):,} of {counted(int(sample.in_window.sum()), 'request')}"


def _by_tenant(sample: Sample, rows: Mask) -> str:
    """Names the tenants that have the most of these requests."""
    table = sample.table
    counts = np.bincount(table["tenant"][rows].astype(np.int64))
    most = np.argsort(-counts, kind="stable")[:_TENANTS_NAMED]
    named = [f"{counts[code]:,} of {quote(name)}" for code in most if counts[code] and (name := table.tenants[code])]
    return f" ({', '.join(named)})" if named else ""


def _said(sample: Sample, kind: Failure) -> str:
    messages = sum((seen for (_, error), seen in sample.table.messages.items() if error is kind), Counter[str]())
    return f": {quote(messages.most_common(1)[0][0]).rstrip('.')}" if messages else ""


def _of_degradation(sample: Sample) -> Iterator[Notice]:
    if count := int((sample.ok & sample.degraded).sum()):
        yield Notice(
            "degraded",
            f"{count:,} of {int(sample.ok.sum()):,} replies were degraded by a gateway, so latency and cost look "
            "better than those of full answers would. Each record's `degraded` names the steps.",
        )


def _of_replies(sample: Sample) -> Iterator[Notice]:
    table = sample.table
    streamed = sample.ok & ~np.isnan(table["ttft_ms"])
    template = sample.settings.get("api") == "template"
    whole = sample.ok & ~streamed & bool(sample.settings.get("stream") and not template)
    for code, rows, text in (
        ("not_streamed", whole, "came whole, though a stream was asked for, and have only a total time"),
        (
            "filtered",
            sample.ok & (table["finish_reason"] == FILTERED),
            "were stopped by a content filter"
            + (" or a guardrail, and count as successes" if sample.manifest.gateway else "; try other prompts"),
        ),
        ("unanswered", sample.ok & sample.unanswered, "ended inside their reasoning; raise --output-tokens"),
        (
            "no_finish_reason",
            streamed & (table["finish_reason"] == 0) & (sample.manifest.source != "imported"),
            "gave no finish reason, so a cut would not show" + "; give --reply-done" * template,
        ),
        (
            "unexplained_tokens",
            sample.ok & (table["unexplained_tokens"] > 0),
            "had a total above input plus output. If that is hidden reasoning, the real cost is higher",
        ),
    ):
        if count := int(rows.sum()):
            yield Notice(code, f"{count:,} of {int(sample.ok.sum()):,} replies {text}.")


def _of_counts(sample: Sample) -> Iterator[Notice]:
    table, ok = sample.table, int(sample.ok.sum())
    if estimated := int((sample.estimated & sample.in_window).sum()):
        uncounted = (sample.estimated & sample.ok).any()
        silent = "the function gave no trilemma.Usage" if "function" in sample.settings else "the server sent no counts"
        if sample.settings.get("api") == "template":
            silent = "--reply-input-tokens and --reply-output-tokens did not both lead to a count"
        silent = "the tool counted with a tokenizer of its own" if sample.manifest.source == "imported" else silent
        cause = silent if uncounted else "they failed without final counts"
        yield Notice("tokens_estimated", f"Tokens and cost of {counted(estimated, 'request')} are estimates: {cause}.")
    if helped := int((sample.in_window & ~sample.estimated & (table.columns.get(CALLED + "estimates", 0) > 0)).sum()):
        text = "include an estimate for another call of theirs, which was cancelled or had no counts"
        yield Notice("cost_estimated", f"The costs of {counted(helped, 'request')} {text}.")
    if hidden := int(np.count_nonzero(table["hidden_tokens"][sample.ok])):
        yield Notice(
            "hidden_reasoning",
            f"{format_share(hidden / ok)} of the replies used reasoning tokens that were not streamed. "
            "Their time is in TTFT; they count in cost and throughput, and not in TPOT.",
        )
