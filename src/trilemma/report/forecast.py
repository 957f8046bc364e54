"""What a run would send and cost, and what its verdict needs, before anything is sent."""

import time
from collections.abc import Iterator, Sequence

import msgspec

from trilemma.judge.needs import fewest_requests, unmeasured
from trilemma.judge.targets import Target
from trilemma.prices.rates import Prices
from trilemma.units import counted, format_usd
from trilemma.workload.traffic import Traffic


class Outlay(msgspec.Struct):
    """Both are null where they depend on the server's speed, and `usd` where no price is known."""

    requests: int | None
    usd: float | None


class Need(Outlay):
    target: str
    obstacle: str | None = None


class Forecast(msgspec.Struct, kw_only=True):
    """Prices assume the asked lengths, with every reply running to its limit and nothing cached."""

    dry_run: bool = True
    per_request_usd: float | None
    prices: str | None
    max_spend_usd: float | None
    warmup: Outlay
    measured: Outlay
    for_verdict: Outlay | None
    targets: list[Need]


def forecast(
    traffic: Traffic, targets: Sequence[Target], prices: Prices | None, max_spend_usd: float | None, *, streamed: bool
) -> Forecast:
    window, output_tokens = traffic.window, traffic.output_tokens.mean
    each = None if prices is None else float(prices.cost(time.time(), traffic.input_tokens.mean, output_tokens))

    def outlay(requests: int | None) -> Outlay:
        return Outlay(requests, None if each is None or requests is None else round(each * requests, 12))

    def sent_in(seconds: float | None) -> int | None:
        return round(traffic.rate * seconds) if traffic.rate and seconds else None if seconds else 0

    needs = []
    for target in targets:
        obstacle = unmeasured(target, streamed=streamed, priced=prices is not None)
        least = outlay(None if obstacle else fewest_requests(target, output_tokens))
        needs.append(Need(least.requests, least.usd, target.text, obstacle))
    return Forecast(
        per_request_usd=each,
        prices=prices.entry if prices else None,
        max_spend_usd=max_spend_usd,
        warmup=outlay(sent_in(window.warmup_s)),
        measured=outlay(window.requests or sent_in(window.duration_s)),
        for_verdict=outlay(max((need.requests for need in needs if need.requests), default=None)) if needs else None,
        targets=needs,
    )


def shortfalls(plan: Forecast) -> Iterator[str]:
    """Why this run will not give the verdict that the user hopes for."""
    planned, limit = plan.measured.requests, plan.max_spend_usd
    for need in plan.targets:
        if need.obstacle:
            yield f"{need.target} will be undecided: {need.obstacle}."
        elif need.requests and planned is not None and planned < need.requests:
            yield f"{need.target} can pass only with {counted(need.requests, 'request')}; this run plans {planned:,}."
    cost = (plan.warmup.usd or 0) + (plan.measured.usd or 0)
    if limit is not None and cost > limit:
        warmup = ", or spend less on --warmup" if plan.warmup.usd and plan.warmup.usd > limit / 2 else ""
        yield f"The whole run may cost {format_usd(cost)}. To see its end, raise --max-spend{warmup}."
